"""Receives large byte ranges in other processes, into shared memory that is used again.

Python takes the GIL for every piece that a socket delivers, which under TLS is 16 kB. On threads, all of a node's bytes
would therefore pass through one GIL, and hold up a training loop in the same process.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from headrace.background import in_background
from headrace.handles import not_inherited
from headrace.lake.s3 import transfer
from headrace.lake.s3.buffers import Buffers
from headrace.lake.s3.transfer import Answer, Connections, Request

LARGE_BYTES = 2**18
IDLE_SECONDS = 10.0


def fetch(request: Request, start: int, end: int) -> tuple[Answer, memoryview]:
    """Ask for a byte range. Raises ConnectionError if no whole answer comes."""
    with _shared.use() as fetchers:
        if end - start >= LARGE_BYTES and sys.platform == "linux":
            return fetchers.fetch_elsewhere(request, start, end - start)
        content = memoryview(bytearray(end - start))
        return fetchers.connections.get(request, start, content), content


@contextmanager
def connections() -> Iterator[Connections]:
    """This process's own connections, which stay open until they have all been idle for a while."""
    with _shared.use() as fetchers:
        yield fetchers.connections


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = map(not_inherited, socket.socketpair(type=socket.SOCK_SEQPACKET))
    for end in (ours, theirs):
        end.settimeout(None)  # whatever default the user's script has set
    return ours, theirs


class _Fetchers:
    """As many fetchers, buffers of memory and connections as have been needed at once."""

    def __init__(self) -> None:
        self.connections = Connections()
        self._idle: list[socket.socket] = []  # each leads to a fetcher
        self._buffers = Buffers()
        self._forker: socket.socket | None = None  # leads to the process that forks the fetchers
        self._lock = threading.Lock()

    def fetch_elsewhere(self, request: Request, start: int, size: int) -> tuple[Answer, memoryview]:
        buffer = self._buffers.take(size)
        with self._lock:
            fetcher = self._idle.pop() if self._idle else self._new_fetcher()
        try:
            message = pickle.dumps((tuple(request), start, size))
            socket.send_fds(fetcher, [message], [buffer.file.fileno()], socket.MSG_NOSIGNAL)
            if not (message := fetcher.recv(transfer.MESSAGE_BYTES)):
                raise ConnectionError("the process that was fetching it has died")
        except BaseException:
            fetcher.close()
            self._drop_idle()  # they may all have died, and each would use up a retry
            raise
        self._idle.append(fetcher)
        content = self._buffers.content(buffer, size)
        if isinstance(reply := pickle.loads(message), str):
            raise ConnectionError(reply)
        return Answer(*reply), content

    def _new_fetcher(self) -> socket.socket:
        self._forker = self._forker or _start_forker()
        ours, theirs = _socket_pair()
        with theirs:
            try:
                socket.send_fds(self._forker, [b"f"], [theirs.fileno()], socket.MSG_NOSIGNAL)
            except ConnectionError:
                self._forker.close()
                self._forker = _start_forker()
                socket.send_fds(self._forker, [b"f"], [theirs.fileno()], socket.MSG_NOSIGNAL)
        return ours

    def _drop_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def let_go(self) -> None:
        """Close the idle connections and unmap the free buffers. It takes no lock, so a forked child may call it."""
        self.connections.close()
        self._buffers.let_go()

    def close(self) -> None:
        self.let_go()
        self._drop_idle()
        if self._forker:
            self._forker.close()


def _start_forker() -> socket.socket:
    ours, theirs = _socket_pair()
    with theirs:
        command = [sys.executable, "-I", "-S", transfer.__file__]
        forker = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, process_group=0)
    in_background(forker.wait)
    return ours


class _Shared:
    """This process's fetchers, which start when they are needed and end when they have been idle for a while."""

    def __init__(self) -> None:
        self._fetchers: _Fetchers | None = None
        self._lock, self._users, self._last_used = threading.Lock(), 0, 0.0

    @contextmanager
    def use(self) -> Iterator[_Fetchers]:
        with self._lock:
            if not self._fetchers:
                self._fetchers = _Fetchers()
                in_background(self._close_when_idle, self._fetchers)
            fetchers, self._users = self._fetchers, self._users + 1
        try:
            yield fetchers
        finally:
            with self._lock:
                self._users, self._last_used = self._users - 1, time.monotonic()

    def _close_when_idle(self, fetchers: _Fetchers) -> None:
        while True:
            time.sleep(IDLE_SECONDS / 4)
            with self._lock:
                if not self._users and time.monotonic() > self._last_used + IDLE_SECONDS:
                    self._fetchers = None
                    break
        fetchers.close()

    def leave_to_parent(self) -> None:
        """Has a forked child start afresh."""
        if self._fetchers:
            self._fetchers.let_go()
        self._fetchers, self._lock, self._users = None, threading.Lock(), 0


_shared = _Shared()
os.register_at_fork(after_in_child=_shared.leave_to_parent)
