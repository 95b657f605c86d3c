"""Has s3fs make and sign the request for an object, with all its options and credentials, but not send it."""

import os
from contextvars import ContextVar
from typing import Any

from fsspec.asyn import sync

from headrace.lake.s3.transfer import Request

_is_signing: ContextVar[bool] = ContextVar("is_signing", default=False)


class _Signed(Exception):
    """Carries a request out of botocore, just before it would be sent."""


def _intercept(request: Any, **_: object) -> None:
    if _is_signing.get():
        raise _Signed(request)


def sign(fs: Any, path: str) -> Request | None:
    """Return the request for an object, or None if it must go through a proxy or show a client's certificate."""
    from botocore.utils import get_environ_proxies

    client, signed = sync(fs.loop, _sign, fs, path)
    config = client.meta.config
    proxies = get_environ_proxies(client.meta.endpoint_url) if config.proxies is None else config.proxies
    if proxies.keys() & {"http", "https"} or config.client_cert:
        return None
    headers = {name: value.decode() if isinstance(value, bytes) else value for name, value in signed.headers.items()}
    return Request(signed.url, headers, _certificates(fs), config.connect_timeout, config.read_timeout)


async def _sign(fs: Any, path: str) -> tuple[Any, Any]:
    bucket, key, version = fs.split_path(path)
    await fs.set_session()
    client = await fs.get_s3(bucket)
    client.meta.events.register("before-send.s3.GetObject", _intercept, unique_id=__name__)
    _is_signing.set(True)  # for this task alone
    try:
        await fs._call_s3("get_object", Bucket=bucket, Key=key, **({"VersionId": version} if version else {}))
    except _Signed as signed:
        return client, signed.args[0]
    raise AssertionError("botocore has sent a request without its before-send event")


def _certificates(fs: Any) -> str | None:
    """Those that botocore would trust, by its order of settings."""
    from botocore.httpsession import get_cert_path

    settings = fs.client_kwargs.get("verify"), fs.session.get_config_variable("ca_bundle")
    verify = next((value for value in settings if value is not None), os.environ.get("REQUESTS_CA_BUNDLE", True))
    return os.fspath(get_cert_path(verify)) if verify else None
