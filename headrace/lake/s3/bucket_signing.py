"""Signs requests for many objects of a bucket, each at a hundredth of what botocore would take.

s3fs signs one request, which is the pattern for the others: they differ from it only in their key and their signature.
A pattern is used only if the signature that this module gives that first request is the one that botocore gave it.
"""

import hmac
import re
from functools import reduce
from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from fsspec.asyn import sync

from headrace.lake.s3 import signing
from headrace.lake.s3.transfer import Request

_ALGORITHM = "AWS4-HMAC-SHA256"
_AUTHORIZATION = re.compile(rf"({_ALGORITHM} Credential=[^/]*/(\S+), SignedHeaders=(\S+), Signature=)(\w+)")


class _Signer(NamedTuple):
    """All of a Signature Version 4 that does not depend on the path."""

    key: bytes
    before_digest: str  # the string to sign, up to the digest of the canonical request
    after_path: str  # the canonical request, after its path
    before_signature: str  # the header Authorization, up to the signature

    def authorization(self, path: str) -> str:
        digest = sha256(f"GET\n{path}\n{self.after_path}".encode()).hexdigest()
        return self.before_signature + hmac.new(self.key, (self.before_digest + digest).encode(), sha256).hexdigest()


class Pattern(NamedTuple):
    request: Request  # the one that s3fs made
    before_key: str  # in a URL's path
    headers: str  # as they are sent, without Authorization
    signer: _Signer | None  # None for anonymous requests

    def head_of(self, key: str) -> str:
        """The request for an object as it is sent, without the empty line that ends it."""
        path = self.before_key + _quoted(key)
        authorization = f"Authorization: {self.signer.authorization(path)}\r\n" if self.signer else ""
        return f"GET {path} HTTP/1.1\r\n{self.headers}{authorization}"


def pattern(fs: Any, path: str) -> Pattern | None:
    """The pattern for the bucket of an object, or None if only s3fs can make its requests."""
    bucket, _, key = path.partition("/")
    if fs.split_path(path) != (bucket, key, None) or not (request := signing.sign(fs, path)):
        return None
    url = urlsplit(request.url)
    if url.query or not url.path.endswith(_quoted(key)):
        return None
    host = url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")
    headers, signer = {"host": host} | {name.lower(): value for name, value in request.headers.items()}, None
    if authorization := headers.pop("authorization", None):
        signer = _signer(authorization, headers, sync(fs.loop, _secret, fs, bucket))
        if not signer or signer.authorization(url.path) != authorization:
            return None
    sent = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return Pattern(request, url.path.removesuffix(_quoted(key)), sent, signer)


def _quoted(key: str) -> str:
    return quote(key, safe="/~")


async def _secret(fs: Any, bucket: str) -> str:
    client = await fs.get_s3(bucket)
    credentials = getattr(client, "_get_credentials", lambda: None)()  # botocore has no public way to a client's
    return (await credentials.get_frozen_credentials()).secret_key if credentials else ""


def _signer(authorization: str, headers: dict[str, str], secret: str) -> _Signer | None:
    if not (match := _AUTHORIZATION.fullmatch(authorization)):
        return None
    before_signature, scope, names, _ = match.groups()
    key = reduce(lambda key, part: hmac.digest(key, part.encode(), sha256), scope.split("/"), f"AWS4{secret}".encode())
    signed = "".join(f"{name}:{' '.join(headers.get(name, '').split())}\n" for name in names.split(";"))
    after_path = f"\n{signed}\n{names}\n{headers.get('x-amz-content-sha256')}"
    return _Signer(key, f"{_ALGORITHM}\n{headers.get('x-amz-date')}\n{scope}\n", after_path, before_signature)
