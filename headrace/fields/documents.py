"""The field of causal language modelling: documents, joined and cut into full sequences."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.fields.base import derived
from headrace.fields.tokens import OUTSIDE, PackedTokens
from headrace.kernel import columns as kernel
from headrace.kernel import library
from headrace.samples.base import Batch, Made, Runs, SplitTable
from headrace.samples.rows import Rows, list_lengths
from headrace.samples.tokenised import FLAW, IDS, excerpts
from headrace.text.encoding import TextEncoder

_PROBED_ROWS = 256
_NO_TEXT = "it has no text"


@dataclass(frozen=True, kw_only=True)
class Documents(PackedTokens):
    """A document, as text or as token ids, is its ids and then the end token, unless they end with that already."""

    is_thread_safe = tokenises = True

    def open(self, table: SplitTable, training: Self | None) -> Self:
        field = super().open(table, training)
        if not field.holds_text and not table.source:
            field._refuse_stored_padding(table)
        return field

    def _refuse_stored_padding(self, table: SplitTable) -> None:
        """Padding would be learned as text. Rows that were padded to one length end in runs of the pad id."""
        pad_id = self.vocabulary.pad_id if self.vocabulary.pad_id is not None else self.eos_id
        if pad_id is None:
            return
        _, rows = next(table.read_in_order(_PROBED_ROWS))
        lists = self._token_lists(rows)
        values, lengths = _as_int64(lists.flatten()), list_lengths(lists)
        ends = np.cumsum(lengths)
        starts, ends = (ends - lengths)[lengths > 3], ends[lengths > 3]
        is_pad = values == pad_id
        is_padded = (is_pad[ends - 1] & is_pad[ends - 2]) | (is_pad[starts] & is_pad[starts + 1])
        if len(set(lengths.tolist())) == 1 and 4 * is_padded.sum() > len(lengths) > 1:
            raise HeadraceError(
                f"The ids in {self.quoted()} are padded with {pad_id}, "
                "which task=clm would learn as text. Store them without padding, or give the text itself."
            )

    @derived
    def reads_stored_ids(self) -> bool:
        return not self.holds_text

    @derived
    def gil_share(self) -> float:
        return 0.2 if library.find() else 1.0

    @derived
    def encoder(self) -> TextEncoder:
        return TextEncoder(self.vocabulary)

    def _token_lists(self, rows: Rows) -> pa.Array:
        """Each row's ids, or null where it has no text."""
        column = rows.view(self.column)
        return self.encoder(column) if self.holds_text else column.cast(pa.large_list(column.type.value_type))

    def tokenise(self, rows: Rows) -> pa.Table:
        lists = self._token_lists(rows)
        if self.holds_text:
            ids = self._compact(lists.values.to_numpy())
            lists = pa.LargeListArray.from_arrays(lists.offsets, ids, mask=lists.is_null())
        return pa.table({IDS: lists, FLAW: pa.nulls(len(lists), pa.large_string())})

    def lengths(self, rows: Rows) -> np.ndarray:
        lists = self.tokenised(rows).view(IDS)
        lengths = list_lengths(lists)
        if self.eos_id is not None:
            last_ids = lists.values.take(pa.array(lists.offsets.to_numpy()[1:] - 1, mask=lengths == 0))
            lengths = lengths + (_as_int64(last_ids) != self.eos_id)
        return np.where(lists.is_null().to_numpy(zero_copy_only=False), 1, lengths)

    def pack(self, rows: Rows, runs: Runs, arrays: Batch) -> dict[int, str]:
        """A run that reaches past its row's ids ends with the end token. No more of a row is read than its run."""
        rows, eos_id = self.tokenised(rows), self.eos_id or 0
        if kernel.takes_tokens(chunks := rows.chunks(IDS)):
            spans = kernel.Spans(*(values[runs.places] for values in rows.spans(chunks)))
            is_null, stored = spans.lengths < 0, chunks[0].type.value_type
            outside = kernel.pack_tokens(
                spans, stored, np.array(runs[1:], np.int64), self._id_limit - 1, eos_id, arrays
            )
        else:
            is_null, outside = self._pack_in_numpy(rows, runs, arrays)
        bad = dict.fromkeys(outside.tolist(), OUTSIDE) | dict.fromkeys(np.flatnonzero(is_null).tolist(), _NO_TEXT)
        return bad | runs.reasons(rows.reasons(FLAW))

    def _pack_in_numpy(self, rows: Rows, runs: Runs, arrays: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Returns a mask of the runs whose row is null, and the runs that have an id outside the vocabulary."""
        pieces = list(rows.take(runs.places).pieces(IDS))
        each = [excerpts(lists, numbers, runs.starts[at], runs.counts[at]) for lists, numbers, at in pieces]
        used = pa.concat_arrays(each).take(np.argsort(np.concatenate([at for _, _, at in pieces])))
        ids = np.full(runs.counts.sum(), self.eos_id or 0)
        ids[runs.expanded()[0] < np.repeat(list_lengths(used), runs.counts)] = _as_int64(used.flatten())
        return used.is_null().to_numpy(zero_copy_only=False), self._write(runs, ids, ids, arrays)

    def static(self, rows: Rows) -> Made:
        return Made({self.column: self._token_lists(rows)}, {})

    def static_recipe(self) -> dict[str, Any]:
        tokenizer = [self.vocabulary.digest, self.vocabulary.splits_special_tokens]
        return {"whole texts": self.column, "tokenizer": tokenizer}


def _as_int64(ids: pa.Array) -> np.ndarray:
    """A null id becomes −1."""
    return ids.cast(pa.int64(), safe=False).fill_null(-1).to_numpy()
