"""Gets an object's size, version and content with one request, for tables that name an object in every row.

botocore would take longer over the request than the kernel takes over a photo, and `http.client` a fifth of that over
the answer's headers. So this reads only the plain answers of a sound server. For any other, the caller asks s3fs.
"""

import http.client
import logging
import os
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple

from headrace.lake.file_stats import Stat
from headrace.lake.s3 import bucket_signing, fetchers
from headrace.lake.s3.bucket_signing import Pattern
from headrace.lake.s3.ranges import SIGNATURE_SECONDS
from headrace.urls import redact_url

log = logging.getLogger("headrace")

_URL = re.compile(r"s3a?://([^/]+)/([^?]*[^?/])")  # s3fs reads more into a `?`, and drops a closing slash
_STATUS = re.compile(rb"HTTP/1\.1 (\d{3})")
_HEADER = re.compile(rb"\r\n(content-length|content-range|etag|connection|transfer-encoding):[ \t]*([^\r]*)", re.I)
_HEADER_BYTES = 2**14


class Start(NamedTuple):
    """The first bytes of a file, or all of them."""

    stat: Stat
    content: bytes | memoryview


class _Wanted(NamedTuple):
    whole_bytes: int
    head_bytes: int
    known: Start | None


class Objects:
    """Any thread may use it. `call` is `Storage.call`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call, self._pid, self._lock = call, os.getpid(), threading.Lock()
        self._patterns: dict[str, tuple[Pattern | None, float]] = {}  # by bucket, with the time at which it is stale

    def __reduce__(self) -> tuple[Any, ...]:
        return Objects, (self._call,)

    def start_of(self, url: str, *, whole_bytes: int, head_bytes: int, known: Start | None) -> Start | None:
        """The whole object if it has at most `whole_bytes`, and otherwise its first `head_bytes`.

        It returns `known` if that is still the object's version, and None if s3fs must be asked.
        """
        if not (match := _URL.fullmatch(url)) or not (pattern := self._pattern(match[1], url)):
            return None
        head = f"{pattern.head_of(match[2])}Range: bytes=0-{whole_bytes - 1}\r\n"
        if known and known.stat.version.isprintable():
            head += f'If-None-Match: "{known.stat.version}"\r\n'
        try:
            return _ask(pattern, f"{head}\r\n".encode(), _Wanted(whole_bytes, head_bytes, known))
        except (OSError, http.client.HTTPException) as error:
            log.warning(redact_url(f"Retry for {url}: {error}"))
            return None

    def _pattern(self, bucket: str, url: str) -> Pattern | None:
        if self._pid != os.getpid():  # a forked child lacks the thread that may have held it
            self._pid, self._lock = os.getpid(), threading.Lock()
        # One thread renews it. If that takes long, the others try for themselves, and so each fails as soon as it can.
        lock = self._lock
        is_locked = self._is_stale(bucket) and lock.acquire(timeout=SIGNATURE_SECONDS)
        try:
            if self._is_stale(bucket):
                self._patterns[bucket] = self._call(url, bucket_signing.pattern), time.time() + SIGNATURE_SECONDS
        finally:
            if is_locked:
                lock.release()
        return self._patterns[bucket][0]

    def _is_stale(self, bucket: str) -> bool:
        return time.time() > self._patterns.get(bucket, (None, 0))[1]


def _ask(pattern: Pattern, message: bytes, wanted: _Wanted) -> Start | None:
    with fetchers.connections() as connections:
        connection, is_reusable = connections.take(pattern.request), False
        try:
            received = b""
            if connection.sock:
                with suppress(ConnectionError, ssl.SSLEOFError):  # servers close idle connections, which is no failure
                    received = _send(connection.sock, message, pattern.request.read_seconds)
            if not received:
                connection.close()
                connection.timeout = pattern.request.connect_seconds
                connection.connect()
                received = _send(connection.sock, message, pattern.request.read_seconds)
            start, is_reusable = _receive(connection.sock, received, wanted)
            return start
        finally:
            if is_reusable:
                connections.give_back(pattern.request, connection)
            else:
                connection.close()


def _send(connection: socket.socket, message: bytes, timeout_seconds: float | None) -> bytes:
    """Returns the first bytes of the answer."""
    if connection.gettimeout() != timeout_seconds:
        connection.settimeout(timeout_seconds)
    connection.sendall(message)
    return connection.recv(_HEADER_BYTES)


def _receive(connection: socket.socket, received: bytes, wanted: _Wanted) -> tuple[Start | None, bool]:
    """Returns the object's start if the answer has it, and whether the connection can take another request."""
    while (end := received.find(b"\r\n\r\n")) < 0:
        if len(received) >= _HEADER_BYTES:
            return None, False
        if not (more := connection.recv(_HEADER_BYTES)):
            raise ConnectionError("the server has closed the connection")
        received += more
    status, body = int(match[1]) if (match := _STATUS.match(received)) else 0, received[end + 4 :]
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
        raise ConnectionError(f"the server answers with status {status}")
    headers = {name.lower(): value.decode("latin-1").strip() for name, value in _HEADER.findall(received, 0, end)}
    stays_open = headers.get(b"connection", "").lower() != "close"
    if status == HTTPStatus.NOT_MODIFIED:
        return wanted.known, stays_open and not body
    length, version = headers.get(b"content-length", ""), headers.get(b"etag", "").strip('"')
    if not (length.isdecimal() and version) or b"transfer-encoding" in headers:
        return None, False
    size = length if status == HTTPStatus.OK else ""  # a server may ignore the range
    if status == HTTPStatus.PARTIAL_CONTENT:
        size = headers.get(b"content-range", "").removeprefix(f"bytes 0-{int(length) - 1}/")
    if not size.isdecimal() or int(length) < min(int(size), wanted.whole_bytes):
        return None, False
    is_whole = int(size) <= wanted.whole_bytes
    content = _filled(connection, body, int(size) if is_whole else wanted.head_bytes)
    return Start(Stat(int(size), version), content), stays_open and is_whole and len(body) <= int(size) == int(length)


def _filled(connection: socket.socket, first: bytes, size: int) -> memoryview:
    content, count = memoryview(bytearray(size)), min(size, len(first))
    content[:count] = first[:count]
    while count < size:
        if not (more := connection.recv_into(content[count:])):
            raise ConnectionError(f"the answer is cut short: it has {count} of {size} bytes")
        count += more
    return content
