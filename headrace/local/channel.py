"""Messages and open files between processes of one user, over a Unix socket."""

import ctypes
import os
import pickle
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import FileIO
from typing import Any, TypeVar
from weakref import WeakSet

_LENGTH_BYTES = 8
_FILES_AT_ONCE = 64
_MFD_CLOEXEC = 1
_LIBC = ctypes.CDLL(None, use_errno=True)

Handle = TypeVar("Handle", socket.socket, FileIO)
_not_inherited: WeakSet[Any] = WeakSet()


def _close_in_child() -> None:
    for handle in list(_not_inherited):
        handle.close()


os.register_at_fork(after_in_child=_close_in_child)


def not_inherited(handle: Handle) -> Handle:
    """Has every forked child close its copy, which would keep a connection open or memory in use after we let go."""
    _not_inherited.add(handle)
    return handle


class _MemoryFile(FileIO):
    def __del__(self) -> None:
        """Closes it without a warning, since it is meant to live for as long as anything refers to it."""
        self.close()


def memory_file(name: str) -> FileIO:
    """A file in memory that has no path. The kernel frees it when its last user ends, however that happens."""
    descriptor = _LIBC.memfd_create(f"headrace-{name}".encode(), _MFD_CLOEXEC)  # conda's Python lacks the one in `os`
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return _MemoryFile(descriptor, "r+")


class Channel:
    """One end of a connection. Its methods raise `ConnectionError` once the other end has gone."""

    def __init__(self, connection: socket.socket, timeout_seconds: float | None = None) -> None:
        self._socket = connection
        connection.settimeout(timeout_seconds)  # whatever default the user's script has set

    def send(self, message: Any) -> None:
        content = pickle.dumps(message)
        self._socket.sendall(len(content).to_bytes(_LENGTH_BYTES) + content, socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(_LENGTH_BYTES))))

    def _read(self, count: int) -> bytearray:
        content = bytearray(count)
        rest = memoryview(content)
        while rest:
            if not (received := self._socket.recv_into(rest)):
                raise ConnectionError("The other process has closed its connection.")
            rest = rest[received:]
        return content

    def send_files(self, files: Sequence[FileIO]) -> None:
        for first in range(0, len(files), _FILES_AT_ONCE):
            socket.send_fds(self._socket, [b"f"], [file.fileno() for file in files[first : first + _FILES_AT_ONCE]])

    def receive_files(self, count: int) -> Iterator[FileIO]:
        """Yields the files of one `send_files`, a few at a time, so that the caller can close each in turn."""
        for _ in range(0, count, _FILES_AT_ONCE):
            marker, descriptors, _, _ = socket.recv_fds(self._socket, 1, _FILES_AT_ONCE)
            if not marker:
                raise ConnectionError("The other process has closed its connection.")
            yield from [FileIO(descriptor) for descriptor in descriptors]

    def hang_up(self) -> None:
        """Ends the connection, which wakes any thread that waits on either end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()
