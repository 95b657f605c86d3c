"""What the two fields that pack sequences for a causal language model have in common."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from headrace.errors import HeadraceError
from headrace.fields.base import derived, setting
from headrace.fields.tokens import Tokens
from headrace.order.draws import Keys
from headrace.samples.base import Batch, Cost, Made
from headrace.samples.packed import IGNORED, Runs
from headrace.samples.rows import Rows

_SECONDS_TO_TOKENISE, _SECONDS_TO_COPY = 1e-6, 3e-9  # for each token


@dataclass(frozen=True, kw_only=True)
class PackedTokens(Tokens):
    """Makes `input_ids`, `labels` and `position_ids`. A subclass overrides `lengths` and `pack`.

    `labels` are the ids, unshifted, as transformers' models take them. A run's first token has none. A bad row must
    have a length of at least 1, so that a batch meets it. It becomes padding, since another row in its place would move
    every later token.
    """

    eos_id: int | None = setting("text.eos_id")

    narrow, packs_rows = ("input_ids", "labels", "position_ids"), True

    def with_special_ids(self, training: Self | None) -> Self:
        """Loads the vocabulary, and settles the ids that close and pad."""
        field = self.with_vocabulary(training, eos_id=self.eos_id)
        for name in ("eos_id", "pad_id"):
            if (value := getattr(field, name) or 0) >= field._id_limit:
                raise HeadraceError(f"text.{name}={value} is outside the vocabulary of {field._id_limit:,} tokens.")
        if self.holds_text and field.eos_id is None:
            raise HeadraceError("text.tokenizer has no end token to close a text with. Give its id as text.eos_id.")
        return replace(field, pad_id=(field.eos_id or 0) if field.pad_id is None else field.pad_id)

    @property
    def _id_limit(self) -> int:
        return min(self.vocab_size or 2**31, 2**31)

    @derived
    def padding(self) -> dict[str, Any]:
        return {"input_ids": self.pad_id, "labels": IGNORED, "position_ids": 0}

    @derived
    def cost(self) -> Cost:
        is_copied = not self.holds_text and not self.keeps_rows_whole
        return Cost(self.max_length * (_SECONDS_TO_COPY if is_copied else _SECONDS_TO_TOKENISE), 12 * self.max_length)

    def make(self, rows: Rows, keys: Keys) -> Made:
        """Makes no arrays, but finds the bad rows."""
        lengths = self.lengths(rows).astype(np.int64)
        runs = Runs(np.arange(len(rows)), np.zeros_like(lengths), lengths, np.cumsum(lengths) - lengths)
        return Made({}, self.pack(rows, runs, {name: np.empty(lengths.sum(), np.int32) for name in self.padding}))

    def _write(self, runs: Runs, ids: np.ndarray, labels: np.ndarray, arrays: Batch) -> np.ndarray:
        """Writes the runs, given their tokens end to end. Returns the runs that have an id outside the vocabulary."""
        offsets, targets = runs.expanded()
        arrays["input_ids"][targets], arrays["position_ids"][targets] = ids, offsets
        arrays["labels"][targets] = np.where(offsets, labels, IGNORED)
        outside = np.flatnonzero((ids < 0) | (ids >= self._id_limit))
        return np.unique(np.searchsorted(np.cumsum(runs.counts), outside, side="right"))

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"the tokenizer's split_special_tokens": self.vocabulary.splits_special_tokens}
