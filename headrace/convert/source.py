"""What the readers of `headrace pack` share: the `Source` that they produce, and the reading of text and JSON."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.config.shipped import defaults
from headrace.errors import BadRow, HeadraceError
from headrace.images.codecs.decode import StoredImage

BOXES = pa.large_list(pa.large_list(pa.float64()))


class Chunk(NamedTuple):
    """Consecutive rows of a source, without their images, which are read only as the rows are written."""

    table: pa.Table
    images: Sequence[str | None] = ()  # a URL for each row, if the source has images


@dataclass(frozen=True)
class LateColumn:
    """A column that is made only as its rows are written: `value(row, image)`, where `image` is the file's content."""

    field: pa.Field
    value: Callable[[int, bytes], Any]


@dataclass(frozen=True)
class Source:
    """The rows to pack. There is at least one chunk, all have one schema, and they can be read once."""

    chunks: Iterable[Chunk]
    notes: list[str] = field(default_factory=list)  # remarks for the user, such as which files were left out
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)  # the width and height that boxes assume, by URL
    late: Sequence[LateColumn] = ()
    annotations: Iterable[str] = ()  # the URLs of the images' own files of boxes, or of their masks
    images_folder: str | None = None  # where the paths start, if a file names the images


def upright_size(content: bytes) -> tuple[int, int] | None:
    """An image's width and height, or None if it is bad, which training reports."""
    with suppress(BadRow):
        image = StoredImage(memoryview(content), max_pixels=defaults()["data"]["max_pixels"], fast=True)
        return image.width, image.height
    return None


def left_out(paths: Collection[str], why: str) -> list[str]:
    """A note on these files, if there are any."""
    return [f"Left out {len(paths):,} {why}, such as {min(paths)}."] if paths else []


def refuse_unclear_names(used: Mapping[Any, str], url: str) -> None:
    """Raise unless each class that occurs has a name of its own. `used` has their names by their numbers."""
    numbers: dict[str, Any] = {}
    for number, name in sorted(used.items()):
        if not str(name).strip():
            raise HeadraceError(f"In {url}, class {number} has no name. Give it one, or remove a stray blank line.")
        if (other := numbers.setdefault(name, number)) != number:
            raise HeadraceError(
                f"In {url}, classes {other} and {number} are both named {name}, so they would become one. Rename one "
                "or, if they are the same, give their objects one number."
            )


def decode(content: bytes, url: str, encoding: str) -> str:
    with decoding(url, encoding):
        return without_nul(content.decode(encoding))


def without_nul(text: str) -> str:
    """NUL characters are taken as a sign of the wrong encoding."""
    if "\0" in text:
        raise UnicodeError("it holds NUL characters")
    return text


@contextmanager
def decoding(url: str, encoding: str) -> Iterator[None]:
    """Name `pack.encoding` in any failure to decode."""
    try:
        yield
    except LookupError:
        raise HeadraceError(f"pack.encoding={encoding} is not an encoding. Try utf-8, utf-16 or cp1252.") from None
    except UnicodeError as error:
        reason = str(error)
        if isinstance(error, UnicodeDecodeError):  # its position counts from the piece that was being read
            reason = f"{error.reason} in {error.object[max(0, error.start - 20) : error.end + 10]!r}"
        raise HeadraceError(
            f"{url} is not text in pack.encoding={encoding} ({reason}). Give the encoding it was saved in: "
            "Excel uses cp1252 for CSV, and utf-16 for Unicode Text, which is utf-16-le if it has no BOM."
        ) from None


def parse_json(text: str, url: str, *, first_line: int = 1) -> Any:
    """Parse JSON. `first_line` is the line of the file on which `text` begins, for the error message."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise HeadraceError(f"Line {first_line + error.lineno - 1} of {url} is not JSON: {error.msg}.") from None
