"""Brings a chat, in any of the forms in which chats are stored, to the one that transformers documents."""

import re
from collections.abc import Container
from typing import Any, NamedTuple

from headrace.errors import BadRow
from headrace.text.cells import Record, objects, parsed

Message = dict[str, Any]

THOUGHTS = ("reasoning_content", "thinking", "reasoning")  # the names of the field for an answer's thoughts
END_OF_THOUGHTS = "</think>"  # where they are in its content

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"}
_NAMES_OF_TOOL = ("observation", "function", "function_response", "ipython")
_WEIGHTS = ("weight", "loss_mask", "loss", "train", "training", "masked")  # torchtune's `masked` is the inverse
_PARTIAL_WEIGHTS = ("train_detail", "training_detail")  # axolotl's, for ranges of characters
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = re.compile("image|audio|video")


class Chat(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the offsets of the assistant's messages that are to be learned
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] | None = None  # further ones for the template, such as `enable_thinking`


def read_chat(
    stored: list[Message],
    *,
    known: Container[str],
    context: int = 0,
    system: str | None = None,
    tools: Any = None,
    variables: Any = None,
) -> Chat:
    """Raises `BadRow` for a chat that cannot be trained on as it was meant.

    The first `context` messages are never learned. `known` has the words that the template names, which it may use as
    further roles and types of part. `system` opens a chat that has no system message.
    """
    if not stored:
        raise BadRow("it has no messages")
    variables = next(iter(objects(variables, "its chat_template_kwargs")), {})
    schemas = [_tool(tool) for tool in objects(tools, "its tools") or objects(variables.get("tools"), "its tools")]
    messages = [_message(own, known, schemas) for own in stored]
    turns = [turn for turn, own in enumerate(messages) if own["role"] == "assistant" and turn >= context]
    if not turns:
        raise BadRow("it has no message whose role is assistant")
    if not (answers := [turn for turn in turns if _is_learned(stored[turn])]):
        raise BadRow("each of its answers has a weight of 0")
    if system and messages[0]["role"] not in ("system", "developer"):
        messages, answers = [{"role": "system", "content": system}, *messages], [turn + 1 for turn in answers]
    # Llama's template announces tools even if their list is empty.
    return Chat(messages, answers, schemas or None, variables)


def is_sharegpt(message: Message) -> bool:
    return message.get("role") is None and message.get("from") is not None


