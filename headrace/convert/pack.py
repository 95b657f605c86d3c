"""Writes the rows of `pack.source` as a new Hive-partitioned table."""

import errno
import io
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import pyarrow as pa
from PIL import Image

from headrace.cells.confinement import Confinement
from headrace.config.command_settings import Pack
from headrace.convert.publishing import draft_of
from headrace.convert.reading import open_rows
from headrace.convert.rows import Chunk, Rows, batched, upright_size
from headrace.convert.spool import Partition, deal
from headrace.errors import HeadraceError, human_bytes, suggest
from headrace.lake.privacy import keep_private
from headrace.lake.schema import type_name
from headrace.lake.storage import Storage
from headrace.lake.writing import group_length, to_parquet
from headrace.urls import scheme

_MOST_GROUP_ROWS, _MOST_PARTITIONS = 20_000, 10_000


class Packed(NamedTuple):
    rows: int
    summary: list[str]  # lines to show to the user


def pack(config: Pack, storage: Storage, *, image_column: str, confine_paths: bool = True) -> Packed:
    """Convert `pack.source` into a parquet table at `pack.out`, which appears only once it is complete."""
    if not config.source or not config.out:
        raise HeadraceError(
            "Give pack.source, a folder of images, sounds, videos or .tar shards, or a .csv, .jsonl or COCO .json, "
            "and pack.out, a new folder."
        )
    with (
        draft_of(storage, config.out) as draft,
        open_rows(storage, config.source, config, image_column) as source,
        _scratch_file(draft) as scratch,
    ):
        # An empty folder at `out` is replaced by the draft, so its mode counts too.
        keep_private(storage, draft, [config.source, config.out, *source.annotations], is_ours=True)
        image_column = source.column or image_column
        partitions: defaultdict[str, Partition] = defaultdict(lambda: Partition(scratch))
        for chunk in source.chunks:
            if confine_paths and source.images_folder:
                _refuse_images_outside(source.images_folder, chunk)
            keep_private(storage, draft, chunk.images, is_ours=True)
            deal(chunk, keys := _partition_keys(chunk.table, config), partitions)
            if len(partitions) > _MOST_PARTITIONS:
                raise HeadraceError(
                    f"pack.partition_by={keys} gives more than {_MOST_PARTITIONS:,} folders. Name coarser columns."
                )
        sizes, limit = [], config.row_group_bytes
        for folder, own in partitions.items():
            length = group_length(rows=own.rows, size=own.bytes, group_bytes=limit, most_rows=_MOST_GROUP_ROWS)
            groups = _with_images(storage, source, own, image_column, limit) if chunk.images else own.tables(length)
            for number, content in enumerate(_parquet_files(groups, config.file_bytes)):
                storage.write(f"{draft}/{folder}part-{number:05d}.parquet", content)
                sizes.append(len(content))
                del content  # or it would stay in memory beside the next file
    rows = sum(own.rows for own in partitions.values())
    columns = [image_column] if chunk.images else []
    columns += [f"{field.name} ({type_name(field.type)})" for field in [*chunk.table.schema, *source.late]]
    written = f"Packed {rows:,} rows into {len(sizes):,} file(s), {human_bytes(sum(sizes))}: {config.out}"
    partitioned = f"; partitioned by {', '.join(keys)}" if keys else ""
    return Packed(rows, [*source.notes, written, f"Columns: {', '.join(columns)}{partitioned}"])


@contextmanager
def _scratch_file(draft: str) -> Iterator[IO[bytes]]:
    """A file without a name, on the table's own disk if it has one, since the temporary folder may be in memory."""
    folder = draft if scheme(draft) == "file" else tempfile.gettempdir()
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise HeadraceError(f"{folder} has no room for a copy of the rows: {error.strerror}.") from None


def _refuse_images_outside(folder: str, chunk: Chunk) -> None:
    """A downloaded file could name any of the user's own, which would then be copied into the table."""
    confinement = Confinement([folder])
    if outside := next((url for url in chunk.images if url and not confinement.holds(url)), None):
        raise HeadraceError(
            f"The image {outside} lies outside {folder}, or links out of it. Set pack.images "
            "to the folder of the images or, if you trust pack.source, data.confine_paths=false."
        )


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


def _with_images(storage: Storage, source: Rows, partition: Partition, column: str, limit: int) -> Iterator[pa.Table]:
    """Yield row groups that hold about `limit` bytes of images. The images come first, and the late columns last."""

    def read(piece: pa.Table, at: int, row: int, url: str | None) -> tuple[pa.Table, list[Any], int]:
        cells = _read_cells(storage, source, row, url) if url else [None] * (1 + len(source.late))
        return piece[at : at + 1], cells, sum(len(cell) for cell in cells if isinstance(cell, bytes))

    def rows() -> Iterator[tuple[pa.Table, list[Any], int]]:
        jobs = ((piece, at, *image) for piece, urls in partition.pieces() for at, image in enumerate(urls.items()))
        sized = ((None, job, source.file_bytes.get(job[-1] or "", 0)) for job in jobs)
        for _, few in batched(sized, most_rows=4 * storage.threads, most_size=limit):  # that are read at once
            yield from (future.result() for future in [pool.submit(read, *job) for job in few])

    pool = ThreadPoolExecutor(storage.threads)
    try:
        for tables, cells in batched(rows(), most_rows=_MOST_GROUP_ROWS, most_size=limit):
            images, *late = zip(*cells, strict=True)
            group = pa.concat_tables(tables).combine_chunks().add_column(0, column, pa.array(images, pa.large_binary()))
            for field, values in zip(source.late, late, strict=True):
                group = group.append_column(field, pa.array(values, field.type))
            yield group
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # the garbage collector may run this on one of its threads


def _read_cells(storage: Storage, source: Rows, row: int, url: str) -> list[Any]:
    """Return a row's image and its late values. Raises if the image is not of the size that its boxes assume."""
    try:
        image = storage.read(url)
    except FileNotFoundError:
        raise HeadraceError(f"The image {url} does not exist. Check pack.images.") from None
    if (declared := source.sizes.get(url)) and all(declared) and (size := upright_size(image)) and size != declared:
        is_turned = size[::-1] == declared == Image.open(io.BytesIO(image)).size
        raise HeadraceError(
            f"The annotations say that {url} is {declared[0]}×{declared[1]}, but it is {size[0]}×{size[1]}"
            f"{' once its EXIF orientation is applied' if is_turned else ''}, so its boxes would miss their objects. "
            "Mend the image or its boxes; if the boxes are right, mend its width and height."
        )
    return [image, *(value(row, image) for value in source.late.values())]


def _parquet_files(groups: Iterator[pa.Table], file_bytes: int) -> Iterator[memoryview]:
    """Yield parquet files of about `file_bytes`, judging by the size of each one's first row group."""
    for first in groups:
        more = itertools.islice(groups, max(0, file_bytes // max(1, first.nbytes) - 1))
        try:
            yield to_parquet(first.schema, itertools.chain([first], more))
        except pa.ArrowException as error:
            raise HeadraceError(f"Parquet cannot store these rows: {error}") from None
