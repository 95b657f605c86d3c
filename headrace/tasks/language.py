"""What the two tasks that pack sequences for a causal language model have in common."""

from functools import cached_property
from typing import Any

import numpy as np

from headrace.errors import HeadraceError
from headrace.samples.base import Batch, Context, Cost
from headrace.samples.packed import IGNORED, PackedSamples, Runs
from headrace.text.vocabulary import Vocabulary

OUTSIDE = "a token id of it is null or outside the vocabulary"
_SECONDS_TO_TOKENISE, _SECONDS_TO_COPY = 1e-6, 3e-9  # for each token


class PackedLanguage(PackedSamples):
    """`labels` are the ids, unshifted, as transformers' models take them. A run's first token has none."""

    def __init__(self, context: Context, *, tokenises: bool) -> None:
        super().__init__(context)
        self._config, training = context.settings.text, context.training
        self.vocabulary: Vocabulary = getattr(training, "vocabulary", None) or Vocabulary.load(self._config)
        vocabulary = self.vocabulary
        self._id_limit = min(vocabulary.size or 2**31, 2**31)
        for name in ("eos_id", "pad_id"):
            if (value := getattr(vocabulary, name) or 0) >= self._id_limit:
                raise HeadraceError(f"text.{name}={value} is outside the vocabulary of {self._id_limit:,} tokens.")
        pad_id = next((token for token in (vocabulary.pad_id, vocabulary.eos_id) if token is not None), 0)
        self.padding = {**self.padding, "input_ids": pad_id}
        width = self._config.max_length
        self.cost = Cost(width * (_SECONDS_TO_TOKENISE if tokenises else _SECONDS_TO_COPY), 12 * width)

    def _require_eos(self) -> None:
        if self.vocabulary.eos_id is None:
            raise HeadraceError("text.tokenizer has no end token to close a text with. Give its id as text.eos_id.")

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the tokenizer out of a pickle: each process builds it from the vocabulary's definition."""
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    @cached_property
    def _tokenizer(self) -> Any:
        return self.vocabulary.new_tokenizer()

    def _write(self, runs: Runs, ids: np.ndarray, labels: np.ndarray, arrays: Batch) -> np.ndarray:
        """Writes the runs, given their tokens end to end. Returns the runs that have an id outside the vocabulary."""
        offsets, targets = runs.expanded()
        arrays["input_ids"][targets], arrays["position_ids"][targets] = ids, offsets
        arrays["labels"][targets] = np.where(offsets, labels, IGNORED)
        outside = np.flatnonzero((ids < 0) | (ids >= self._id_limit))
        return np.unique(np.searchsorted(np.cumsum(runs.counts), outside, side="right"))

    def recipe(self) -> dict[str, Any]:
        return {
            "text.tokenizer": self.vocabulary.digest,
            "text.max_length": self._config.max_length,
            "text.vocab_size": self.vocabulary.size,
            "text.pad_id": self.padding["input_ids"],
            "text.eos_id": self.vocabulary.eos_id,
            "the tokenizer's split_special_tokens": self.vocabulary.splits_special_tokens,
        }

    def facts(self) -> dict[str, Any]:
        ids = {
            "vocab_size": self.vocabulary.size,
            "pad_id": self.padding["input_ids"],
            "eos_id": self.vocabulary.eos_id,
        }
        return self._config.model_dump() | ids | {"special_ids": []}
