"""Chooses the reader for `pack.source`, and writes its rows as a new Hive-partitioned table."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.config.command_settings import Pack
from headrace.config.mistakes import defaults
from headrace.convert.coco import is_coco, read_coco
from headrace.convert.delimited import read_delimited
from headrace.convert.folders import read_folder
from headrace.convert.publishing import draft_of, refuse_to_overwrite
from headrace.convert.records import read_records
from headrace.convert.source import Source, parse_json, read_text
from headrace.errors import BadRow, HeadraceError, suggest
from headrace.images.codecs.decode import StoredImage
from headrace.lake.partitions import partition_folder
from headrace.lake.schema import type_name
from headrace.lake.storage import Storage
from headrace.lake.writing import slices, to_parquet
from headrace.urls import redact_url, scheme

_MOST_GROUP_ROWS = 20_000
_MOST_PARTITIONS = 10_000
_FORMATS = {"csv": "csv", "tsv": "csv", "txt": "csv", "jsonl": "jsonl", "ndjson": "jsonl", "json": "json"}


class Packed(NamedTuple):
    """A summary of what `pack` wrote, to show to the user."""

    rows: int
    files: int
    bytes: int
    columns: list[str]
    partition_by: list[str]
    notes: list[str]


def pack(config: Pack, storage: Storage, *, image_column: str) -> Packed:
    """Convert `pack.source` into a parquet table at `pack.out`.

    The files are written to a hidden draft folder, and published only once all of them are there.
    """
    if not config.source or not config.out:
        raise HeadraceError(
            "Give pack.source, a folder of images or a .csv, .jsonl or COCO .json, and pack.out, a new folder."
        )
    refuse_to_overwrite(storage, config.out)
    source = _read_source(storage, config.source, config, image_column)
    keys = _partition_keys(source.table, config)
    sizes = []
    with draft_of(storage, config.out) as draft:
        for folder, rows in _partitions(source.table, keys).items():
            groups = _row_groups(source, rows, keys, config.row_group_bytes, storage, image_column)
            for number, content in enumerate(_parquet_files(groups, config.file_bytes)):
                storage.write(f"{draft}/{folder}part-{number:05d}.parquet", content)
                sizes.append(len(content))
    columns = [image_column] if source.images else []
    columns += [f"{field.name} ({type_name(field.type)})" for field in source.table.schema]
    return Packed(source.table.num_rows, len(sizes), sum(sizes), columns, keys, source.notes)


def _read_source(storage: Storage, url: str, config: Pack, image_column: str) -> Source:
    """Read `url` in the format that `pack.format` names or, with `auto`, that its name and content suggest."""
    if not storage.exists(url):
        raise HeadraceError(redact_url(f"pack.source={url} does not exist."))
    is_folder = storage.stat(url) is None
    kind = "folder" if is_folder else _FORMATS.get(url.rpartition(".")[2].lower())
    kind = kind if config.format == "auto" else config.format
    if kind is None or is_folder != (kind == "folder"):
        raise HeadraceError(
            redact_url(f"Cannot tell what pack.source={url} is. Set pack.format to folder, coco, csv or jsonl.")
        )
    _refuse_idle_settings(config, kind)
    if is_folder:
        coco_files = sorted(name for name in storage.walk(f"{url}/annotations") if name.endswith(".json"))
        if coco_files and config.format == "auto":
            raise HeadraceError(
                redact_url(
                    f"pack.source={url} holds annotations/{coco_files[-1]}. Give such a file to pack its boxes or "
                )
                + "captions, or set pack.format=folder to take the folders as classes."
            )
        return read_folder(storage, url, may_be_other_layout=config.format == "auto")
    text = read_text(storage, url, config.encoding)
    if kind == "csv":
        table, lines, notes = read_delimited(text, redact_url(url), config)
        source = _with_images(table, [f"line {line}" for line in lines], storage, url, config, image_column)
        return replace(source, notes=notes)
    if kind == "coco" or (kind == "json" and _looks_like_one_object(text)):
        document = parse_json(text, url)
        if kind == "coco" or is_coco(document) or "\n" in text.strip():
            return read_coco(storage, url, document, config.images)
    return _with_images(*read_records(text, redact_url(url)), storage, url, config, image_column)


def _refuse_idle_settings(config: Pack, kind: str) -> None:
    idle = dict.fromkeys(("types", "delimiter", "quoting", "skip_lines") if kind != "csv" else (), "CSV")
    idle |= dict.fromkeys(("images", "encoding") if kind == "folder" else (), "CSV and JSON")
    for name, formats in idle.items():
        if getattr(config, name) != defaults()["pack"][name]:
            raise HeadraceError(f"pack.{name} is for {formats}, which pack.source is not. Leave it out.")


def _looks_like_one_object(text: str) -> bool:
    """Tell one JSON object from JSON Lines, where a line that ends an object is followed by one that begins one."""
    head = "\n".join(map(str.strip, text[: 2**20].splitlines()))
    return text.lstrip().startswith("{") and "}\n{" not in head


def _with_images(
    table: pa.Table, locations: list[str], storage: Storage, url: str, config: Pack, column: str
) -> Source:
    """Make a `Source`, resolving the image paths in `column` (`data.columns.image`) if the table has it.

    The images will take the column's name, so the paths are kept as `<column>_path`. `locations` says where in the file
    each row is, for errors.
    """
    if column not in table.column_names:
        if config.images:
            raise HeadraceError(
                f"pack.images is set, but data.columns.image={column} is not a column. "
                + suggest(column, table.column_names)
            )
        return Source(table)
    if table[column].type != pa.string():
        raise HeadraceError(
            redact_url(f"In {url}, {column} holds {table[column].type}, not paths. See data.columns.image.")
        )
    if f"{column}_path" in table.column_names:
        raise HeadraceError(
            redact_url(f"In {url}, rename {column}_path: the paths in {column} are kept under that name.")
        )
    folder, images = config.images or url.rpartition("/")[0], []
    for location, path in zip(locations, table[column].to_pylist(), strict=True):
        path = path and path.strip().replace("\\", "/")
        image = path and (path if "://" in path else posixpath.join(folder, path))
        if image and (scheme(image) != scheme(folder) or not storage.exists(image)):
            raise HeadraceError(
                redact_url(f"In {url}, {location} names {path[:200]}, but there is no such file in {folder}. ")
                + "Name the images' folder with pack.images; nothing is downloaded from elsewhere."
            )
        images.append(image or None)
    return Source(table.rename_columns({column: f"{column}_path"}), images)


def _partition_keys(table: pa.Table, config: Pack) -> list[str]:
    """Return the columns to partition by. With `auto` that is `split`, if the table has it beside other columns."""
    names = table.column_names
    if config.partition_by == ("auto",):
        keys = ["split"] if "split" in names and len(names) > 1 else []
    else:
        keys = list(config.partition_by)
    for key in keys:
        if key not in names:
            raise HeadraceError(f"pack.partition_by: there is no column {key}. {suggest(key, names)}")
        if pa.types.is_nested(table[key].type):
            raise HeadraceError(f"pack.partition_by: {key} holds lists or structs, which cannot name a folder.")
    if set(keys) == set(names):
        raise HeadraceError("pack.partition_by takes every column, which leaves nothing to store. Name fewer.")
    return keys


def _partitions(table: pa.Table, keys: list[str]) -> dict[str, np.ndarray]:
    """Return the row numbers of each partition, by its folder: "a=1/b=2/", or "" if there are no keys."""
    rows = defaultdict(list)
    for row, *values in zip(range(table.num_rows), *(table[key].to_pylist() for key in keys), strict=True):
        rows[tuple(values)].append(row)
        if len(rows) > _MOST_PARTITIONS:
            raise HeadraceError(
                f"pack.partition_by={keys} gives more than {_MOST_PARTITIONS:,} folders. Name coarser columns."
            )
    return {
        "".join(f"{partition_folder(*pair)}/" for pair in zip(keys, values, strict=True)): np.array(numbers)
        for values, numbers in rows.items()
    }


def _row_groups(
    source: Source, rows: np.ndarray, keys: list[str], group_bytes: int, storage: Storage, image_column: str
) -> Iterator[pa.Table]:
    """Yield one partition's rows as row groups, without the partition keys and with any images read in."""
    table, urls = source.table.drop_columns(keys).take(rows), source.images
    if not urls:
        yield from slices(table, group_bytes=group_bytes, most_rows=_MOST_GROUP_ROWS)
        return
    images: list[bytes | None] = []
    size = 0
    for done, image in enumerate(_read_images(storage, [urls[row] for row in rows]), 1):
        if image and (declared := source.sizes.get(url := str(urls[rows[done - 1]]))):
            _check_size(url, image, declared)
        images.append(image)
        size += len(image or b"")
        if size >= group_bytes or len(images) == _MOST_GROUP_ROWS or done == len(rows):
            group = table.slice(done - len(images), len(images))
            yield group.add_column(0, image_column, pa.array(images, pa.large_binary()))
            images, size = [], 0


