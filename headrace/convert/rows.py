"""The `Rows` that every reader of `headrace pack` returns, and the helpers that several readers share."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.config.shipped import defaults
from headrace.errors import BadRow, HeadraceError, human_bytes
from headrace.images.codecs.decode import StoredImage

BOXES = pa.large_list(pa.large_list(pa.float64()))
_MOST_CELL_BYTES = 2**30  # a page of parquet holds under 2 GiB, with whatever came before the cell
Batch = tuple[list[Any], list[Any]]


class Chunk(NamedTuple):
    """Consecutive rows, without their images, which are read only as the rows are written."""

    table: pa.Table
    images: Sequence[str | None] = ()  # a URL for each row, if the source has images


class Rows(NamedTuple):
    """The rows to pack. There is at least one chunk, all have one schema, and they can be read once."""

    chunks: Iterable[Chunk]
    notes: Sequence[str] = ()  # remarks for the user, such as which files were left out
    sizes: Mapping[str, tuple[int, ...]] = {}  # the width and height that boxes assume, by URL; 0 if not given
    # The columns that are made as the rows are written, from a row's offset in its chunk and its image's bytes.
    late: Mapping[pa.Field, Callable[[int, bytes], Any]] = {}
    annotations: Iterable[str] = ()  # the URLs of the images' own files of boxes, or of their masks
    images_folder: str | None = None  # where the paths start, if a file names the images
    column: str | None = None  # that takes the files, if they are sounds or videos in place of images
    file_bytes: Mapping[str, int] = {}  # the size of each, by URL, where it is known


def batched(rows: Iterable[tuple[Any, Any, int]], *, most_rows: int, most_size: int) -> Iterator[Batch]:
    """Gather (place, value, size) into a list of places and a list of values, until either limit is reached."""
    places, values, total = [], [], 0
    for place, value, size in rows:
        places.append(place)
        values.append(value)
        total += size
        if total >= most_size or len(values) == most_rows:
            yield places, values
            places, values, total = [], [], 0
    if values:
        yield places, values


def refuse_too_large(subject: str, size: int) -> None:
    if size > _MOST_CELL_BYTES:
        raise HeadraceError(
            f"{subject} has {human_bytes(size)}, but a cell may hold {human_bytes(_MOST_CELL_BYTES)}. Cut it into "
            "pieces, or write a table of paths."
        )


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