def function_of(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    """The part with the name. OpenAI's form wraps it in `function`."""
    inner = call_or_tool.get("function")
    return inner if isinstance(inner, dict) else call_or_tool


def _message(stored: Message, known: Container[str], tools: list[dict[str, Any]]) -> Message:
    message = {name: value for name, value in stored.items() if value is not None and name not in _WEIGHTS}
    if is_sharegpt(message):
        renamed = {"from": "role", "value": "content"}
        message, known = {renamed.get(name, name): value for name, value in message.items()}, ()
    if message.get("role") == "function_call":
        message["tool_calls"], message["content"] = message.get("content"), ""
    elif "function_call" in message:  # OpenAI's form before there were several calls in a message
        message.setdefault("tool_calls", message.pop("function_call"))
    message["role"] = _role(message.get("role"), known)
    # Templates ask whether a message has the field, so an empty list would make it a call.
    if calls := objects(message.pop("tool_calls", None), "its tool calls"):
        message["tool_calls"] = [_call(call, tools) for call in calls]
    if message.keys() <= {"role", "name", "refusal"}:
        raise BadRow(f"a message of the role {message['role']} has no content")
    content = message.get("content")
    if isinstance(content, list) and (message["role"] != "tool" or all(map(_is_part, content))):
        message["content"] = [_part(part, known) for part in content]
    return message


def _role(name: Any, known: Container[str]) -> str:
    if not isinstance(name, str):
        raise BadRow("one of its messages has no role")
    if name in _OTHER_NAMES:
        return _OTHER_NAMES[name]
    # Templates have the word "function" as a field of a call, so it says nothing about the roles that they know.
    if name in _ROLES or (name in known and name != "function"):
        return name
    if name in _NAMES_OF_TOOL:
        return "tool"
    raise BadRow(f"it has the unknown role {name!r:.40}. Rename that in `prepare` to one of {', '.join(_ROLES)}")


def _is_learned(answer: Message) -> bool:
    content = answer.get("content")
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    if any(answer.get(name) for name in _PARTIAL_WEIGHTS) or not all(map(_has_weight, parts)):
        raise BadRow(
            "it has weights for parts of an answer, but an answer is learned whole or not at all. Store input_ids and "
            "labels instead"
        )
    return _has_weight(answer)


def _has_weight(message_or_part: dict[str, Any]) -> bool:
    """True unless a field says that it is not to be learned."""
    name = next((name for name in _WEIGHTS if message_or_part.get(name) is not None), None)
    if name is None:
        return True
    if (value := message_or_part[name]) not in (0, 1):
        raise BadRow(f"a message has {name}={value!r:.40}, but a token has a label or none. Use 0 or 1")
    return not value if name == "masked" else bool(value)


def _is_part(value: Any) -> bool:
    """Tells a part from an item of a list that a tool has returned."""
    kind = value.get("type") if isinstance(value, dict) else None
    return isinstance(kind, str) and (kind in _TEXT_PARTS or bool(_MEDIA.search(kind)))


def _part(stored: Any, known: Container[str]) -> dict[str, Any]:
    part = stored if isinstance(stored, dict) else {"text": stored}
    kind = str(part.get("type") or next((name for name in part if _MEDIA.search(name) and part[name]), "text"))
    if _MEDIA.search(kind):  # the template would put a placeholder for it, and the model would get nothing for that
        raise BadRow(f"it has a part of type {kind}, but task=sft makes only tokens. Use task=raw with your `collate`")
    if kind in _TEXT_PARTS:
        if not isinstance(text := part.get("text", part.get("content")), str):  # torchtune has the latter
            raise BadRow("a part of one of its messages has no text")
        return {"type": "text", "text": text}
    if kind not in known:
        raise BadRow(f"it has a part of type {kind}, which the chat template does not know")
    return part


def _call(call: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    function = dict(function_of(call))
    if not isinstance(name := function.get("name"), str):
        raise BadRow("one of its tool calls has no name")
    arguments = parsed(function.get("arguments"), f"the arguments of its call of {name}")
    schema = next((own.get("parameters") for own in map(function_of, tools) if own.get("name") == name), None)
    function["arguments"] = {} if arguments is None else _with_integers(arguments, schema)
    if function_of(call) is not call:
        return {**call, "function": function} | {"type": call.get("type", "function")}
    beside: dict[str, Any] = {key: function.pop(key) for key in ("id", "type") if key in function}
    return {"type": "function", **beside, "function": function}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool's schema. A bare function, as ShareGPT has it, is wrapped as templates expect."""
    function = dict(function_of(tool))
    if "parameters" in function:
        function["parameters"] = _schema(parsed(function["parameters"], "the parameters of one of its tools"))
    if function_of(tool) is not tool:
        return {**tool, "function": function}
    return function if "type" in tool or "name" not in tool else {"type": "function", "function": function}


def _schema(schema: Any) -> Any:
    """A JSON schema in which the bounds, default and choices of an integer are integers again."""
    if not isinstance(schema, Record):
        return schema
    if schema.get("type") == "integer":
        return {name: _whole(value) for name, value in schema.items()}
    return {name: _schema(value) for name, value in schema.items()}


def _with_integers(value: Any, schema: Any, *, is_in_struct: bool = False) -> Any:
    """Narrows the floats that the tool declares as integers. Parquet widens a field that is a float in any row."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, Record) and isinstance(properties := schema.get("properties"), dict):
        return {name: _with_integers(own, properties.get(name), is_in_struct=True) for name, own in value.items()}
    if isinstance(value, list):
        return [_with_integers(own, schema.get("items"), is_in_struct=is_in_struct) for own in value]
    return _whole(value) if is_in_struct and schema.get("type") == "integer" else value


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return [_whole(own) for own in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
