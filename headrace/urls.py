"""Reads a URL's scheme, and keeps secrets out of what is shown or saved."""

import re
from typing import Any

_S3 = ("s3", "s3a")
_HAS_SCHEME = re.compile(r"[\w+.-]+://")
HIDDEN = "<hidden>"
# A password may hold any character, so it runs to the last @. Digits and then a slash are a port.
_PASSWORD = re.compile(r"(://[^/:\s\[]*):(?!\d*/)\S*@")
_TOKEN_AS_USER = re.compile(r"(https?://)[^/\s]+@")  # with other schemes, that is a user's or a container's name
_SIGNATURE = re.compile(r"([?&][\w.-]*(?:sig|token|key|secret|credential|pass|auth|code|policy)[\w.-]*=)[^&\s]+", re.I)
_SECRET_NAME = re.compile(
    r"(.*[_.-])?(api_?key|access_?key|secret(_?key)?|password|credentials?|(auth|access|hf|api)_?token)|(.*\.)?token",
    re.I,
)


def scheme(url: str) -> str:
    """A URL's scheme. A plain path gives `file`, and `s3a` gives `s3`."""
    protocol = url.partition("://")[0] if "://" in url else "file"
    return "s3" if protocol in _S3 else protocol


def url_under(root: str, path: str) -> str:
    """The URL of a table's file. Its path is relative to the table's root, unless the file lies elsewhere."""
    return path if path.startswith("/") or _HAS_SCHEME.match(path) else f"{root}/{path}"


def redact_url(text: str) -> str:
    """Removes the password, token or signature from every URL in the text."""
    return _SIGNATURE.sub(rf"\1{HIDDEN}", _TOKEN_AS_USER.sub(r"\1", _PASSWORD.sub(r"\1@", text)))


def redact_settings(value: Any) -> Any:
    """A JSON value with its URLs redacted, and with `HIDDEN` for the text under any key such as `api_key`."""
    if isinstance(value, dict):
        return {
            key: HIDDEN if isinstance(item, str) and _SECRET_NAME.fullmatch(str(key)) else redact_settings(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(map(redact_settings, value))
    return redact_url(value) if isinstance(value, str) else value
