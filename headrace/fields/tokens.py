"""What the fields of tokens have in common."""

from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from headrace.config.shipped import defaults
from headrace.errors import HeadraceError
from headrace.fields.base import Field, derived, found, setting
from headrace.kernel import library
from headrace.lake.schema import is_list, type_name
from headrace.samples.base import SplitTable
from headrace.text.vocabulary import Vocabulary

OUTSIDE = "a token id of it is null or outside the vocabulary"


@dataclass(frozen=True, kw_only=True)
class Tokens(Field):
    """Reads text, which needs a tokenizer, or lists of token ids. Once it is open, its ids are the vocabulary's."""

    tokenizer: str | None = setting("text.tokenizer")
    max_length: int = setting("text.max_length")
    vocab_size: int | None = setting("text.vocab_size")
    pad_id: int | None = setting("text.pad_id")
    vocabulary: Vocabulary = found()
    holds_text: bool = found(True)

    def with_vocabulary(self, training: Self | None, **ids: Any) -> Self:
        """Loads the vocabulary, with a subclass's own `ids`. Validation shares that of training."""
        if training:
            vocabulary = training.vocabulary
        else:
            vocabulary = Vocabulary.load(self.tokenizer, size=self.vocab_size, pad_id=self.pad_id, **ids)
        settled = {name: getattr(vocabulary, name) for name in ("pad_id", *ids)}
        return replace(self, vocabulary=vocabulary, vocab_size=vocabulary.size, **settled)

    def check_tokens(self, table: SplitTable, role: str) -> bool:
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

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the encoder out of a pickle: each process builds it from the vocabulary's definition."""
        return {name: value for name, value in vars(self).items() if name != "encoder"}

    @derived
    def encoder(self) -> Any:
        return self.vocabulary.new_tokenizer()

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
