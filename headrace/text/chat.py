"""Renders a conversation through a tokenizer's chat template, and finds which tokens are the assistant's."""

import re
from datetime import datetime
from typing import Any

import numpy as np

from headrace.errors import BadRow, first_line
from headrace.text.vocabulary import Vocabulary

_MARKS_RESPONSES = re.compile(r"{%-?\s*generation\s*-?%}")
_TODAY = datetime(2025, 1, 1)  # for a template that prints the date, since a batch must not depend on the clock


def encode(vocabulary: Vocabulary, tokenizer: Any, messages: list[Any] | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids, and a mask of those that belong to a response. Raises `BadRow` if none does.

    A response is what the template marks with `{% generation %}`. In a template without such marks, it is what an
    assistant's message adds after the prompt for it, which includes the token that ends its turn.
    """
    if not messages or None in messages:
        raise BadRow("it has no messages, or a null one")
    # Parquet gives every message all the fields that any has, and templates ask whether a field is there.
    messages = [{name: value for name, value in message.items() if value is not None} for message in messages]
    is_marked = bool(_MARKS_RESPONSES.search(str(vocabulary.chat_template)))
    text, marked = _render(vocabulary, messages, return_assistant_tokens_mask=is_marked)
    encoding = tokenizer.encode(text, add_special_tokens=False)
    ends = np.array(encoding.offsets, np.int64).reshape(-1, 2)[:, 1]
    is_response = np.zeros(len(ends), bool)
    for start, stop in marked if is_marked else _added_by_the_assistant(vocabulary, messages, text):
        is_response |= (ends > start) & (ends <= stop)
    if not is_response.any():
        raise BadRow("it has no message whose role is assistant")
    return np.array(encoding.ids), is_response


def _added_by_the_assistant(vocabulary: Vocabulary, messages: list[Any], text: str) -> list[tuple[int, int]]:
    spans = []
    for turn, message in enumerate(messages):
        if turn and message.get("role") == "assistant":
            before, _ = _render(vocabulary, messages[:turn], add_generation_prompt=True)
            after = text if turn + 1 == len(messages) else _render(vocabulary, messages[: turn + 1])[0]
            if not (text.startswith(before) and text.startswith(after)):
                raise BadRow(
                    "the chat template rewrites its earlier turns, so its responses cannot be told apart. Mark "
                    "them in the template with {% generation %}"
                )
            spans.append((len(before), len(after)))
    return spans


def _render(vocabulary: Vocabulary, messages: list[Any], **options: bool) -> tuple[str, list[tuple[int, int]]]:
    """Returns the text, and the spans of it that the template has marked, if `options` ask for those."""
    from transformers.utils.chat_template_utils import render_jinja_template

    values: dict[str, Any] = {"strftime_now": _TODAY.strftime, **dict(vocabulary.named_tokens), **options}
    try:
        result: Any = render_jinja_template([messages], chat_template=vocabulary.chat_template, **values)
    except Exception as error:  # a template may raise anything, and many check the order of the roles
        raise BadRow(f"the chat template refuses it: {first_line(error).rstrip('.')}") from None
    (text,), marked = result
    return text, marked[0] if marked else []