def _check_size(url: str, content: bytes, declared: tuple[int, int]) -> None:
    """Raise if an image, once upright, is not of the width and height for which its boxes were drawn."""
    with suppress(BadRow):  # training reports that
        image = StoredImage(memoryview(content), max_pixels=defaults()["data"]["max_pixels"], fast=True)
        if (image.width, image.height) != declared:
            turned = " once its EXIF orientation is applied" if (image.height, image.width) == declared else ""
            raise HeadraceError(
                f"The JSON says that {url} is {declared[0]}×{declared[1]}, but it is {image.width}×{image.height}"
                f"{turned}, so its boxes would miss their objects. Mend the image or its boxes; if the boxes are "
                "right, mend its width and height."
            )


def _read_images(storage: Storage, urls: list[str | None]) -> Iterator[bytes | None]:
    """Yield the files' bytes in order, reading a few for each thread at a time to bound memory."""

    def read(url: str | None) -> bytes | None:
        try:
            return storage.read(url) if url else None
        except FileNotFoundError:
            raise HeadraceError(redact_url(f"The image {url} does not exist. Check pack.images.")) from None

    with ThreadPoolExecutor(storage.threads) as pool:
        for start in range(0, len(urls), 4 * storage.threads):
            yield from pool.map(read, urls[start : start + 4 * storage.threads])


def _parquet_files(groups: Iterator[pa.Table], file_bytes: int) -> Iterator[memoryview]:
    """Yield parquet files of about `file_bytes`, judging by the size of each one's first row group."""
    for first in groups:
        more = itertools.islice(groups, max(0, file_bytes // max(1, first.nbytes) - 1))
        try:
            yield to_parquet(first.schema, itertools.chain([first], more))
        except pa.ArrowException as error:
            raise HeadraceError(f"Parquet cannot store these rows: {error}") from None
