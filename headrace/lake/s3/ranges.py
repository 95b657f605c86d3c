"""Reads a byte range of an object: s3fs signs the request, and its bytes come by `fetchers`."""

import time
from http import HTTPStatus
from typing import Any

from headrace.lake.file_stats import Stat
from headrace.lake.s3 import fetchers, signing
from headrace.lake.s3.transfer import Answer, Request

_SIGNATURE_SECONDS = 5.0  # botocore renews credentials at least ten seconds before they expire
_MOST_SIGNATURES = 1024
_OTHER_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")

_signatures: dict[tuple[Any, str], tuple[Request | None, float]] = {}  # each with the time at which it is stale


def read(fs: Any, path: str, *, start: int, end: int) -> tuple[memoryview, Stat | None]:
    """Return the bytes, and the object's size and ETag if the answer gave them. Raises as s3fs would.

    s3fs itself reads where it must do more than send the request, such as use a proxy or find a bucket's region.
    """
    if request := _signed(fs, path):
        answer, content = fetchers.fetch(request, start, end)
        if answer.has_range:
            size, tag = answer.headers["content-range"].rpartition("/")[2], answer.headers.get("etag")
            return content, Stat(int(size), tag.strip('"')) if tag and size.isdecimal() else None
        _signatures.pop((fs, path), None)
        _raise_any_error(answer)
    return memoryview(fs.cat_file(path, start=start, end=end)), None


def _signed(fs: Any, path: str) -> Request | None:
    request, stale_at = _signatures.get((fs, path), (None, 0.0))
    if (now := time.time()) > stale_at:
        if len(_signatures) > _MOST_SIGNATURES:
            _signatures.clear()
        request, _ = _signatures[fs, path] = signing.sign(fs, path), now + _SIGNATURE_SECONDS
    return request


def _raise_any_error(answer: Answer) -> None:
    from botocore.exceptions import ClientError
    from botocore.parsers import create_parser
    from s3fs.errors import translate_boto_error

    if answer.status >= HTTPStatus.BAD_REQUEST:
        response = {"status_code": answer.status, "headers": answer.headers, "body": answer.error}
        parsed = create_parser("rest-xml").parse(response, None)
        if parsed["Error"]["Code"] not in _OTHER_REGION:
            raise translate_boto_error(ClientError(parsed, "GetObject"))
