"""Builds fsspec's clients for remote storage, and tells what their errors mean."""

import errno
import os
from typing import Any
from weakref import WeakValueDictionary

import fsspec

from headrace.config import pipeline_settings
from headrace.errors import HeadraceError
from headrace.urls import redact_url, scheme

# These list a whole tree in one call, have no folders to create, and show a new file only once it is whole.
OBJECT_STORES = ("s3", "gs", "gcs", "abfs", "abfss", "az", "memory")
ONE_ATTEMPT = {"total_max_attempts": 1}  # for botocore, since `Storage.call` retries, and logs each retry
_CREDENTIAL_OPTIONS = {"key", "secret", "token", "username", "password", "anon", "profile", "session"}

# A forked child must never finalise its parent's clients. The two share the event loop's epoll set, so closing a
# connection in the child would make the parent deaf to it until its timeout.
_clients: WeakValueDictionary[int, fsspec.AbstractFileSystem] = WeakValueDictionary()
_parents_clients: list[list[fsspec.AbstractFileSystem]] = []
os.register_at_fork(before=lambda: _parents_clients.append([*_clients.values()]), after_in_parent=_parents_clients.pop)


def connect(url: str, options: dict[str, Any]) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return this process's client for a URL, and the path within its file system."""
    try:
        fs, path = fsspec.core.url_to_fs(url, **{"use_listings_cache": False, **options})
    except (ImportError, ValueError, TypeError) as error:
        raise HeadraceError(redact_url(f"Cannot open {url}: {error}. Check the URL and storage.options.")) from None
    if scheme(url) == "s3":
        fs.retries = 1
    _clients[id(fs)] = fs
    return fs, path


def s3_options(config: pipeline_settings.Storage) -> dict[str, Any]:
    """Build s3fs's options, with this process's AWS variables in them so that they reach nodes that lack them.

    Profiles and instance roles are left to each node, which can then refresh them.
    """
    options, env = dict(config.options), os.environ
    client = options["client_kwargs"] = dict(options.get("client_kwargs", {}))
    endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    if endpoint and "endpoint_url" not in client:
        options.setdefault("endpoint_url", endpoint)
    if region := env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION"):
        client.setdefault("region_name", region)
    has_credentials = _CREDENTIAL_OPTIONS & set(options) or "aws_access_key_id" in client
    if env.get("AWS_ACCESS_KEY_ID") and not has_credentials:
        options["key"], options["secret"] = env["AWS_ACCESS_KEY_ID"], env.get("AWS_SECRET_ACCESS_KEY")
        options["token"] = env.get("AWS_SESSION_TOKEN")
    options["config_kwargs"] = {
        "retries": ONE_ATTEMPT | {"mode": "standard"},  # or botocore adds one, and fsspec then makes a new client
        "connect_timeout": min(5.0, config.timeout_seconds),
        "read_timeout": config.timeout_seconds,
        "max_pool_connections": 2 * config.threads_to_feed(os.cpu_count() or 1),
        **options.get("config_kwargs", {}),
    }
    return options


def is_anonymous(url: str, options: dict[str, Any]) -> bool:
    """Return whether a remote URL is read without credentials, so that anyone else could read it too."""
    if scheme(url) in ("http", "https"):
        return not options and url == redact_url(url)
    if scheme(url) == "hf":
        from huggingface_hub import get_token

        return options.get("token") is False or not (options.get("token") or get_token())
    return options.get("anon") is True or options.get("token") == "anon"


def http_status(error: BaseException) -> int | None:
    """Return the status behind an error of gcsfs, of Azure's SDK or of the Hugging Face Hub."""
    return getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)


def is_mistake(error: BaseException) -> bool:
    """Return whether the request itself was wrong, so that no retry can mend it."""
    by_name = type(error).__name__ in ("ProfileNotFound", "ParamValidationError", "OfflineModeIsEnabled")
    return by_name or isinstance(error, TypeError | ValueError) or "range is not satisfiable" in str(error)


def is_denial(error: BaseException) -> bool:
    """Return whether access was refused. That includes missing credentials, and expired tokens.

    S3 answers an expired token with a bare 400 on HEAD, and gcsfs raises a plain OSError for 403.
    """
    if str(error).startswith("Forbidden") or http_status(error) in (401, 403):
        return True
    bad_request = isinstance(error, OSError) and error.errno == errno.EINVAL
    lacks_credentials = any(word in type(error).__name__ for word in ("Credential", "Authentication"))
    return bad_request or lacks_credentials or isinstance(error, PermissionError)
