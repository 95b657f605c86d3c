"""The base classes of the fields of tokens: `Tokens` for all, and `PackedTokens` for those that pack sequences."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from headrace.config.shipped import defaults
from headrace.errors import HeadraceError
from headrace.fields.base import Field, derived, found, setting
from headrace.kernel import library
from headrace.lake.schema import is_list, type_name
from headrace.order.draws import Keys
from headrace.samples.base import IGNORED, Batch, Cost, Made, Runs, SplitTable
from headrace.samples.rows import Rows
from headrace.samples.tokenised import IDS
from headrace.text.sharing import loaded, shared_tokenizer
from headrace.text.vocabulary import Vocabulary

OUTSIDE = "a token id of it is null or outside the vocabulary"
_SPECIAL_IDS = ("pad_id", "mask_id", "eos_id", "special_ids")
_SECONDS_IN_NUMPY, _SECONDS_IN_KERNEL = 30e-9, 3e-9  # to pack a token


@dataclass(frozen=True, kw_only=True)
class Tokens(Field):
    """Reads text, which needs a tokenizer, or lists of token ids. Once it is open, its ids are the vocabulary's."""

    tokenizer: Any = setting("text.tokenizer")  # a name, a folder or an object; once it is open, never an object
    max_length: int = setting("text.max_length")
    vocab_size: int | None = setting("text.vocab_size")
    pad_id: int | None = setting("text.pad_id")
    vocabulary: Vocabulary = found()
    holds_text: bool = found(True)

    most_ids: ClassVar[int] = 2**63  # that its arrays can tell apart

    def open(self, table: SplitTable, training: Self | None) -> Self:
        """Loads the vocabulary, with the ids that the field has settings for. Validation shares that of training."""
        are_texts = [self._check_column(table, role) for role in self.columns()]
        ids = {name: getattr(self, name) for name in _SPECIAL_IDS if hasattr(self, name)}
        given = Vocabulary(self.vocab_size, **ids)
        vocabulary = training.vocabulary if training else loaded(given, self.tokenizer)
        ids = {name: getattr(vocabulary, name) for name in ids}
        field = replace(self, tokenizer=getattr(self.tokenizer, "name_or_path", self.tokenizer), vocabulary=vocabulary)
        return replace(field, holds_text=any(are_texts), vocab_size=vocabulary.size, **ids)

    def _check_column(self, table: SplitTable, role: str) -> bool:
        """Returns whether a column holds text. Raises if it holds neither that nor ids, or if text has no tokenizer."""
        kind = table.type_of(self.columns()[role])
        if kind != pa.large_string() and not (is_list(kind) and pa.types.is_integer(kind.value_type)):
            raise HeadraceError(f"{self.quoted(role)} holds {type_name(kind)}, not text or token ids.")
        if kind == pa.large_string() and not self.tokenizer:
            raise HeadraceError(
                f"{self.quoted(role)} holds text, so it needs a text.tokenizer: your model's Hugging Face name, "
                "such as google-bert/bert-base-uncased or distilbert/distilgpt2, or a folder."
            )
        return kind == pa.large_string()

    @property
    def _id_limit(self) -> int:
        return min(self.vocab_size or self.most_ids, self.most_ids)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the encoder out of a pickle: each process builds it from the vocabulary's definition."""
        return {name: value for name, value in vars(self).items() if name != "encoder"}

    @derived
    def encoder(self) -> Any:
        return shared_tokenizer(self.vocabulary)

    @derived
    def gil_share(self) -> float:
        return 0.2 if library.find() and not self.holds_text else 1.0

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"text.tokenizer": self.vocabulary.digest}  # its content counts, not its name

    def facts(self) -> dict[str, Any]:
        """The whole section `text`, as `model.pt` records it."""
        own = {declared.key: getattr(self, name) for name, declared in self.settings().items()}
        facts = {name: own.get(f"text.{name}", default) for name, default in defaults()["text"].items()}
        return facts | {"special_ids": list(facts["special_ids"])}


