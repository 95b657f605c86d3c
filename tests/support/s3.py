"""A real S3 server on loopback, behind a proxy that counts, delays and breaks requests.

The server is moto, or MinIO if HEADRACE_TEST_MINIO names its executable.
"""

import http.client
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import s3fs

KEY, SECRET = "headrace-test", "not-a-real-secret-7f3a9c"
MINIO = os.environ.get("HEADRACE_TEST_MINIO")
_ERRORS = {"throttle": (503, "SlowDown"), "deny": (403, "AccessDenied"), "expire": (400, "ExpiredToken")}
_ERRORS["precondition"] = (412, "PreconditionFailed")  # as MinIO words it, without AWS's <Condition>
_ERRORS["other region"] = (400, "AuthorizationHeaderMalformed")
_EMPTY_PAGE = b"<ListBucketResult><KeyCount>0</KeyCount><IsTruncated>true</IsTruncated></ListBucketResult>"


class Request(NamedTuple):
    method: str
    path: str
    bytes: int


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()


class _Handler(QuietHandler):
    def relay(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = proxy.fault(self)
        time.sleep(proxy.delay_seconds + 1.5 * (fault == "stall"))
        if fault == "drop":
            self.close_connection = True
            return
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            headers = [("Content-Length", str(len(content)))]
        elif fault == "empty page":
            status, content, headers = 200, _EMPTY_PAGE, [("Content-Length", str(len(_EMPTY_PAGE)))]
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)
            unsent = ("Expect", "Range") if fault == "ignore range" else ("Expect",)
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k not in unsent})
            response = upstream.getresponse()
            status, content = response.status, response.read()
            length = response.getheader("Content-Length", str(len(content)))
            dropped = ("connection", "transfer-encoding", "content-length")
            headers = [(k, v) for k, v in response.getheaders() if k.lower() not in dropped] + [
                ("Content-Length", length)
            ]
            upstream.close()
        proxy.requests.append(Request(self.command, self.path, len(content)))
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
        self.close_connection = fault in ("cut", "hang up")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.url, self.direct_url = (f"http://127.0.0.1:{port}" for port in (self.server_port, upstream_port))
        self.fs = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=self.direct_url, use_listings_cache=False)
        self.overrides = [
            f"storage.options.{k}={v}" for k, v in {"endpoint_url": self.url, "key": KEY, "secret": SECRET}.items()
        ]
        self.reset()

    def reset(self):
        self.requests, self.delay_seconds, self.fault = [], 0, lambda request: None

    def fail_reads(self, *faults):
        """The next ranged reads meet these faults, one each."""
        queue = iter(faults)
        self.fault = lambda request: next(queue, None) if "Range" in request.headers else None

    def reads(self):
        return [request for request in self.requests if request.method == "GET" and "?" not in request.path]

    def bytes_read(self):
        return sum(request.bytes for request in self.reads())


@contextmanager
def serve():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        if MINIO:
            command = [MINIO, "server", "--address", f"127.0.0.1:{port}", "--certs-dir", f"{folder}/c", f"{folder}/d"]
        env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        server = subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            proxy = Proxy(port)
            _wait_for(port, proxy.fs)
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            yield proxy
            proxy.shutdown()
        finally:
            server.kill()
            server.wait()


def _wait_for(port, fs):
    for _ in range(300):
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            fs.mkdir("lake")
            return
        except OSError:
            time.sleep(0.1)
    raise RuntimeError("The S3 server did not start.")
