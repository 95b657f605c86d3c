"""The field of causal language modelling: documents, joined and cut into full sequences."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.fields.base import found
from headrace.fields.tokens import OUTSIDE, PackedTokens
from headrace.kernel import columns as kernel
from headrace.samples.base import Batch, Made, Runs, SplitTable
from headrace.samples.rows import Rows, list_lengths

_LONG_TEXT = 2**16  # characters. Such a text spans several tickets, so its ids are kept for the next
_KEPT_CHARACTERS = 2**27  # of such texts. With shuffled sequences, each ticket draws on many
_PROBED_ROWS = 256


class _LongTexts:
    """The ids of the latest long texts. The dict is replaced whole, since other threads may be reading it."""

    def __init__(self) -> None:
        self.ids: dict[str, np.ndarray] = {}

    def add(self, new: dict[str, np.ndarray]) -> None:
        newest_first = [*new.items(), *self.ids.items()]
        sizes = accumulate((len(text) for text, _ in newest_first), initial=0)
        self.ids = dict(item for item, size in zip(newest_first, sizes, strict=False) if size < _KEPT_CHARACTERS)


@dataclass(frozen=True, kw_only=True)
class Documents(PackedTokens):
    """A document, as text or as token ids, is its ids and then the end token, unless they end with that already."""

    long_texts: _LongTexts = found()

    is_thread_safe = True

    def open(self, table: SplitTable, training: Self | None) -> Self:
        field = replace(super().open(table, training), long_texts=_LongTexts())
        if not field.holds_text and not table.source:
            field._refuse_stored_padding(table)
        return field

    def _refuse_stored_padding(self, table: SplitTable) -> None:
        """Padding would be learned as text. Rows that were padded to one length end in runs of the pad id."""
        pad_id = self.vocabulary.pad_id if self.vocabulary.pad_id is not None else self.eos_id
        if pad_id is None:
            return
        _, rows = next(table.read_in_order(_PROBED_ROWS))
        values, ends, lengths = _flat(self._token_lists(rows))
        starts, ends = (ends - lengths)[lengths > 3], ends[lengths > 3]
        is_pad = values == pad_id
        is_padded = (is_pad[ends - 1] & is_pad[ends - 2]) | (is_pad[starts] & is_pad[starts + 1])
        if len(set(lengths.tolist())) == 1 and 4 * is_padded.sum() > len(lengths) > 1:
            raise HeadraceError(
                f"The ids in {self.quoted()} are padded with {pad_id}, "
                "which task=clm would learn as text. Store them without padding, or give the text itself."
            )

    def _token_lists(self, rows: Rows) -> pa.Array:
        """Each row's ids, or null where it has no text."""
        column = rows.column(self.column)
        if not self.holds_text:
            return column.cast(pa.large_list(column.type.value_type))
        texts, recent = column.fill_null("").to_pylist(), self.long_texts.ids
        known = {place: recent[text] for place, text in enumerate(texts) if len(text) > _LONG_TEXT and text in recent}
        encodings = self.encoder.encode_batch_fast(["" if n in known else text for n, text in enumerate(texts)])
        ids: list[Any] = [known.get(place, encoding.ids) for place, encoding in enumerate(encodings)]
        if new := [place for place, text in enumerate(texts) if len(text) > _LONG_TEXT and place not in known]:
            self.long_texts.add({texts[place]: np.array(ids[place], np.int32) for place in new})
        return pa.array(ids, pa.large_list(pa.int32()), mask=column.is_null())

    def lengths(self, rows: Rows) -> np.ndarray:
        lists = self._token_lists(rows)
        values, ends, lengths = _flat(lists)
        if self.eos_id is not None:
            lengths = lengths + ((lengths == 0) | (np.append(-1, values)[ends] != self.eos_id))
        return np.where(lists.is_null().to_numpy(zero_copy_only=False), 1, lengths)

    def pack(self, rows: Rows, runs: Runs, arrays: Batch) -> dict[int, str]:
        """A run that reaches past its row's ids ends with the end token."""
        rows = Rows.of(pa.table({self.column: self._token_lists(rows)})) if self.holds_text else rows
        chunks, eos_id = rows.chunks(self.column), self.eos_id or 0
        stored = chunks[0].type.value_type
        if kernel.takes_tokens(chunks):
            spans = kernel.Spans(*(values[runs.places] for values in rows.spans(chunks)))
            is_null = spans.lengths < 0
            outside = kernel.pack_tokens(
                spans, stored, np.array(runs[1:], np.int64), self._id_limit - 1, eos_id, arrays
            )
        else:
            lists = rows.column(self.column).cast(pa.large_list(stored))
            is_null = lists.is_null().to_numpy(zero_copy_only=False)[runs.places]
            values, ends, lengths = _flat(lists)
            sources = np.repeat((ends - lengths)[runs.places] + runs.starts, runs.counts) + runs.expanded()[0]
            is_stored = sources < np.repeat(ends[runs.places], runs.counts)
            ids = np.full(len(sources), eos_id)
            ids[is_stored] = values[sources[is_stored]]
            outside = self._write(runs, ids, ids, arrays)
        bad = dict.fromkeys(outside.tolist(), OUTSIDE)
        return bad | dict.fromkeys(np.flatnonzero(is_null).tolist(), "it has no text")

    def static(self, rows: Rows) -> Made:
        return Made({self.column: self._token_lists(rows)}, {})

    def static_recipe(self) -> dict[str, Any]:
        tokenizer = [self.vocabulary.digest, self.vocabulary.splits_special_tokens]
        return {"whole texts": self.column, "tokenizer": tokenizer}


def _flat(lists: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The lists' ids end to end, with −1 for a null one, and where each list ends, and its length."""
    lengths, values = list_lengths(lists), lists.flatten()
    return values.cast(pa.int64(), safe=False).fill_null(-1).to_numpy(), np.cumsum(lengths), lengths
