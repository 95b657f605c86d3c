"""Reads a text file line by line, as often as needed, in memory that does not grow with it."""

import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeVar

from headrace.convert.source import decoding, without_nul
from headrace.lake.storage import Storage
from headrace.urls import scheme

Row = TypeVar("Row")

_CHUNK_ROWS, _CHUNK_CHARACTERS = 10_000, 2**20


class Lines:
    """The lines of a text file, each ending in `\\n`. Every loop over them starts at the top, and ends any other."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def __iter__(self) -> Iterator[str]:
        self._file.seek(0)
        return iter(self._file)

    def read(self, characters: int = -1) -> str:
        self._file.seek(0)
        return self._file.read(characters)


@contextmanager
def open_lines(storage: Storage, url: str, encoding: str) -> Iterator[Lines]:
    """Open a file of any size, and check that all of it is text."""
    with storage.call(url, lambda fs, path: _on_disk(fs, path, scheme(url))) as file:
        with decoding(url, encoding):
            text = io.TextIOWrapper(file, encoding)
            while piece := text.read(_CHUNK_CHARACTERS):
                without_nul(piece)
        yield Lines(text)


def _on_disk(fs: Any, path: str, protocol: str) -> IO[bytes]:
    """Open a local file. A remote one is fetched once, into a file without a name, which no kill can leave behind."""
    if protocol == "file":
        return open(path, "rb")  # noqa: PTH123
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    options = {"block_size": 0} if protocol in ("http", "https") else {}  # not every web server sends ranges
    with fs.open(path, "rb", **options) as remote:
        shutil.copyfileobj(remote, copy, 2**23)
    copy.seek(0)
    return copy


def in_chunks(rows: Iterable[tuple[int, Row, int]]) -> Iterator[tuple[list[int], list[Row]]]:
    """Gather (line number, row, its characters) into lists of line numbers and of rows that take little memory."""
    numbers, chunk, size = [], [], 0
    for number, row, characters in rows:
        numbers.append(number)
        chunk.append(row)
        size += characters
        if size >= _CHUNK_CHARACTERS or len(chunk) == _CHUNK_ROWS:
            yield numbers, chunk
            numbers, chunk, size = [], [], 0
    if chunk:
        yield numbers, chunk
