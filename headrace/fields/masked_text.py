"""The field of masked language modelling."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from headrace.errors import HeadraceError
from headrace.fields.base import derived, found, setting
from headrace.fields.text import CHUNK_ROWS, Text
from headrace.order.draws import Keys, derive, short_draws
from headrace.samples import buffers
from headrace.samples.base import IGNORED, Cost, Made, SplitTable
from headrace.samples.rows import Rows


@dataclass(frozen=True, kw_only=True)
class MaskedText(Text):
    """Masks tokens as BERT does, and adds `labels`, which is −100 where a token was not chosen.

    Each ordinary (not special) token is chosen with `probability`. Of those, 80% become the mask, 10% become a random
    ordinary token, and 10% stay.
    """

    probability: float = setting("text.mask_probability")
    is_ordinary: np.ndarray = found()  # by id
    ordinary_ids: np.ndarray = found()

    gil_share, is_thread_safe = 1.0, True  # masking is many short calls of NumPy

    def open(self, table: SplitTable, training: Self | None) -> Self:
        field = super().open(table, training)
        if field.mask_id is None or not field.vocab_size:
            raise HeadraceError(
                "Masking needs a text.tokenizer that has a mask token, or else both text.mask_id and text.vocab_size. "
                "Ids that must never be masked then go in text.pad_id and text.special_ids."
            )
        is_ordinary = ~np.isin(np.arange(field.vocab_size), field.special_ids)
        return replace(field, is_ordinary=is_ordinary, ordinary_ids=np.flatnonzero(is_ordinary))

    @derived
    def padding(self) -> dict[str, Any]:
        return super().padding | {self.own("labels"): IGNORED}

    @derived
    def cost(self) -> Cost:
        seconds, size = super().cost
        return Cost(seconds + 2e-6, 2 * size)

    def make(self, rows: Rows, keys: Keys) -> Made:
        arrays, bad = super().make(rows, keys)
        ids, attention_mask = arrays[self.ids_name], arrays[self.own("attention_mask")]
        labels = buffers.empty(ids.shape, ids.dtype)
        for start in range(0, len(keys), CHUNK_ROWS):
            part = slice(start, start + CHUNK_ROWS)
            self._mask(ids[part], attention_mask[part], labels[part], keys[part])
        return Made(arrays | {self.own("labels"): labels}, bad)

    def _mask(self, ids: np.ndarray, attention_mask: np.ndarray, labels: np.ndarray, keys: Keys) -> None:
        """Masks `ids` and writes `labels`, both in place.

        A token's draws depend on its row's key and its offset in the row, not on the padded width.
        """
        width, threshold = ids.shape[1], round(self.probability * 2**16)
        ids, labels, draws = ids.reshape(-1), labels.reshape(-1), short_draws(keys, width).reshape(-1)
        chosen = np.flatnonzero((draws < threshold) & attention_mask.reshape(-1).view(bool))
        chosen = chosen[self.is_ordinary[ids[chosen]]]
        labels[:] = IGNORED
        labels[chosen] = ids[chosen]
        action = draws[chosen]  # these are uniform below the threshold, so they can also choose what happens
        ids[chosen[action < 0.8 * threshold]] = self.mask_id
        swapped = chosen[action >= 0.9 * threshold]
        picks = derive(keys[swapped // width], swapped % width) % np.uint64(len(self.ordinary_ids))
        ids[swapped] = self.ordinary_ids[picks]
