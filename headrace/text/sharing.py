"""Lets a pipeline's sources share one tokenizer, which takes a tenth of a second to load and megabytes to hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from headrace.text.vocabulary import Vocabulary

_KEPT_TOKENIZERS = 8  # in a process

# By what was given: the tokenizer, so that its `id` stays its own, and the vocabulary.
_loaded: ContextVar[dict[tuple[object, ...], tuple[Any, Vocabulary]] | None] = ContextVar("loaded", default=None)


@contextmanager
def loading_once() -> Iterator[None]:
    """Within this, `loaded` reads each tokenizer once. A later pipeline reads it again, since it may have changed."""
    token = _loaded.set({})
    try:
        yield
    finally:
        _loaded.reset(token)


def loaded(given: Vocabulary, tokenizer: Any) -> Vocabulary:
    """`given.with_tokenizer(tokenizer)`."""
    if (known := _loaded.get()) is None:
        return given.with_tokenizer(tokenizer)
    if (key := (repr(given), tokenizer if isinstance(tokenizer, str) else id(tokenizer))) not in known:
        known[key] = tokenizer, given.with_tokenizer(tokenizer)
    return known[key][1]


def shared_tokenizer(vocabulary: Vocabulary, max_length: int | None = None) -> Any:
    """As `Vocabulary.new_tokenizer`, but it truncates to any `max_length`. Others use it too, so don't change it."""
    own = Vocabulary(
        definition=vocabulary.definition,
        splits_special_tokens=vocabulary.splits_special_tokens,
        truncates_left=vocabulary.truncates_left,
    )
    return _tokenizer(own, max_length)


@lru_cache(_KEPT_TOKENIZERS)
def _tokenizer(vocabulary: Vocabulary, max_length: int | None) -> Any:
    tokenizer = vocabulary.new_tokenizer()
    if max_length:
        tokenizer.enable_truncation(max_length, direction="left" if vocabulary.truncates_left else "right")
    return tokenizer