@dataclass(frozen=True, kw_only=True)
class PackedTokens(Tokens):
    """Makes `input_ids`, `labels` and `position_ids`. A subclass overrides `tokenise`, `lengths` and `pack`.

    `labels` are the ids, unshifted, as transformers' models take them. A run's first token has none. A bad row must
    have a length of at least 1, so that a batch meets it. It becomes padding, since another row in its place would move
    every later token.
    """

    eos_id: int | None = setting("text.eos_id")

    narrow, packs_rows, most_ids = ("input_ids", "labels", "position_ids"), True, 2**31

    def open(self, table: SplitTable, training: Self | None) -> Self:
        field = super().open(table, training)
        for name in ("eos_id", "pad_id"):
            if (value := getattr(field, name) or 0) >= field._id_limit:
                raise HeadraceError(f"text.{name}={value} is outside the vocabulary of {field._id_limit:,} tokens.")
        if field.holds_text and field.eos_id is None:
            raise HeadraceError("text.tokenizer has no end token to close a text with. Give its id as text.eos_id.")
        if field.packs_rows and 0 < (dropout := field.vocabulary.bpe_dropout) < 1:
            raise HeadraceError(
                f"text.tokenizer has a BPE dropout of {dropout}, so a text's length changes each time that it is "
                "tokenised, and packing would lose tokens. Set its `dropout` to null in tokenizer.json."
            )
        return replace(field, pad_id=(field.eos_id or 0) if field.pad_id is None else field.pad_id)

    @derived
    def padding(self) -> dict[str, Any]:
        return {"input_ids": self.pad_id, "labels": IGNORED, "position_ids": 0}

    @derived
    def cost(self) -> Cost:
        seconds = _SECONDS_IN_NUMPY if self.keeps_rows_whole else _SECONDS_IN_KERNEL
        return Cost(self.max_length * seconds, 12 * self.max_length)

    def _compact(self, ids: np.ndarray) -> np.ndarray:
        """The ids in 16 bits if the vocabulary allows, or else in 32. One that is outside it stays so."""
        kind = np.uint16 if self._id_limit < 2**16 else np.int32
        return np.where((ids < 0) | (ids >= self._id_limit), -1, ids).astype(kind)

    def tokenised(self, rows: Rows) -> Rows:
        """A row store gives rows that are tokenised already, and any other reader gives them as they are stored."""
        return rows if rows.has(IDS) else Rows.of(self.tokenise(rows))

    def make(self, rows: Rows, keys: Keys) -> Made:
        """Makes no arrays, but finds the bad rows."""
        _, _, bad = self._pack_whole(self.tokenised(rows) if self.tokenises else rows)
        return Made({}, bad)

    def _pack_whole(self, rows: Rows) -> tuple[Batch, np.ndarray, dict[int, str]]:
        """Packs the rows end to end. Returns the flat arrays, where each row ends, and why each bad one is bad."""
        lengths = self.lengths(rows).astype(np.int64)
        ends = np.cumsum(lengths)
        flat = {name: np.empty(lengths.sum(), np.int32) for name in PackedTokens.narrow}
        bad = self.pack(rows, Runs(np.arange(len(rows)), np.zeros_like(lengths), lengths, ends - lengths), flat)
        return flat, ends, bad

    def _write(self, runs: Runs, ids: np.ndarray, labels: np.ndarray, arrays: Batch) -> np.ndarray:
        """Writes the runs, given their tokens end to end. Returns the runs that have an id outside the vocabulary."""
        offsets, targets = runs.expanded()
        arrays["input_ids"][targets], arrays["position_ids"][targets] = ids, offsets
        arrays["labels"][targets] = np.where(offsets, labels, IGNORED)
        outside = np.flatnonzero((ids < 0) | (ids >= self._id_limit))
        return np.unique(np.searchsorted(np.cumsum(runs.counts), outside, side="right"))

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"the tokenizer's split_special_tokens": self.vocabulary.splits_special_tokens}
