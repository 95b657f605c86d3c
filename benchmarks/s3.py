"""An S3 server for the benchmarks, with a second address at which each request takes as long as from a cloud's."""

import os
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from fcntl import F_SETPIPE_SZ, fcntl
from pathlib import Path

from tests.support import s3

DELAY_SECONDS = 0.03
_PIPE_BYTES = 2**20


class _Relay(socketserver.BaseRequestHandler):
    """Holds back what the client sends. Answers are spliced, so it takes little from the cores under test."""

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream, suppress(OSError):
            for connection in (self.request, upstream):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            answering = threading.Thread(target=self._answer, args=[upstream], daemon=True)
            answering.start()
            try:
                while request := self.request.recv(2**16):
                    time.sleep(DELAY_SECONDS)
                    upstream.sendall(request)
            finally:
                upstream.shutdown(socket.SHUT_RDWR)
                answering.join()

    def _answer(self, upstream):
        outlet, inlet = os.pipe()
        with suppress(OSError):
            fcntl(inlet, F_SETPIPE_SZ, _PIPE_BYTES)
            while count := os.splice(upstream.fileno(), inlet, _PIPE_BYTES):
                while count:
                    count -= os.splice(outlet, self.request.fileno(), count)
            self.request.shutdown(socket.SHUT_RDWR)
        os.close(outlet)
        os.close(inlet)


class _Relays(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128


@contextmanager
def serve():
    """The tests' server, which is MinIO if HEADRACE_TEST_MINIO names it. Its `far_url` adds the delay."""
    with s3.serve() as server, _Relays(("127.0.0.1", 0), _Relay) as relays:
        relays.upstream_port, server.far_url = server.upstream_port, f"http://127.0.0.1:{relays.server_address[1]}"
        threading.Thread(target=relays.serve_forever, daemon=True).start()
        yield server
        relays.shutdown()


def upload(server, folder):
    """Returns the URL of a folder's copy, which is made once."""
    path = f"lake/{Path(folder).name}"
    if not server.fs.exists(path):
        server.fs.put(str(folder), path, recursive=True)
    return f"s3://{path}"


def credentials(url):
    """The environment in which every loader's client finds the server."""
    keys = {"AWS_ACCESS_KEY_ID": s3.KEY, "AWS_SECRET_ACCESS_KEY": s3.SECRET}
    return keys | {"AWS_ENDPOINT_URL": url, "AWS_DEFAULT_REGION": "us-east-1"}
