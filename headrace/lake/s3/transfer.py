"""Sends a signed request for a byte range, and receives the answer straight into a buffer.

Run as a program, in a process group of its own, it forks a *fetcher* for each socket that it is sent, which does the
same for another process. It imports only the standard library, so that it starts at once and takes little memory.
"""

import http.client
import mmap
import os
import pickle
import signal
import socket
import ssl
from collections import defaultdict
from contextlib import suppress
from functools import cache
from typing import NamedTuple, NoReturn
from urllib.parse import urlsplit

MESSAGE_BYTES = 2**16
_ERROR_BYTES = 2**13


class Request(NamedTuple):
    """A request for a whole object. Its signature leaves out the range, so it serves for any."""

    url: str
    headers: dict[str, str]
    certificates: str | None  # the file of those that a server's must chain to; None accepts any server
    connect_seconds: float | None
    read_seconds: float | None


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]  # with lower-case names
    has_range: bool  # whether the buffer has been filled with the range that was asked for
    error: bytes  # the start of the body, if the status is an error's


@cache
def _tls(certificates: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if certificates:
        context.load_verify_locations(certificates)
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class Connections:
    """Keeps connections open from one request to the next. Any thread may use it."""

    def __init__(self) -> None:
        self._idle: defaultdict[object, list[http.client.HTTPConnection]] = defaultdict(list)

    def take(self, request: Request) -> http.client.HTTPConnection:
        """An idle connection to the request's server, or one that has yet to connect."""
        url = urlsplit(request.url)
        with suppress(IndexError):
            return self._idle[url.scheme, url.netloc, request.certificates].pop()
        if url.scheme == "https":
            return http.client.HTTPSConnection(url.netloc, context=_tls(request.certificates))
        return http.client.HTTPConnection(url.netloc)

    def give_back(self, request: Request, connection: http.client.HTTPConnection) -> None:
        url = urlsplit(request.url)
        self._idle[url.scheme, url.netloc, request.certificates].append(connection)

    def get(self, request: Request, start: int, into: memoryview) -> Answer:
        """Ask for as many bytes from `start` on as fill the buffer. Raises ConnectionError if no whole answer comes."""
        connection = self.take(request)
        try:
            with _ask(connection, request, f"bytes={start}-{start + len(into) - 1}") as response:
                answer = _receive(response, start, into)
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            raise ConnectionError(f"{type(error).__name__}: {error}") from None
        if answer.has_range:
            self.give_back(request, connection)
        else:
            connection.close()
        return answer

    def close(self) -> None:
        while self._idle:
            for connection in self._idle.popitem()[1]:
                connection.close()


def _ask(connection: http.client.HTTPConnection, request: Request, byte_range: str) -> http.client.HTTPResponse:
    def send() -> http.client.HTTPResponse:
        url = urlsplit(request.url)
        target = f"{url.path}?{url.query}" if url.query else url.path
        connection.sock.settimeout(request.read_seconds)
        connection.request("GET", target, headers=request.headers | {"Range": byte_range})
        return connection.getresponse()

    if connection.sock:
        with suppress(ConnectionError, ssl.SSLEOFError):  # servers close idle connections, which is no failure
            return send()
        connection.close()
    connection.timeout = request.connect_seconds
    connection.connect()
    return send()


def _receive(response: http.client.HTTPResponse, start: int, into: memoryview) -> Answer:
    headers = {name.lower(): value for name, value in response.getheaders()}
    has_range = response.status == http.HTTPStatus.PARTIAL_CONTENT
    has_range &= headers.get("content-range", "").startswith(f"bytes {start}-{start + len(into) - 1}/")
    if has_range and ((received := response.readinto(into)) < len(into) or response.read(1)):
        raise ConnectionError(f"the answer is cut short or too long: it has {received} of {len(into)} bytes")
    is_error = response.status >= http.HTTPStatus.BAD_REQUEST
    return Answer(response.status, headers, has_range, response.read(_ERROR_BYTES) if is_error else b"")


def _be_fetcher(client: socket.socket) -> NoReturn:
    """Each message is a request, a start and a size, with the file to fill. It replies with an answer or an error."""
    try:
        connections = Connections()
        while True:
            message, (file,), _, _ = socket.recv_fds(client, MESSAGE_BYTES, 1)  # raises once the client has gone
            request, start, size = pickle.loads(message)
            with mmap.mmap(file, size, mmap.MAP_SHARED | mmap.MAP_POPULATE) as buffer, memoryview(buffer) as into:
                os.close(file)
                try:
                    reply: object = tuple(connections.get(Request(*request), start, into))
                except OSError as error:
                    reply = str(error)
            client.send(pickle.dumps(reply))
    finally:
        os._exit(0)


def _fork_fetchers(client: socket.socket) -> None:
    """When the client has gone, however it ended, this ends its own process group, which holds only the fetchers."""
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):  # a run that is told to stop still needs its rows
        signal.signal(number, signal.SIG_IGN)
    while sockets := socket.recv_fds(client, 1, 1)[1]:
        if not os.fork():
            client.close()
            _be_fetcher(socket.socket(fileno=sockets[0]))
        os.close(sockets[0])
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _fork_fetchers(socket.socket(fileno=0))
