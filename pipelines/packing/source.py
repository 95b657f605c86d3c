"""What every reader of `app.pack` returns, and the text that they start from."""

import json
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from pipelines.core.errors import HeadraceError
from pipelines.lake.storage import Storage, shown


@dataclass(frozen=True)
class Source:
    """A table without its images, which are read as their rows are written."""

    table: pa.Table
    images: list[str | None] | None = None  # a URL for each row
    notes: list[str] = field(default_factory=list)


def read_text(storage: Storage, url: str, encoding: str) -> str:
    try:
        text = storage.read(url).decode(encoding)
    except LookupError:
        raise HeadraceError(f"pack.encoding={encoding} is not an encoding. Try utf-8, utf-16 or cp1252.") from None
    except UnicodeError as error:
        reason = str(error)
    else:
        if "\0" not in text:
            return text
        reason = "it holds NUL characters"
    raise HeadraceError(
        f"{shown(url)} is not text in pack.encoding={encoding} ({reason}). Give the encoding it was saved in: "
        "Excel uses cp1252 for CSV, and utf-16 for Unicode Text."
    )


def parse_json(text: str, url: str, *, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise HeadraceError(f"Line {first_line + error.lineno - 1} of {shown(url)} is not JSON: {error.msg}.") from None
