"""Keeps a trained text model with the tokenizer whose ids it knows."""

import json
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError
from headrace.text.vocabulary import load_tokenizer

_FILES = ("tokenizer*", "vocab*", "*.model")


def vocabulary_digest(tokenizer: str) -> str:
    """A hash of every token's id. Tokens that were added afterwards do not count, since they renumber no other."""
    ids = load_tokenizer(tokenizer).backend_tokenizer.get_vocab(with_added_tokens=False)
    return sha256(json.dumps(ids, sort_keys=True).encode()).hexdigest()[:12]


def _digest_if_there(tokenizer: str | None) -> str | None:
    if not tokenizer:
        return None
    folder = Path(tokenizer)
    if folder.is_absolute() and not any(path for pattern in _FILES for path in folder.glob(pattern)):
        return None  # for a model's folder, transformers would make one up
    try:
        return vocabulary_digest(tokenizer)
    except HeadraceError:
        return None


def check_saved_tokenizer(tokenizer: str | None, saved: Mapping[str, Any]) -> None:
    """Raises if a tokenizer numbers its tokens otherwise than the one with which a `model.pt` was trained."""
    # An older file has only the tokenizer's name.
    trained = saved.get("vocabulary_digest") or _digest_if_there(saved.get("tokenizer"))
    if trained and _digest_if_there(tokenizer) not in (trained, None):
        raise HeadraceError(
            f"text.tokenizer={tokenizer} has another vocabulary than model.init_from was trained with, so its ids "
            f"would mean other tokens. Set text.tokenizer to the one that was then at {saved['tokenizer']}."
        )


def check_published_tokenizer(tokenizer: str, model: str) -> None:
    """Raises if a pretrained model comes with a tokenizer that numbers its tokens otherwise."""
    if tokenizer != model and _digest_if_there(model) not in (vocabulary_digest(tokenizer), None):
        raise HeadraceError(
            f"text.tokenizer={tokenizer} has another vocabulary than the pretrained {model}, so its ids would mean "
            f"other tokens. Set text.tokenizer={model}."
        )
