"""Reads a byte range of an object: s3fs signs the request, and its bytes come by `fetchers`."""

import time
from http import HTTPStatus
from typing import Any, NamedTuple

from headrace.lake.clients import ONE_ATTEMPT
from headrace.lake.file_stats import Stat
from headrace.lake.s3 import fetchers, signing
from headrace.lake.s3.transfer import Answer, Request

SIGNATURE_SECONDS = 5.0  # botocore renews credentials at least ten seconds before they expire
_MOST_SIGNATURES = 1024
_OTHER_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")


class _Signature(NamedTuple):
    request: Request | None
    signer: Any  # the client. It is told by identity, since a new one with new credentials equals the old
    stale_at: float


_signatures: dict[tuple[Any, str], _Signature] = {}


def read(fs: Any, path: str, *, start: int, end: int) -> tuple[memoryview, Stat | None]:
    """Return the bytes, and the object's size and ETag if the answer gave them. Raises as s3fs would.

    s3fs itself reads where it must do more than send the request: use a proxy, find a bucket's region, or retry as the
    user has told botocore to.
    """
    if request := _signed(fs, path):
        result = None
        try:
            if result := _fetched(request, start, end):
                return result
        except OSError:
            if fs.config_kwargs.get("retries", {}).items() >= ONE_ATTEMPT.items():
                raise
        finally:
            if not result:
                _signatures.pop((fs, path), None)
    return memoryview(fs.cat_file(path, start=start, end=end)), None


def _signed(fs: Any, path: str) -> Request | None:
    signature, now = _signatures.get((fs, path)), time.time()
    if not signature or signature.signer is not fs or now > signature.stale_at:
        if len(_signatures) > _MOST_SIGNATURES:
            _signatures.clear()
        signature = _signatures[fs, path] = _Signature(signing.sign(fs, path), fs, now + SIGNATURE_SECONDS)
    return signature.request


def _fetched(request: Request, start: int, end: int) -> tuple[memoryview, Stat | None] | None:
    answer, content = fetchers.fetch(request, start, end)
    if not answer.has_range:
        _raise_any_error(answer)
        return None
    size, tag = answer.headers["content-range"].rpartition("/")[2], answer.headers.get("etag")
    return content, Stat(int(size), tag.strip('"')) if tag and size.isdecimal() else None


def _raise_any_error(answer: Answer) -> None:
    from botocore.exceptions import ClientError
    from botocore.parsers import create_parser
    from s3fs.errors import translate_boto_error

    if answer.status >= HTTPStatus.BAD_REQUEST:
        response = {"status_code": answer.status, "headers": answer.headers, "body": answer.error}
        parsed = create_parser("rest-xml").parse(response, None)
        if parsed["Error"]["Code"] not in _OTHER_REGION:
            raise translate_boto_error(ClientError(parsed, "GetObject"))
