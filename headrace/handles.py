"""Files in memory, and open files and sockets that a forked child does not keep."""

import ctypes
import os
import socket
from io import FileIO
from typing import Any, TypeVar
from weakref import WeakSet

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
