"""Loads a tokenizer, and keeps what tokenising and masking need of it."""

import copy
import re
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from headrace.config.extras import optional
from headrace.errors import HeadraceError, first_line

_ROLES = (("eos", "sep"), ("bos", "cls", "unk"))  # the special tokens that close a text, and the others
_DROPOUT = re.compile(r'"model":\{"type":"\w+"(?:,"dropout":([\d.e-]+))?')  # in a tokenizer's definition


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer as plain values, so that the processes that build batches import neither transformers nor Torch."""

    size: int | None = None
    pad_id: int | None = None
    mask_id: int | None = None
    special_ids: tuple[int, ...] = ()
    definition: str | None = None  # the tokenizer as JSON for the `tokenizers` library; None without `text.tokenizer`
    # The tokenizer's settings that its definition lacks, if they are not the usual ones.
    pads_left: bool = False
    truncates_left: bool = False
    splits_special_tokens: bool = False  # in a text, such as "[SEP]", as if they were ordinary words
    pad_is_also_a_token: bool = False  # such as that for an unknown word, or the end
    pad_closes_texts: bool = False
    eos_id: int | None = None  # closes a packed document
    chat_template: str | None = None
    tool_template: str | None = None  # for chats with tools, if the tokenizer has another template for those
    named_tokens: tuple[tuple[str, str], ...] = ()  # such as `eos_token`, which a chat template may use
    most_tokens: int | None = None  # that the tokenizer's model takes

    @cached_property
    def digest(self) -> str | None:
        """Stands for the tokenizer in a recipe, where it counts by its content and not by its name."""
        return self.definition and f"sha256:{sha256(self.definition.encode()).hexdigest()[:12]}"

    @cached_property
    def bpe_dropout(self) -> float:
        """The chance that the tokenizer skips a merge."""
        found = _DROPOUT.search(self.definition or "")
        return float(found[1] or 0) if found else 0.0

    def new_tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` that neither pads nor truncates."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(str(self.definition))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = self.splits_special_tokens
        return tokenizer

    def with_tokenizer(self, given: Any) -> Self:
        """Fills in what is not set from any tokenizer, by name or as an object, and adds its special ids."""
        tokenizer = (load_tokenizer(given) if isinstance(given, str) else _as_new(given)) if given else None
        pad_id = getattr(tokenizer, "pad_token_id", None) if self.pad_id is None else self.pad_id
        mask_id = getattr(tokenizer, "mask_token_id", None) if self.mask_id is None else self.mask_id
        special = {*self.special_ids, *getattr(tokenizer, "all_special_ids", ()), pad_id, mask_id}
        closing, others = ([getattr(tokenizer, f"{name}_token_id", None) for name in names] for names in _ROLES)
        template = getattr(tokenizer, "chat_template", None)
        named = getattr(tokenizer, "special_tokens_map", {})
        return type(self)(
            eos_id=next((token for token in (self.eos_id, *closing) if token is not None), None),
            chat_template=template.get("default") if isinstance(template, dict) else template,
            tool_template=template.get("tool_use") if isinstance(template, dict) else None,
            named_tokens=tuple((name, token) for name, token in named.items() if isinstance(token, str)),
            most_tokens=getattr(tokenizer, "model_max_length", None),
            pads_left=getattr(tokenizer, "padding_side", "") == "left",
            truncates_left=getattr(tokenizer, "truncation_side", "") == "left",
            splits_special_tokens=bool(getattr(tokenizer, "split_special_tokens", False)),
            pad_is_also_a_token=pad_id is not None and pad_id in closing + others,
            pad_closes_texts=pad_id is not None and pad_id in closing,
            definition=tokenizer.backend_tokenizer.to_str() if tokenizer is not None else None,
            size=self.size or (len(tokenizer) if tokenizer is not None else None),
            pad_id=pad_id,
            mask_id=mask_id,
            special_ids=tuple(sorted(token for token in special if token is not None)),
        )


def _as_new(tokenizer: Any) -> Any:
    """A copy without the padding and truncation that its last call has left in it, which would change its digest."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    return tokenizer


def load_tokenizer(name: str) -> Any:
    transformers = optional("transformers", f"text.tokenizer={name}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids) or not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("it has no vocabulary for the `tokenizers` library")
    except (OSError, ValueError, ImportError) as error:
        raise HeadraceError(
            f"Cannot load text.tokenizer={name}: {first_line(error)} Give a Hugging Face name or a folder."
        ) from None
    return tokenizer


def save_tokenizer(name: str, folder: Path, *, chat_template: str | None) -> None:
    """Saves a tokenizer beside a model, with the chat template on which that was trained if it is not its own."""
    tokenizer = load_tokenizer(name)
    if chat_template:
        tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
