"""Small servers on loopback that answer as the Hugging Face Hub, Azure's Blob Storage and Google Cloud Storage do."""

import json
import re
import threading
import zlib
from contextlib import contextmanager
from hashlib import sha1, sha256
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlparse

from tests.support.s3 import QuietHandler


class _Handler(QuietHandler):
    def respond(self):
        self.body, url = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlparse(self.path)
        status, headers, body = self.server.answer(self, url.path, dict(parse_qsl(url.query)))
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_DELETE = respond


class Cloud(ThreadingHTTPServer):
    """Holds `files` by name. A subclass has `answer`, which returns a status, headers and a body."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.files, self.bytes_read = f"http://127.0.0.1:{self.server_port}", {}, 0

    @contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        yield self
        self.shutdown()
        self.socket.close()

    def upload(self, folder, prefix):
        files = [path for path in folder.rglob("*") if path.is_file()]
        self.files |= {f"{prefix}/{path.relative_to(folder)}": path.read_bytes() for path in files}

    def download(self, request, name, headers):
        content, span = self.files[name], request.headers.get("x-ms-range") or request.headers.get("Range")
        first, last = map(int, re.findall(r"\d+", span)) if span else (0, len(content))
        body = content[first : last + 1]
        self.bytes_read += len(body) * (request.command == "GET")
        if span:
            return 206, headers | {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(content)}"}, body
        return 200, headers, body


class Hub(Cloud):
    """The dataset me/set. A file's name begins with its revision, in which a slash is %2F."""

    listings = 0

    @property
    def overrides(self):
        return [f"storage.options.endpoint={self.url}", "storage.options.token=false"]

    def answer(self, request, path, query):
        if match := re.fullmatch(r"/api/datasets/me/set(?:/revision/([^/]+))?", path):
            exists = any(name.startswith(f"{match[1] or 'main'}/") for name in self.files)
            return (200, {}, {"id": "me/set"}) if exists else (404, {"X-Error-Code": "RevisionNotFound"}, {})
        if not (match := re.fullmatch(r"(?:/api)?/datasets/me/set/(tree|resolve)/([^/]+)/?(.*)", path)):
            return 404, {"X-Error-Code": "RepoNotFound"}, {}
        revision, name = match[2], f"{match[2]}/{unquote(match[3])}"
        if match[1] == "resolve" and name in self.files:
            return self.download(request, name, {"X-Linked-Etag": f'"{sha256(self.files[name]).hexdigest()}"'})
        self.listings += 1
        entries, prefix = {}, name.rstrip("/") + "/"
        for file, content in self.files.items():
            if file.startswith(prefix):
                child, is_folder, _ = file.removeprefix(prefix).partition("/")
                entries[child] = {
                    "type": "directory" if is_folder else "file",
                    "path": (prefix + child).removeprefix(f"{revision}/"),
                    "oid": sha1(content).hexdigest(),
                    "size": len(content),
                    "lfs": {"oid": sha256(content).hexdigest(), "size": len(content), "pointerSize": 130},
                }
        return (200, {}, [*entries.values()]) if entries else (404, {"X-Error-Code": "EntryNotFound"}, {})


class Azure(Cloud):
    """The container `lake`, which refuses every name that does not begin with one of `granted`."""

    granted = ("",)
    _WHEN = "Mon, 01 Jan 2024 00:00:00 GMT"

    @property
    def overrides(self):
        return [f"storage.options.connection_string='BlobEndpoint={self.url}/account;SharedAccessSignature=sig=x'"]

    def answer(self, request, path, query):
        name = unquote(path).removeprefix("/account/lake").lstrip("/") or query.get("prefix", "")
        if not name.startswith(self.granted):
            return 403, {"x-ms-error-code": "AuthorizationPermissionMismatch"}, b""
        if query.get("comp") == "list":
            blobs = "".join(self._listed(file) for file in list(self.files) if file.startswith(name))
            page = f'<EnumerationResults ContainerName="lake"><Blobs>{blobs}</Blobs><NextMarker/></EnumerationResults>'
            return 200, {"Content-Type": "application/xml"}, page.encode()
        if request.command == "PUT":
            if name in self.files and request.headers.get("If-None-Match"):
                return 409, {"x-ms-error-code": "BlobAlreadyExists"}, b""
            self.files[name] = request.body
            return 201, {}, b""
        if name not in self.files:
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        if request.command == "DELETE":
            del self.files[name]
            return 202, {}, b""
        facts = {"ETag": f'"{zlib.crc32(self.files[name])}"', "Last-Modified": self._WHEN}
        return self.download(request, name, facts | {"x-ms-blob-type": "BlockBlob"})

    def _listed(self, name):
        content = self.files[name]
        facts = f"<Etag>{zlib.crc32(content)}</Etag><Content-Length>{len(content)}</Content-Length>"
        return f"<Blob><Name>{name}</Name><Properties>{facts}<BlobType>BlockBlob</BlobType></Properties></Blob>"


class Gcs(Cloud):
    """The bucket `lake`. Raising `metageneration` stands for a change of every object's metadata."""

    metageneration = 1

    @property
    def overrides(self):
        return [f"storage.options.endpoint_url={self.url}", "storage.options.token=anon"]

    def facts(self, name):
        generation = str(zlib.crc32(self.files[name]))
        etag = f"{generation}/{self.metageneration}"
        return {"name": name, "size": str(len(self.files[name])), "generation": generation, "etag": etag}

    def answer(self, request, path, query):
        name = unquote(path.partition("/o/")[2])
        if not name:
            return 200, {}, {"items": [self.facts(f) for f in self.files if f.startswith(query.get("prefix", ""))]}
        if name not in self.files:
            return 404, {}, {}
        return self.download(request, name, {}) if query.get("alt") == "media" else (200, {}, self.facts(name))
