"""The field of a text for each row, or of a pair of texts, or of their stored token ids."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view

from headrace.errors import HeadraceError
from headrace.fields.base import Measure, column_of, derived, found, setting
from headrace.fields.tokens import OUTSIDE, Tokens
from headrace.kernel import columns as kernel
from headrace.order.draws import Keys
from headrace.samples import buffers
from headrace.samples.base import Batch, Cost, Made, SplitTable
from headrace.samples.rows import Rows, list_lengths
from headrace.text import cut_rows
from headrace.text.sharing import shared_tokenizer

CHUNK_ROWS = 1024  # keeps the work in the CPU's cache
_OWN_SETTINGS = "the tokenizer's own settings"
_IN_SNAPSHOT_KEY = ("tokenizer", "max_length", "vocab_size", "pad_id", "mask_id", "special_ids")


@dataclass(frozen=True, kw_only=True)
class Text(Tokens):
    """Makes `input_ids` and `attention_mask` (int8), both N×L. With a second column, `pair`, it adds `token_type_ids`.

    Under another name than `text` or `input_ids`, it makes `NAME`, `NAME_attention_mask` and `NAME_token_type_ids`.
    The ids travel in the smallest signed type that fits, and are padded on the right until `collate`.
    """

    pair: str | None = column_of("text_pair", optional=True)
    mask_id: int | None = setting("text.mask_id")
    special_ids: tuple[int, ...] = setting("text.special_ids")
    is_bucketed: bool = setting("text.bucket")
    # Only ids that the table itself stores may have been padded there. In a tokenised text, every id counts.
    may_be_padded: bool = found(False)
    masked_id: int | None = found()  # the stored id that is nothing but padding, if there is one

    usual_names, is_thread_safe = ("text", "input_ids"), True

    @derived
    def ids_name(self) -> str:
        return "input_ids" if self.name in self.usual_names else self.name

    @derived
    def labels_are_classes(self) -> bool:
        return self.name != "label"

    def open(self, table: SplitTable, training: Self | None) -> Self:
        names = list(self.columns().values())
        not_text = [name for name in names if table.source_field(name).type != pa.large_string()]
        pair_setting = f"data.columns.{self.own('text_pair')}"
        if self.pair and not_text:
            raise HeadraceError(f"{pair_setting} needs text in both columns, and {not_text[0]} holds none.")
        if self.pair == self.column:
            raise HeadraceError(f"data.columns.{self.name} and {pair_setting} both name {self.column}. Name two.")
        field = super().open(table, training)
        if "max_length" in self.auto and not table.source:  # a snapshot's source has been checked
            cut_rows.check(table, names, field.vocabulary, self.max_length)
        masked_id = field.pad_id if not_text and not field.vocabulary.pad_is_also_a_token else None
        return replace(field, may_be_padded=bool(not_text), masked_id=masked_id)

    @derived
    def padding(self) -> dict[str, Any]:
        padding = {self.ids_name: self.pad_id or 0, self.own("attention_mask"): 0}
        return padding | ({self.own("token_type_ids"): 0} if self.pair else {})

    @derived
    def ragged(self) -> tuple[str, ...]:
        return tuple(self.padding)

    @derived
    def narrow(self) -> tuple[str, ...]:
        return tuple(name for name in self.padding if name != self.own("attention_mask"))

    @derived
    def cost(self) -> Cost:
        seconds, size = 60e-6 if self.holds_text else 0.5e-6, (self._id_type.itemsize + 1) * self.max_length
        return Cost(2 * seconds, size + self.max_length) if self.pair else Cost(seconds, size)

    @derived
    def _id_type(self) -> np.dtype:
        count = max([self._id_limit, *(1 + special_id for special_id in self.special_ids)])
        return np.min_scalar_type(-count)  # a signed type that holds -n also holds n - 1

    @derived
    def encoder(self) -> Any:
        return shared_tokenizer(self.vocabulary, self.max_length)

    def _token_lists(self, rows: Rows, *, whole: bool = False) -> dict[str, pa.Array]:
        """The rows' ids under the name of `column`, null where a text is, and their types under that of `pair`."""
        columns = {name: rows.column(name) for name in (self.column, self.pair) if name}
        if not self.holds_text:
            return columns
        texts = [column.fill_null("").to_pylist() for column in columns.values()]
        encoder = shared_tokenizer(self.vocabulary) if whole else self.encoder
        encodings = encoder.encode_batch_fast(list(zip(*texts, strict=True)) if self.pair else texts[0])
        is_null = np.any([column.is_null().to_numpy(False) for column in columns.values()], axis=0)
        lists = {self.column: pa.array([e.ids for e in encodings], pa.large_list(pa.int32()), mask=is_null)}
        if self.pair:
            lists[self.pair] = pa.array([e.type_ids for e in encodings], pa.large_list(pa.int8()))
        return lists

    def lengths(self, rows: Rows) -> np.ndarray:
        return np.minimum(list_lengths(self._token_lists(rows)[self.column]), self.max_length)

    def measures(self) -> dict[str, Measure]:
        return {self.name: Measure(self._whole_lengths, is_padded=True)}

    def _whole_lengths(self, rows: Rows) -> np.ndarray:
        return list_lengths(self._token_lists(rows, whole=True)[self.column])

    def make(self, rows: Rows, keys: Keys) -> Made:
        """The arrays are as wide as the longest row, up to `max_length`."""
        if self.holds_text or self.pair:
            rows = Rows.of(pa.table(self._token_lists(rows)))
        elif self.may_be_padded and (self.vocabulary.truncates_left or self.vocabulary.pads_left):
            rows = Rows.of(pa.table({self.column: self._cut_on_the_left(rows.column(self.column))}))
        ids, attention_mask, lengths, is_outside = self._pad_in_kernel(rows) or self._pad_in_numpy(rows)
        if self.may_be_padded and self.vocabulary.pad_is_also_a_token:
            self._mask_stored_padding(ids, attention_mask)
        arrays = {self.ids_name: ids, self.own("attention_mask"): attention_mask}
        if self.pair:
            arrays[self.own("token_type_ids")] = types = np.zeros_like(attention_mask)
            stored = pc.list_slice(rows.column(self.pair), 0, types.shape[1], return_fixed_size_list=False)
            is_stored = np.arange(types.shape[1]) < list_lengths(stored)[:, None]
            types[is_stored] = stored.flatten().to_numpy()
        bad = dict.fromkeys(np.flatnonzero(lengths < 0).tolist(), f"it has no {self.name}")
        return Made(arrays, bad | dict.fromkeys(np.flatnonzero(is_outside).tolist(), OUTSIDE))

    def _pad_in_kernel(self, rows: Rows) -> tuple[np.ndarray, ...] | None:
        """As `_pad_in_numpy`, or None if the kernel is missing or cannot take the column."""
        columns = rows.chunks(self.column)
        stored = columns[0].type.value_type
        if self._id_type == np.int8 or not kernel.takes_tokens(columns):
            return None
        spans, masked_id = rows.spans(columns), -1 if self.masked_id is None else self.masked_id
        ids, attention_mask = self._empty(spans.lengths)
        words = [self._id_limit - 1, masked_id, self.padding[self.ids_name], len(self.special_ids), *self.special_ids]
        return ids, attention_mask, spans.lengths, kernel.pad_tokens(spans, stored, words, ids, attention_mask)

    def _cut_on_the_left(self, lists: pa.Array) -> pa.Array:
        """Takes padding off the left of long stored rows, and ids too if the tokenizer does, but no opening token."""
        width, vocabulary, pad_id = self.max_length, self.vocabulary, self.pad_id

        def cut(ids: list[int]) -> list[int]:
            padding = next((place for place, id_ in enumerate(ids) if id_ != pad_id), 0)
            ids = ids[padding:] if vocabulary.pads_left else ids
            if not vocabulary.truncates_left:
                return ids
            while len(ids) > width and ids[-1] == pad_id and (ids[-2] == pad_id or not vocabulary.pad_closes_texts):
                ids.pop()
            opens = len(ids) > width and ids[0] in vocabulary.special_ids and ids[0] != pad_id
            return [ids[0], *ids[1 - width :]] if opens else ids[-width:]

        if list_lengths(lists).max(initial=0) <= width:
            return lists
        return pa.array([ids and cut(ids) for ids in lists.to_pylist()], pa.large_list(lists.type.value_type))

    def _mask_stored_padding(self, ids: np.ndarray, attention_mask: np.ndarray) -> None:
        """If the pad id is also a token, only a run of it at a row's end is padding, after any closing one."""
        is_pad = ids == self.vocabulary.pad_id
        at_end = np.logical_and.accumulate(is_pad[:, ::-1], axis=1)[:, ::-1]
        if self.vocabulary.pad_closes_texts:
            at_end = at_end & np.pad(at_end[:, :-1], [(0, 0), (1, 0)])
        attention_mask[at_end] = 0
        if self.vocabulary.pads_left:
            attention_mask[np.logical_and.accumulate(is_pad, axis=1) & ~is_pad.all(axis=1, keepdims=True)] = 0

    def _empty(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shape = len(lengths), min(self.max_length, max(1, int(lengths.max())))
        return buffers.empty(shape, self._id_type), buffers.empty(shape, np.int8)

    def _pad_in_numpy(self, rows: Rows) -> tuple[np.ndarray, ...]:
        """Returns the ids, their mask, the rows' stored lengths, and which rows have an id outside the vocabulary."""
        chunks = [chunk for piece in rows.pieces(self.column) for chunk in _chunks(*piece)]
        all_lengths, is_outside = np.empty(len(rows), np.int64), np.zeros(len(rows), bool)
        for _, _, lengths, places in chunks:
            all_lengths[places] = lengths
        ids, attention_mask = self._empty(all_lengths)
        width = ids.shape[1]
        for values, starts, lengths, places in chunks:
            chunk_ids = self._gather_ids(values, starts, lengths, width)
            mask = np.ones(chunk_ids.shape, bool)
            if lengths.min() < width:
                mask = np.arange(width, dtype=np.int32) < lengths.astype(np.int32)[:, None]
                chunk_ids[~mask] = self.padding[self.ids_name]
            if chunk_ids.min() < 0 or chunk_ids.max() >= self._id_limit:
                is_outside[places] = outside = (mask & ((chunk_ids < 0) | (chunk_ids >= self._id_limit))).any(axis=1)
                chunk_ids[outside] = 0
            if self.masked_id is not None:
                mask &= chunk_ids != self.masked_id
            ids[places], attention_mask[places] = chunk_ids, mask
        return ids, attention_mask, all_lengths, is_outside

    def _gather_ids(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
        """Copies `width` values from each start. A shorter row runs on into other values, which the caller must pad.

        A longer row is truncated but keeps a closing special token, as it would in tokenising.
        """
        pad_id = self.masked_id
        if starts.max() + width > len(values):  # the last rows would run off the end
            values = np.pad(values, (0, width))
        ids = sliding_window_view(values, width)[starts]
        if (truncated := np.flatnonzero(lengths > width)).size:
            ends = (starts + lengths - 1)[truncated]
            # The closing token lies before any padding that was stored with the row.
            while (is_pad := (values[ends] == pad_id) & (ends >= starts[truncated] + width)).any():
                ends -= is_pad
            last_ids = values[ends]
            is_closing = np.isin(last_ids, self.vocabulary.special_ids) & (last_ids != pad_id)
            ids[truncated[is_closing], -1] = last_ids[is_closing]
        fits_int32 = np.can_cast(values.dtype, np.int32) and self._id_type != np.int64
        return ids.astype(np.int32 if fits_int32 else np.int64, copy=False)

    def collate(self, batch: Batch) -> Batch:
        """Cuts the arrays to the longest row of this rank's batch, and moves the padding to the tokenizer's side."""
        names, mask = self.padding, batch[self.own("attention_mask")]
        if self.vocabulary.pads_left:
            places = np.arange(mask.shape[1]) - mask[:, ::-1].argmax(axis=1)[:, None]  # rotates each row
            batch = batch | {name: np.take_along_axis(batch[name], places, axis=1) for name in names}
            is_used = batch[self.own("attention_mask")].any(axis=0)
            first = is_used.argmax() if is_used.any() else -1
            return batch | {name: batch[name][:, first:] for name in names}
        if mask[:, -1].any():
            return batch
        width = int(np.flatnonzero(mask.any(axis=0)).max(initial=0)) + 1
        return batch | {name: batch[name][:, :width] for name in names}

    def static(self, rows: Rows) -> Made:
        return Made(self._token_lists(rows), {})

    def recipe(self) -> dict[str, Any]:
        unusual = ("pads_left", "truncates_left", "splits_special_tokens")
        return super().recipe() | {_OWN_SETTINGS: [name for name in unusual if getattr(self.vocabulary, name)]}

    def static_recipe(self) -> dict[str, Any]:
        """Empty values are left out, as they are in the keys of released snapshots."""
        recipe = self.recipe()
        others = {"text": self.column, "text_pair": self.pair, _OWN_SETTINGS: recipe[_OWN_SETTINGS]}
        settings = {f"text.{name}": recipe[f"text.{name}"] for name in _IN_SNAPSHOT_KEY}
        return settings | {name: value for name, value in others.items() if value}


def _chunks(lists: pa.Array, chosen: np.ndarray, places: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Splits the chosen rows of a list array into chunks of `CHUNK_ROWS`.

    Each chunk is the whole array's values, and its rows' starts in those, lengths and places. A null row has length
    −1, and a null value becomes −1. The values are not copied unless some are null.
    """
    if pa.types.is_fixed_size_list(lists.type):
        lists = lists.cast(pa.large_list(lists.type.value_type))
    offsets = np.frombuffer(lists.buffers()[1], np.int64)[lists.offset :]
    values = lists.values.cast(pa.int64()).fill_null(-1) if lists.values.null_count else lists.values
    lengths = offsets[chosen + 1] - offsets[chosen]
    if lists.null_count:
        lengths[lists.is_null().to_numpy(zero_copy_only=False)[chosen]] = -1
    for first in range(0, len(chosen), CHUNK_ROWS):
        part = slice(first, first + CHUNK_ROWS)
        yield values.to_numpy(), offsets[chosen[part]], lengths[part], places[part]
