"""An example for fine-tuning, and how one is made of a prompt and a response, or of ready ids."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from headrace.samples.base import IGNORED
from headrace.text.encoding import added_once
from headrace.text.vocabulary import Vocabulary


class Example(NamedTuple):
    """Token ids, and for each whether it has a label, which is then the id itself."""

    ids: np.ndarray
    has_label: np.ndarray
    flaw: str | None = None  # why its row is bad

    @classmethod
    def bad(cls, flaw: str) -> Self:
        """Stands for a bad row. It has one token, so that it is packed, and reported by the batch that has it."""
        return cls(np.zeros(1, np.int64), np.zeros(1, bool), flaw)

    @classmethod
    def labelled(cls, ids: Sequence[int] | np.ndarray, has_label: np.ndarray) -> Self:
        if not has_label.any():
            return cls.bad("none of its tokens has a label")
        return cls(np.asarray(ids, np.int64), has_label)


def of_ids(prompt: list[int], response: list[int], eos_id: int | None) -> Example:
    if eos_id is not None and response[-1:] != [eos_id]:
        response = [*response, eos_id]
    ids = np.array(prompt + response, np.int64)
    return Example(ids, np.arange(len(ids)) >= len(prompt))


def of_texts(pairs: Sequence[tuple[str, str]], tokenizer: Any, vocabulary: Vocabulary) -> list[Example]:
    """Tokenises each prompt and response as one text, so that nothing comes between them, not even a word mark.

    As in TRL, the response begins where the ids differ from those of the prompt alone.
    """
    prompts = tokenizer.encode_batch_fast([prompt for prompt, _ in pairs])
    wholes = tokenizer.encode_batch_fast([prompt + response for prompt, response in pairs])
    examples = []
    for prompt, whole in zip(prompts, wholes, strict=True):
        alone, ids = np.array(added_once(prompt), np.int64), added_once(whole)
        if ids[-1:] != [vocabulary.eos_id]:
            ids.append(vocabulary.eos_id)
        most = min(len(alone), len(ids) - 1)
        differing = np.flatnonzero(alone[:most] != ids[:most])
        examples.append(Example.labelled(ids, np.arange(len(ids)) >= (differing[0] if len(differing) else most)))
    return examples


def prompt_ids(text: str, tokenizer: Any) -> list[int]:
    """For a response that is stored as ids: the prompt with what the tokenizer puts before a text, but not after."""
    encoding = tokenizer.encode(text)
    ids, is_added = added_once(encoding), encoding.special_tokens_mask
    return ids[: len(ids) - is_added[::-1].index(0)] if 0 in is_added else ids


def of_ready(ids: list[int], labels: list[int] | None, masks: list[list[int]], attended: list[int] | None) -> Example:
    """A token has a label if `labels` gives it one or, without those, if it is in all `masks`. Padding is cut off."""
    if any(len(own) != len(ids) for own in (labels, attended, *masks) if own is not None):
        return Example.bad(f"it has {len(ids):,} input_ids, but another number of labels or of a mask's flags")
    array = np.array(ids, np.int64)
    has_label = np.all(masks, axis=0) if labels is None else np.array(labels) != IGNORED
    if labels is not None and (array != labels)[has_label].any():
        return Example.bad("a label of it is neither its token's id nor -100. Store labels unshifted")
    is_token = slice(None) if attended is None else np.array(attended, bool)
    return Example.labelled(array[is_token], has_label[is_token])
