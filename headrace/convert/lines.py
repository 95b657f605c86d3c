"""Reads a text file line by line, as often as needed, in memory that does not grow with it."""

import io
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

from headrace.convert.rows import Batch, batched
from headrace.errors import HeadraceError

_CHUNK_ROWS, _CHUNK_CHARACTERS = 10_000, 2**20


class Lines:
    """The lines of a text file, each ending in `\\n`. Every loop over them starts at the top, and ends any other."""

    def __init__(self, file: IO[bytes], url: str, encoding: str) -> None:
        self.url = url
        try:
            self._text = io.TextIOWrapper(file, encoding)
            while piece := self._text.read(_CHUNK_CHARACTERS):
                if "\0" in piece:  # UTF-16 would pass for UTF-8
                    raise UnicodeError("it holds NUL characters")
        except (LookupError, UnicodeError) as error:
            raise HeadraceError(
                f"{url} is not text in pack.encoding={encoding} ({getattr(error, 'reason', error)}). Give the encoding "
                "it was saved in: Excel uses cp1252 for CSV, and utf-16 for Unicode Text (utf-16-le without a BOM)."
            ) from None

    def __iter__(self) -> Iterator[str]:
        self._text.seek(0)
        return iter(self._text)

    def read(self, characters: int = -1) -> str:
        self._text.seek(0)
        return self._text.read(characters)


def open_on_disk(protocol: str, fs: Any, path: str) -> IO[bytes]:
    """Open a local file. A remote one is fetched once, into a file without a name, which no kill can leave behind."""
    if protocol == "file":
        return open(path, "rb")  # noqa: PTH123
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    options = {"block_size": 0} if protocol in ("http", "https") else {}  # not every web server sends ranges
    with fs.open(path, "rb", **options) as remote:
        shutil.copyfileobj(remote, copy, 2**23)
    copy.seek(0)
    return copy


def in_chunks(rows: Iterable[tuple[int, Any, int]]) -> Iterator[Batch]:
    """Gather (line number, row, its characters) into chunks of line numbers and rows that take little memory."""
    return batched(rows, most_rows=_CHUNK_ROWS, most_size=_CHUNK_CHARACTERS)


def parse_json(text: str, url: str, *, first_line: int = 1) -> Any:
    """Parse JSON. `first_line` is the line of the file on which `text` begins, for the error message."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise HeadraceError(f"Line {first_line + error.lineno - 1} of {url} is not JSON: {error.msg}.") from None
