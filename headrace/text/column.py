"""Turns a task's column of text, or of stored token ids, into padded arrays."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view

from headrace.config.pipeline_settings import Text
from headrace.errors import HeadraceError
from headrace.kernel import columns as kernel
from headrace.kernel import library
from headrace.lake.schema import is_list, type_name
from headrace.samples import buffers
from headrace.samples.base import Batch, Context, Cost
from headrace.samples.rows import Rows
from headrace.text import cut_rows
from headrace.text.vocabulary import Vocabulary

CHUNK_ROWS = 1024  # keeps the work in the CPU's cache
_OWN_SETTINGS = "the tokenizer's own settings"


def holds_text(context: Context) -> bool:
    """Whether `data.columns.text` holds text, and not token ids. Raises as `check_tokens` does."""
    data, name = context.settings.data, context.settings.data.columns["text"]
    kind = context.index.schema.field(name).type
    return check_tokens(f"{data.setting('columns.text')}={name}", kind, context.settings.text)


def check_tokens(setting: str, kind: pa.DataType, config: Text) -> bool:
    """Returns whether a column holds text. Raises if it holds neither that nor ids, or if text has no tokenizer."""
    if kind != pa.large_string() and not (is_list(kind) and pa.types.is_integer(kind.value_type)):
        raise HeadraceError(f"{setting} holds {type_name(kind)}, not text or token ids.")
    if kind == pa.large_string() and not config.tokenizer:
        raise HeadraceError(
            f"{setting} holds text, so it needs a text.tokenizer: your model's Hugging Face name, "
            "such as google-bert/bert-base-uncased or distilbert/distilgpt2, or a folder."
        )
    return kind == pa.large_string()


class TokenColumn:
    """The text part of a task's data half.

    It makes `input_ids`, in the smallest signed type that fits, and `attention_mask` (int8). Both are N×L, padded on
    the right until `trimmed`. The validation split shares the training split's vocabulary. `second` names the
    column of a pair's second text.
    """

    def __init__(self, context: Context, *second: str) -> None:
        config, self._name = context.settings.text, context.settings.data.columns["text"]
        self._config, self._holds_text = config, holds_text(context)
        training = getattr(context.training, "tokens", None)
        self.vocabulary: Vocabulary = training.vocabulary if training else Vocabulary.load(config)
        self.padding = {"input_ids": self.vocabulary.pad_id or 0, "attention_mask": 0}
        # Only ids that the table itself stores may have been padded there. In a tokenised text, every id counts.
        self._may_be_padded = (context.source or context.index).schema.field(self._name).type != pa.large_string()
        is_only_padding = self._may_be_padded and not self.vocabulary.pad_is_also_a_token
        self._masked_id = self.vocabulary.pad_id if is_only_padding else None
        self._id_limit = self.vocabulary.size or 2**63
        id_count = max([self._id_limit, *(1 + special_id for special_id in self.vocabulary.special_ids)])
        self._id_type = np.min_scalar_type(-id_count)  # a signed type that holds -n also holds n - 1
        self.cost = Cost(60e-6 if self._holds_text else 0.5e-6, (self._id_type.itemsize + 1) * config.max_length)
        self.gil_share = 0.2 if library.find() and not self._holds_text else 1.0
        cut_rows.check(context, [self._name, *second], self.vocabulary)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the tokenizer out of a pickle: each process builds it from the vocabulary's definition."""
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = self.vocabulary.new_tokenizer()
        tokenizer.enable_truncation(
            self._config.max_length, direction="left" if self.vocabulary.truncates_left else "right"
        )
        return tokenizer

    def tokenised(self, rows: Rows) -> pa.Array:
        """Returns each row's list of token ids, or null where its text is null. Stored ids are returned as they are."""
        column = rows.column(self._name)
        if not self._holds_text:
            return column
        encodings = self._tokenizer.encode_batch_fast(column.fill_null("").to_pylist())
        return pa.array([e.ids for e in encodings], pa.large_list(pa.int32()), mask=column.is_null().to_numpy(False))

    def lengths(self, rows: Rows) -> np.ndarray:
        return np.minimum(pc.list_value_length(self.tokenised(rows)).fill_null(0).to_numpy(), self._config.max_length)

    def make(self, rows: Rows) -> tuple[Batch, dict[int, str]]:
        """Returns the arrays, as wide as the longest row up to `text.max_length`, and why each bad row is bad."""
        if self._holds_text:
            rows = Rows.of(pa.table({self._name: self.tokenised(rows)}))
        elif self._may_be_padded and (self.vocabulary.truncates_left or self.vocabulary.pads_left):
            rows = Rows.of(pa.table({self._name: self._cut_on_the_left(rows.column(self._name))}))
        return self._padded(rows)

    def _padded(self, rows: Rows) -> tuple[Batch, dict[int, str]]:
        columns = rows.chunks(self._name)
        stored = columns[0].type.value_type
        if library.find() and kernel.has_spans(columns) and kernel.pads_tokens(stored, self._id_type):
            spans, vocabulary = rows.spans(columns), self.vocabulary
            lengths, (ids, attention_mask) = spans.lengths, self._empty(spans.lengths)
            masked_id = -1 if self._masked_id is None else self._masked_id
            words = [
                self._id_limit - 1,
                masked_id,
                self.padding["input_ids"],
                len(vocabulary.special_ids),
                *vocabulary.special_ids,
            ]
            is_outside = kernel.pad_tokens(spans, stored, words, ids, attention_mask)
        else:
            ids, attention_mask, lengths, is_outside = self._pad_in_numpy(rows)
        if self._may_be_padded and self.vocabulary.pad_is_also_a_token:
            self._mask_stored_padding(ids, attention_mask)
        bad = dict.fromkeys(np.flatnonzero(lengths < 0).tolist(), "it has no text")
        bad |= dict.fromkeys(np.flatnonzero(is_outside).tolist(), "a token id of it is null or outside the vocabulary")
        return {"input_ids": ids, "attention_mask": attention_mask}, bad

    def _cut_on_the_left(self, lists: pa.Array) -> pa.Array:
        """Takes padding off the left of long stored rows, and ids too if the tokenizer does, but no opening token."""
        width, vocabulary = self._config.max_length, self.vocabulary

        def cut(ids: list[int]) -> list[int]:
            padding = next((place for place, id_ in enumerate(ids) if id_ != vocabulary.pad_id), 0)
            ids = ids[padding:] if vocabulary.pads_left else ids
            if not vocabulary.truncates_left:
                return ids
            while (
                len(ids) > width
                and ids[-1] == vocabulary.pad_id
                and not (vocabulary.pad_closes_texts and ids[-2] != ids[-1])
            ):
                ids.pop()
            opens = len(ids) > width and ids[0] in vocabulary.special_ids and ids[0] != vocabulary.pad_id
            return [ids[0], *ids[1 - width :]] if opens else ids[-width:]

        if (pc.max(pc.list_value_length(lists)).as_py() or 0) <= width:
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
        shape = len(lengths), min(self._config.max_length, max(1, int(lengths.max())))
        return buffers.empty(shape, self._id_type), buffers.empty(shape, np.int8)

    def _pad_in_numpy(self, rows: Rows) -> tuple[np.ndarray, ...]:
        """Returns the ids, their mask, the rows' stored lengths, and which rows have an id outside the vocabulary."""
        chunks = [chunk for piece in rows.pieces(self._name) for chunk in _chunks(*piece)]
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
                chunk_ids[~mask] = self.padding["input_ids"]
            if chunk_ids.min() < 0 or chunk_ids.max() >= self._id_limit:
                is_outside[places] = outside = (mask & ((chunk_ids < 0) | (chunk_ids >= self._id_limit))).any(axis=1)
                chunk_ids[outside] = 0
            if self._masked_id is not None:
                mask &= chunk_ids != self._masked_id
            ids[places], attention_mask[places] = chunk_ids, mask
        return ids, attention_mask, all_lengths, is_outside

    def _gather_ids(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
        """Copies `width` values from each start. A shorter row runs on into other values, which the caller must pad.

        A longer row is truncated but keeps a closing special token, as it would in tokenising.
        """
        pad_id = self._masked_id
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

    def trimmed(self, batch: Batch, more: tuple[str, ...] = ()) -> Batch:
        """Cuts the arrays to the longest row of this rank's batch, and moves the padding to the tokenizer's side."""
        names = (*self.padding, *more)
        mask = batch["attention_mask"]
        if self.vocabulary.pads_left:
            places = (
                np.arange(mask.shape[1]) - mask[:, ::-1].argmax(axis=1)[:, None]
            )  # turns each row's end to the front
            batch = batch | {name: np.take_along_axis(batch[name], places, axis=1) for name in names}
            is_used = batch["attention_mask"].any(axis=0)
            first = is_used.argmax() if is_used.any() else -1
            return batch | {name: batch[name][:, first:] for name in names}
        if mask[:, -1].any():
            return batch
        width = int(np.flatnonzero(mask.any(axis=0)).max(initial=0)) + 1
        return batch | {name: batch[name][:, :width] for name in names}

    def static(self, rows: Rows) -> dict[str, pa.Array]:
        return {self._name: self.tokenised(rows)}

    def recipe(self) -> dict[str, Any]:
        """Returns the text settings that decide the batches. The tokenizer counts by its content, not by its name."""
        vocabulary = self.vocabulary
        return {
            "text.tokenizer": vocabulary.digest,
            "text.max_length": self._config.max_length,
            "text.vocab_size": vocabulary.size,
            "text.pad_id": vocabulary.pad_id,
            "text.mask_id": vocabulary.mask_id,
            "text.special_ids": vocabulary.special_ids,
            _OWN_SETTINGS: [
                name for name in ("pads_left", "truncates_left", "splits_special_tokens") if getattr(vocabulary, name)
            ],
        }

    def static_recipe(self) -> dict[str, Any]:
        """Leaves out an empty `_OWN_SETTINGS`, so that snapshots from before it existed keep their names."""
        return {name: value for name, value in self.recipe().items() if value or name != _OWN_SETTINGS}

    def facts(self) -> dict[str, Any]:
        """Returns the `text` settings, completed with the tokenizer's size and special ids."""
        vocabulary = self.vocabulary
        ids = {"vocab_size": vocabulary.size, "pad_id": vocabulary.pad_id, "mask_id": vocabulary.mask_id}
        return self._config.model_dump() | ids | {"special_ids": list(vocabulary.special_ids)}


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
