"""Finds WebDataset's shards, and reads the samples in each. A sample is the neighbouring files of one name."""

import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from gzip import BadGzipFile
from itertools import groupby
from typing import NamedTuple

from headrace.convert.lines import open_on_disk
from headrace.convert.rows import refuse_too_large
from headrace.errors import HeadraceError, first_line
from headrace.lake.storage import Storage
from headrace.urls import scheme

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_TO_FIRST_DOT = re.compile(r"(?:\./)?((?:.*/)?[^./]+)\.([^/]+)")  # of the file's own name, as WebDataset has it
_TO_LAST_DOT = re.compile(r"(?:\./)?(.*[^/])\.([^./]+)")
_HIDDEN = re.compile(r"(^|/)(\.[^/.]|__MACOSX/)|^__[^/]*__($|/)")
_MOST_SHARDS = 1_000_000


class Sample(NamedTuple):
    key: str
    parts: dict[str, bytes]  # by their suffixes, in lower case and without the first dot


def has_range(url: str) -> bool:
    return url.lower().endswith(SHARD_SUFFIXES) and bool(_RANGE.search(url))


def expanded(url: str) -> list[str]:
    """The URLs that a name such as `train-{000..146}.tar` stands for."""
    if not (match := _RANGE.search(url)):
        return [url]
    numbers, endings = range(int(match[1]), int(match[2]) + 1), expanded(url[match.end() :])
    if not 0 < len(numbers) * len(endings) <= _MOST_SHARDS:
        raise HeadraceError(f"In pack.source, {match[0]} must count upwards, to at most {_MOST_SHARDS:,} shards.")
    return [f"{url[: match.start()]}{number:0{len(match[1])}d}{ending}" for number in numbers for ending in endings]


def samples_in(storage: Storage, url: str, key_ends: str, is_wanted: Callable[[str], bool]) -> Iterator[Sample]:
    """Yields a shard's samples. A part whose suffix is not wanted is not read, and comes as no bytes."""
    seen: dict[int, frozenset[str]] = {}  # the suffixes of each key so far, by its hash
    shared = cache(lambda suffixes: suffixes)
    names = _TO_LAST_DOT if key_ends == "last_dot" else _TO_FIRST_DOT
    for key, files in groupby(_files_in(storage, url, names, is_wanted), lambda file: file[0]):
        parts: dict[str, bytes] = {}
        for _, suffix, content in files:
            if suffix in parts:
                raise HeadraceError(f"{url} has {key}.{suffix} twice in a row. Rename one of them, or remove it.")
            parts[suffix] = content
        if hash(key) in seen and seen[hash(key)].isdisjoint(parts):
            raise HeadraceError(
                f"In {url}, the files of {key} do not follow each other, so they would become several rows. "
                "Make the shard again with `tar --sort=name`, or unpack it and pack the folder."
            )
        seen[hash(key)] = shared(frozenset(parts))
        yield Sample(key, parts)


def _files_in(
    storage: Storage, url: str, names: re.Pattern[str], is_wanted: Callable[[str], bool]
) -> Iterator[tuple[str, str, bytes]]:
    """Yields the key, the suffix and the content of each file. Nothing is ever unpacked to a path."""
    try:
        with storage.call(url, partial(open_on_disk, scheme(url))) as file, tarfile.open(fileobj=file) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it would keep every header
                name = member.name.encode(errors="replace").decode()
                if member.isdir() or _HIDDEN.search(name) or not (match := names.fullmatch(name)):
                    continue
                if not member.isfile():
                    raise HeadraceError(
                        f"In {url}, {name} is a link or a device. Make the shard of the files themselves."
                    )
                refuse_too_large(f"In {url}, {name}", member.size)
                content = archive.extractfile(member) if is_wanted(suffix := match[2].lower()) else None
                yield match[1], suffix, content.read() if content else b""
            # Python takes a damaged header, or none, for the end. A real end is a block of zeros.
            assert archive.fileobj
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it does not end as an archive does")
            while archive.fileobj.read(2**20):  # gzip compares its checksum at the end
                pass
    except FileNotFoundError:
        raise HeadraceError(f"The shard {url} does not exist.") from None
    except (tarfile.TarError, EOFError, zlib.error, BadGzipFile) as error:
        raise HeadraceError(f"The shard {url} is damaged or cut short: {first_line(error).rstrip(':')}.") from None
