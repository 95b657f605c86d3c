"""Tells which columns of chats must be stored as JSON, since parquet's structs would change them.

A struct has one type for each field and one order of fields. So an argument that is 1 in one call and 0.5 in another
would become 1.0, a null argument would be lost, and a model would learn that.
"""

import json
from typing import Any

import pyarrow as pa

_CALLS = ("tool_calls", "function_call")


class ChatColumn:
    """Looks at a column's values, a chunk at a time."""

    def __init__(self) -> None:
        self.needs_json = False
        self._content_types: set[type] = set()

    def look_at(self, name: str, values: list[Any]) -> None:
        """Sets `needs_json` on tool calls, tools' schemas, or content of several types."""
        items = [item for value in values if isinstance(value, list) for item in value if isinstance(item, dict)]
        messages = [item for item in items if "role" in item or "from" in item]
        self._content_types |= {type(message.get("content")) for message in messages} - {type(None)}
        has_calls = any(message.get(key) for message in messages for key in _CALLS)
        has_schemas = name in ("tools", "functions") and any(
            "function" in item or "parameters" in item for item in items
        )
        self.needs_json |= has_calls or has_schemas or len(self._content_types) > 1

    def as_json(self, values: list[Any]) -> pa.Array:
        texts = [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
        return pa.array(texts, pa.json_())
