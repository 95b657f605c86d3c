"""Messages and open files between processes of one user, over a Unix socket."""

import pickle
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import FileIO
from typing import Any

_LENGTH_BYTES = 8
_FILES_AT_ONCE = 64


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
