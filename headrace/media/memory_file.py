"""Hands a cell's bytes to a decoder as a file."""

import io
from typing import Any


class MemoryFile:
    """Like a read-only `io.BytesIO`, which would first copy all of a file of which a decoder wants a small part."""

    def __init__(self, content: memoryview) -> None:
        self._content, self._position = content, 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = min(max(0, offset + (0, self._position, len(self._content))[whence]), 2**62)
        return self._position

    def read(self, size: int) -> bytes:
        return bytes(self._next(size))

    def readinto(self, buffer: Any) -> int:
        part = self._next(len(buffer))
        buffer[: len(part)] = part
        return len(part)

    def _next(self, size: int) -> memoryview:
        part = self._content[self._position : self._position + size]
        self._position += len(part)
        return part
