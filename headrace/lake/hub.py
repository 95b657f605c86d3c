"""Looks up and reads files on the Hugging Face Hub, at `hf://` URLs.

`HfFileSystem` keeps its listings for ever, whatever `use_listings_cache` says, while a branch may move at any time.
"""

from contextlib import suppress
from typing import Any

from headrace.lake.clients import http_status


def info(fs: Any, path: str) -> dict[str, Any]:
    """As `fs.info`, but up to date."""
    path = fs.resolve_path(path).unresolve()
    for entry in fs.dircache.get(path.rpartition("/")[0], ()):
        if entry["name"] == path and "blob_id" in entry and _is_still_served(fs, entry):
            return entry
    fs.invalidate_cache(path)
    return fs.info(path)


def _is_still_served(fs: Any, entry: dict[str, Any]) -> bool:
    """Ask for one file's hash. The Hub allows far more such requests than listings, and a check follows every read."""
    from huggingface_hub import get_hf_file_metadata

    with suppress(OSError):  # a new listing then tells
        served = get_hf_file_metadata(fs.url(entry["name"]), token=fs.token, endpoint=fs.endpoint).etag
        return served == (entry["lfs"].sha256 if entry["lfs"] else entry["blob_id"])
    return False


def read(fs: Any, path: str, start: int | None, end: int | None) -> bytes:
    """As `fs.cat_file`, which would fetch 5 MiB beyond the range, and cut it at the size in an old listing."""
    try:
        return fs.cat_file(path, start, end, cache_type="none", size=end or info(fs, path)["size"])
    except OSError as error:
        if http_status(error) == 404:
            raise FileNotFoundError(path) from None
        raise
