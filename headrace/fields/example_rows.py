"""Makes an example of each row, from the columns that `example_columns` has chosen."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from headrace.errors import BadRow
from headrace.fields.example_columns import MASKS, holds
from headrace.fields.tokens import OUTSIDE
from headrace.lake import marks
from headrace.text import cells, example
from headrace.text.example import Example
from headrace.text.messages import Chat, Message, is_sharegpt, read_chat
from headrace.text.vocabulary import Vocabulary


class _OpenField(Protocol):
    """What is needed of `Examples`. Each encoder is built when it is first used."""

    @property
    def vocabulary(self) -> Vocabulary: ...
    @property
    def json_parts(self) -> Mapping[str, Mapping[marks.Path, str]]: ...
    @property
    def encoder(self) -> Any: ...
    @property
    def chat_encoder(self) -> Any: ...


class _Texts(NamedTuple):
    prompt: str
    response: str


class ExampleReader:
    """Reads some rows. A bad row gives an example with a `flaw`, so that every row has one example."""

    def __init__(self, field: _OpenField, columns: Mapping[str, pa.Array], *, names_system: bool) -> None:
        """`columns` are by role. Unless the user `names_system`, that column counts only for ShareGPT's chats."""
        self._field, self._columns, self._names_system = field, columns, names_system
        self._of_ids = {role for role in ("prompt", "response") if role in columns and self._holds(role) == "ids"}

    def examples(self) -> list[Example]:
        """Texts and chats are gathered first, and then tokenised in batches."""
        rows = zip(*(column.to_pylist() for column in self._columns.values()), strict=True)
        read = [self._read(dict(zip(self._columns, row, strict=True))) for row in rows]
        chats = [own for own in read if isinstance(own, Chat)]
        texts = [own for own in read if isinstance(own, _Texts)]
        field = self._field
        of_chats = iter(field.chat_encoder.encode(chats) if chats else ())
        of_texts = iter(example.of_texts(texts, field.encoder, field.vocabulary) if texts else ())
        return [
            own if isinstance(own, Example) else next(of_chats if isinstance(own, Chat) else of_texts) for own in read
        ]

    def _holds(self, role: str) -> str | None:
        return holds(self._columns[role].type, role)

    def _read(self, row: dict[str, Any]) -> Example | Chat | _Texts:
        try:
            if "input_ids" in row:
                return _ready(row)
            if "messages" in row:
                return self._chat(row, [], cells.objects(self._value(row, "messages"), "its messages"))
            return self._pair(row)
        except BadRow as flaw:
            return Example.bad(str(flaw))

    def _value(self, row: dict[str, Any], role: str) -> Any:
        if role not in row or role in self._of_ids:
            return row.get(role)
        return cells.as_written(row[role], self._columns[role].type, self._field.json_parts[role])

    def _pair(self, row: dict[str, Any]) -> Example | Chat | _Texts:
        prompt, response = self._value(row, "prompt"), self._value(row, "response")
        if prompt is None or response is None:
            raise BadRow(f"it has no {'prompt' if prompt is None else 'response'}")
        if self._of_ids:
            return self._with_ids(prompt, response)
        if isinstance(prompt, str) and isinstance(response, str):
            if not ((asked := _messages_in(prompt)) and (answered := _messages_in(response))):
                if self._names_system:
                    raise BadRow("its prompt and response are plain text, which has no place for a system message")
                return _Texts(prompt, response)
            prompt, response = asked, answered
        return self._chat(row, _as_messages(prompt, "user"), _as_messages(response, "assistant"))

    def _with_ids(self, prompt: Any, response: Any) -> Example:
        field = self._field
        if isinstance(prompt, str):
            prompt = example.prompt_ids(prompt, field.encoder)
        if isinstance(response, str):
            response = field.encoder.encode(response, add_special_tokens=False).ids
        if None in prompt or None in response:
            raise BadRow(OUTSIDE)
        return example.of_ids(prompt, response, field.vocabulary.eos_id)

    def _chat(self, row: dict[str, Any], context: list[Message], rest: list[Message]) -> Chat:
        if not self._field.vocabulary.chat_template:
            raise BadRow("it holds messages, but text.tokenizer has no chat template. Set text.chat_template")
        messages = context + rest
        has_system = self._names_system or any(map(is_sharegpt, messages[:1]))
        return read_chat(
            messages,
            known=self._field.chat_encoder.known_words,
            context=len(context),
            system=self._value(row, "system") if has_system else None,
            tools=self._value(row, "tools"),
            variables=self._value(row, "chat_template_kwargs"),
        )


def _ready(row: dict[str, Any]) -> Example:
    for role, values in row.items():
        if values is None or None in values:
            raise BadRow(f"it has a null in {role}")
    masks = [row[role] for role in MASKS if role in row]
    return example.of_ready(row["input_ids"], row.get("labels"), masks, row.get("attention_mask"))


def _messages_in(text: str) -> list[Message] | None:
    """The messages in a text that is a list of them in JSON."""
    if text.lstrip().startswith("["):
        with suppress(BadRow):
            messages = cells.objects(text, "its messages")
            return messages if all("role" in own or {"from", "value"} <= own.keys() for own in messages) else None
    return None


def _as_messages(value: Any, role: str) -> list[Message]:
    """Beside a list of messages, plain text is one more."""
    if isinstance(value, str):
        return _messages_in(value) or [{"role": role, "content": value}]
    return cells.objects(value, "its messages")
