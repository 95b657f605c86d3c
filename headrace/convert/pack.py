"""Writes the rows of `pack.source` as a new Hive-partitioned table."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.config.command_settings import Pack
from headrace.convert.publishing import draft_of, refuse_to_overwrite
from headrace.convert.reading import read_source
from headrace.convert.source import Source, upright_size
from headrace.errors import HeadraceError, suggest
from headrace.lake.partitions import partition_folder
from headrace.lake.schema import type_name
from headrace.lake.storage import Storage
from headrace.lake.writing import slices, to_parquet
from headrace.urls import redact_url

_MOST_GROUP_ROWS = 20_000
_MOST_PARTITIONS = 10_000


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
    source = read_source(storage, config.source, config, image_column)
    keys = _partition_keys(source.table, config)
    sizes = []
    with draft_of(storage, config.out) as draft:
        for folder, rows in _partitions(source.table, keys).items():
            groups = _row_groups(source, rows, keys, config.row_group_bytes, storage, image_column)
            for number, content in enumerate(_parquet_files(groups, config.file_bytes)):
                storage.write(f"{draft}/{folder}part-{number:05d}.parquet", content)
                sizes.append(len(content))
    columns, late = [image_column] if source.images else [], [source.late.field] if source.late else []
    columns += [f"{field.name} ({type_name(field.type)})" for field in [*source.table.schema, *late]]
    return Packed(source.table.num_rows, len(sizes), sum(sizes), columns, keys, source.notes)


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
    table = source.table.drop_columns(keys).take(rows)
    if not source.images:
        yield from slices(table, group_bytes=group_bytes, most_rows=_MOST_GROUP_ROWS)
        return
    cells: list[tuple[bytes | None, Any]] = []
    size = 0
    for done, pair in enumerate(_read_cells(storage, source, rows.tolist()), 1):
        cells.append(pair)
        size += sum(len(cell) for cell in pair if isinstance(cell, bytes))
        if size >= group_bytes or len(cells) == _MOST_GROUP_ROWS or done == len(rows):
            images, late = zip(*cells, strict=True)
            group = table.slice(done - len(cells), len(cells))
            group = group.add_column(0, image_column, pa.array(images, pa.large_binary()))
            yield (
                group.append_column(source.late.field, pa.array(late, source.late.field.type)) if source.late else group
            )
            cells, size = [], 0


def _check_size(url: str, content: bytes, declared: tuple[int, int]) -> None:
    """Raise if an image, once upright, is not of the width and height for which its boxes were drawn."""
    if (size := upright_size(content)) and size != declared:
        turned = " once its EXIF orientation is applied" if size[::-1] == declared else ""
        raise HeadraceError(
            f"The annotations say that {url} is {declared[0]}×{declared[1]}, but it is {size[0]}×{size[1]}"
            f"{turned}, so its boxes would miss their objects. Mend the image or its boxes; if the boxes are "
            "right, mend its width and height."
        )


def _read_cells(storage: Storage, source: Source, rows: list[int]) -> Iterator[tuple[bytes | None, Any]]:
    """Yield each row's image and its value in any late column, reading a few for each thread at a time."""

    def read(row: int) -> tuple[bytes | None, Any]:
        if not (url := source.images and source.images[row]):
            return None, None
        try:
            image = storage.read(url)
        except FileNotFoundError:
            raise HeadraceError(redact_url(f"The image {url} does not exist. Check pack.images.")) from None
        if declared := source.sizes.get(url):
            _check_size(url, image, declared)
        return image, source.late and source.late.value(row, image)

    pool = ThreadPoolExecutor(storage.threads)
    try:
        for start in range(0, len(rows), 4 * storage.threads):
            yield from pool.map(read, rows[start : start + 4 * storage.threads])
    finally:
        pool.shutdown(wait=False)  # the garbage collector may run this on a thread that the reads need


def _parquet_files(groups: Iterator[pa.Table], file_bytes: int) -> Iterator[memoryview]:
    """Yield parquet files of about `file_bytes`, judging by the size of each one's first row group."""
    for first in groups:
        more = itertools.islice(groups, max(0, file_bytes // max(1, first.nbytes) - 1))
        try:
            yield to_parquet(first.schema, itertools.chain([first], more))
        except pa.ArrowException as error:
            raise HeadraceError(f"Parquet cannot store these rows: {error}") from None
