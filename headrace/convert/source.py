"""What the readers of `headrace pack` share: the `Source` that they produce, and the reading of text and JSON."""

import json
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.storage import Storage
from headrace.urls import redact_url


@dataclass(frozen=True)
class Source:
    """The rows to pack, without their images, which are read only as their rows are written."""

    table: pa.Table
    images: list[str | None] | None = None  # a URL for each row
    notes: list[str] = field(default_factory=list)  # remarks for the user, such as which files were left out
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)  # the width and height that boxes assume, by URL


def read_text(storage: Storage, url: str, encoding: str) -> str:
    """Read and decode a whole file. NUL characters are taken as a sign of the wrong encoding."""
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
        f"{redact_url(url)} is not text in pack.encoding={encoding} ({reason}). Give the encoding it was saved in: "
        "Excel uses cp1252 for CSV, and utf-16 for Unicode Text."
    )


def parse_json(text: str, url: str, *, first_line: int = 1) -> Any:
    """Parse JSON. `first_line` is the line of the file on which `text` begins, for the error message."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise HeadraceError(
            f"Line {first_line + error.lineno - 1} of {redact_url(url)} is not JSON: {error.msg}."
        ) from None
