"""Masked language modelling: `input_ids`, `attention_mask`, and `labels` (−100 where not masked)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.errors import HeadraceError
from headrace.order.draws import Keys, derive, short_draws
from headrace.samples import buffers
from headrace.samples.base import Batch, Context, Cost, Made
from headrace.samples.rows import Rows
from headrace.tasks.text import Tokens
from headrace.text.column import CHUNK_ROWS

NOT_MASKED = -100


class MaskedLanguage(Tokens):
    """Masks tokens as BERT does. Each ordinary (not special) token is chosen with `text.mask_probability`.

    Of the chosen tokens, 80% become the mask, 10% become a random ordinary token, and 10% stay.
    """

    padding: Mapping[str, Any] = {**Tokens.padding, "labels": NOT_MASKED}
    narrow: tuple[str, ...] = ("input_ids", "labels")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        vocabulary, self._probability = self.tokens.vocabulary, context.settings.text.mask_probability
        if vocabulary.mask_id is None or not vocabulary.size:
            raise HeadraceError(
                "task=mlm needs a text.tokenizer that has a mask token, or else both text.mask_id and text.vocab_size. "
                "Ids that must never be masked then go in text.pad_id and text.special_ids."
            )
        self._mask_id = vocabulary.mask_id
        self._is_ordinary = ~np.isin(np.arange(vocabulary.size), vocabulary.special_ids)
        self._ordinary_ids = np.flatnonzero(self._is_ordinary)
        self.cost = Cost(self.cost.seconds + 2e-6, 2 * self.cost.bytes)
        self.gil_share = 1.0  # masking is many short calls of NumPy

    def make(self, rows: Rows, keys: Keys) -> Made:
        arrays, bad = super().make(rows, keys)
        labels = buffers.empty(arrays["input_ids"].shape, arrays["input_ids"].dtype)
        for start in range(0, len(keys), CHUNK_ROWS):
            part = slice(start, start + CHUNK_ROWS)
            self._mask(arrays["input_ids"][part], arrays["attention_mask"][part], labels[part], keys[part])
        return Made(arrays | {"labels": labels}, bad)

    def _mask(self, ids: np.ndarray, attention_mask: np.ndarray, labels: np.ndarray, keys: Keys) -> None:
        """Masks `ids` and writes `labels`, both in place.

        A token's draws depend on its row's key and its offset in the row, not on the padded width.
        """
        width, threshold = ids.shape[1], round(self._probability * 2**16)
        ids, labels, draws = ids.reshape(-1), labels.reshape(-1), short_draws(keys, width).reshape(-1)
        chosen = np.flatnonzero((draws < threshold) & attention_mask.reshape(-1).view(bool))
        chosen = chosen[self._is_ordinary[ids[chosen]]]
        labels[:] = NOT_MASKED
        labels[chosen] = ids[chosen]
        action = draws[chosen]  # these are uniform below the threshold, so they can also choose what happens
        ids[chosen[action < 0.8 * threshold]] = self._mask_id
        swapped = chosen[action >= 0.9 * threshold]
        picks = derive(keys[swapped // width], swapped % width) % np.uint64(len(self._ordinary_ids))
        ids[swapped] = self._ordinary_ids[picks]

    def collate(self, batch: Batch) -> Batch:
        return self.tokens.trimmed(batch, ("labels",))

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"text.mask_probability": self._probability}
