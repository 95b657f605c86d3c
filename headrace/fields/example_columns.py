"""Finds the columns in which a table stores its examples for fine-tuning."""

import logging
from collections.abc import Mapping

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.schema import is_list, type_name

log = logging.getLogger("headrace")

MASKS = ("completion_mask", "assistant_masks")  # TRL's, in place of labels
_OF_CHATS = ("tools", "system", "chat_template_kwargs")
_OF_IDS = ("labels", *MASKS, "attention_mask")
# The roles that each form needs, and those that it reads if the table has them.
_FORMS = {("messages",): _OF_CHATS, ("prompt", "response"): _OF_CHATS, ("input_ids",): _OF_IDS}
_USUAL_NAMES = {
    "messages": ("messages", "conversations"),
    "response": ("response", "completion"),
    "tools": ("tools", "functions"),
}
_ANY = "text, token ids or messages"
ROLES = ("messages", "prompt", "response", "input_ids", *_OF_CHATS, *_OF_IDS)


def candidates(named: Mapping[str, str], prefix: str) -> tuple[str, ...]:
    """The columns to look for, given those that are `named`, by role. `prefix` is that of the settings."""
    roles = [role for needed in _forms(named, prefix) for role in (*needed, *_FORMS[needed]) if role not in named]
    return tuple(dict.fromkeys(name for role in roles for name in _USUAL_NAMES.get(role, (role,))))


def chosen(named: Mapping[str, str], schema: pa.Schema, prefix: str) -> dict[str, str]:
    """The column of each role that is to be read. Raises unless the table has just one form of example."""

    def present(role: str) -> list[str]:
        names = [named[role]] if role in named else _USUAL_NAMES.get(role, (role,))
        return [name for name in names if name in schema.names]

    options = []
    for needed in _forms(named, prefix):
        first, *others = map(present, needed)
        if all(others) and (needed != ("input_ids",) or any(map(present, ("labels", *MASKS)))):
            options += [dict(zip(needed, [name, *(own[0] for own in others)], strict=True)) for name in first]
    if (plain := {"prompt": "prompt", "response": "response"}) in options and len(options) > 1:
        log.warning(f"The columns prompt and response are read. {_ambiguous(options, prefix)}")
        options = [plain]
    if len(options) != 1:
        raise HeadraceError(_ambiguous(options, prefix) if options else _absent(named, prefix))
    (read,) = options
    further = [role for role in _FORMS[tuple(read)] if present(role)]
    if "labels" in further:
        further = [role for role in further if role not in MASKS]
    read |= {role: present(role)[0] for role in further}
    for role, name in read.items():
        if role not in _OF_CHATS and not holds(kind := schema.field(name).type, role):
            wanted = {"messages": "lists of messages", "prompt": _ANY, "response": _ANY}.get(role, "lists of integers")
            raise HeadraceError(f"{prefix}columns.{role}={name} holds {type_name(kind)}, not {wanted}.")
    kinds = {holds(schema.field(read[role]).type, role) for role in ("prompt", "response") if role in read}
    if kinds == {"ids", "messages"}:
        raise HeadraceError(f"Of {read['prompt']} and {read['response']}, one holds messages and the other ids.")
    if "ids" in kinds:
        if idle := [role for role in _OF_CHATS if role in named]:
            raise HeadraceError(f"{prefix}columns.{idle[0]} is for chats, but this table holds ids. Leave it out.")
        return {role: name for role, name in read.items() if role not in _OF_CHATS}
    return read


def holds(kind: pa.DataType, role: str) -> str | None:
    """What a column of this type holds in a role: "text", "ids" or "messages". None if it does not fit."""
    item = kind.value_type if is_list(kind) else None
    if role not in ("messages", "prompt", "response"):
        return "ids" if item and (pa.types.is_integer(item) or (item == pa.bool_() and "mask" in role)) else None
    if kind == pa.large_string():
        return "messages" if role == "messages" else "text"
    if item is None:
        return None
    if pa.types.is_integer(item):
        return None if role == "messages" else "ids"
    has_roles = pa.types.is_struct(item) and ("role" in item.names or {"from", "value"} <= {*item.names})
    return "messages" if has_roles or item == pa.large_string() or pa.types.is_map(item) else None


def _forms(named: Mapping[str, str], prefix: str) -> list[tuple[str, ...]]:
    """The forms that have all the roles that are named."""
    if forms := [needed for needed, further in _FORMS.items() if named.keys() <= {*needed, *further}]:
        return forms
    raise HeadraceError(
        f"{' and '.join(f'{prefix}columns.{role}' for role in named)} do not go together. An example is messages, or "
        "a prompt and a response, or input_ids with labels."
    )


def _ambiguous(options: list[dict[str, str]], prefix: str) -> str:
    ways = [" ".join(f"{prefix}columns.{role}={name}" for role, name in option.items()) for option in options]
    return f"The table has its examples in several forms. Choose one: {', or '.join(ways)}."


def _absent(named: Mapping[str, str], prefix: str) -> str:
    if "input_ids" in named:
        return (
            f"{prefix}columns.input_ids needs labels, completion_mask or assistant_masks beside it. Set "
            f"{prefix}columns.labels, or use task=clm to learn every token."
        )
    if named.keys() & {"prompt", "response"}:
        lacking = "response" if "prompt" in named else "prompt"
        return f"The table has no column {lacking}. Name it with {prefix}columns.{lacking}."
    return (
        "The table has no column messages or conversations, no prompt with a response or completion, and no input_ids "
        f"with labels. Set {prefix}columns.messages, or {prefix}columns.prompt and {prefix}columns.response, or make "
        "them in `prepare`."
    )
