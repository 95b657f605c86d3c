"""Writes the rows of `pack.source` as a new Hive-partitioned table."""

import errno
import io
import itertools
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import pyarrow as pa
from PIL import Image

from headrace.config.command_settings import Pack
from headrace.convert.publishing import draft_of
from headrace.convert.reading import open_source
from headrace.convert.source import Chunk, Source, upright_size
from headrace.convert.spool import Partition, Spool
from headrace.errors import HeadraceError, suggest
from headrace.images.confinement import Confinement
from headrace.lake.privacy import keep_private
from headrace.lake.schema import type_name
from headrace.lake.storage import Storage
from headrace.lake.writing import group_length, to_parquet
from headrace.urls import scheme

_MOST_GROUP_ROWS = 20_000


class Packed(NamedTuple):
    """A summary of what `pack` wrote, to show to the user."""

    rows: int
    files: int
    bytes: int
    columns: list[str]
    partition_by: list[str]
    notes: list[str]


def pack(config: Pack, storage: Storage, *, image_column: str, confine_paths: bool = True) -> Packed:
    """Convert `pack.source` into a parquet table at `pack.out`.

    The files are written to a hidden draft folder, and published only once all of them are there.
    """
    if not config.source or not config.out:
        raise HeadraceError(
            "Give pack.source, a folder of images or a .csv, .jsonl or COCO .json, and pack.out, a new folder."
        )
    sizes = []
    with (
        draft_of(storage, config.out) as draft,
        open_source(storage, config.source, config, image_column) as source,
        _scratch_file(draft) as scratch,
    ):
        # An empty folder at `out` is replaced by the draft, so its mode counts too.
        keep_private(storage, draft, [config.source, config.out, *source.annotations], is_ours=True)
        chunks = iter(source.chunks)
        first = next(chunks)
        keys = _partition_keys(first.table, config)
        spool = Spool(scratch, keys)
        for chunk in itertools.chain([first], chunks):
            if confine_paths and source.images_folder:
                _refuse_images_outside(source.images_folder, chunk)
            keep_private(storage, draft, chunk.images, is_ours=True)
            spool.add(chunk)
        for folder, partition in spool.partitions.items():
            groups = _row_groups(source, spool, partition, config, storage, image_column if first.images else None)
            for number, content in enumerate(_parquet_files(groups, config.file_bytes)):
                storage.write(f"{draft}/{folder}part-{number:05d}.parquet", content)
                sizes.append(len(content))
                del content  # or it would stay in memory beside the next file
    fields = [*first.table.schema, *(column.field for column in source.late)]
    columns = [image_column] if first.images else []
    columns += [f"{field.name} ({type_name(field.type)})" for field in fields]
    return Packed(spool.rows, len(sizes), sum(sizes), columns, keys, source.notes)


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


def _row_groups(
    source: Source, spool: Spool, partition: Partition, config: Pack, storage: Storage, image_column: str | None
) -> Iterator[pa.Table]:
    """Yield one partition's rows as row groups, with any images read in."""
    limit = config.row_group_bytes
    length = group_length(rows=partition.rows, size=partition.bytes, group_bytes=limit, most_rows=_MOST_GROUP_ROWS)
    if image_column is None:
        yield from (chunk.table for chunk, _ in spool.read(partition, length))
        return
    fields = [pa.field(image_column, pa.large_binary()), *(column.field for column in source.late)]
    waiting: list[pa.Table] = []  # the rows of `cells`, and those whose images come next
    cells: list[list[Any]] = []
    size = done = 0
    for chunk, rows in spool.read(partition, length):
        waiting.append(chunk.table)
        for own in _read_cells(storage, source, chunk, rows):
            cells.append(own)
            size, done = size + sum(len(cell) for cell in own if isinstance(cell, bytes)), done + 1
            if size >= limit or len(cells) == _MOST_GROUP_ROWS or done == partition.rows:
                table = pa.concat_tables(waiting)
                images, *late = (pa.array([row[n] for row in cells], field.type) for n, field in enumerate(fields))
                schema = pa.schema([fields[0], *table.schema, *fields[1:]])
                yield pa.table([images, *table.slice(0, len(cells)).combine_chunks().columns, *late], schema=schema)
                waiting, cells, size = [table.slice(len(cells))], [], 0


def _check_size(url: str, content: bytes, declared: tuple[int, int]) -> None:
    """Raise if an image, once upright, is not of the width and height for which its boxes were drawn."""
    if (size := upright_size(content)) and size != declared:
        turned = " once its EXIF orientation is applied" if size[::-1] == declared == _stored_size(content) else ""
        raise HeadraceError(
            f"The annotations say that {url} is {declared[0]}×{declared[1]}, but it is {size[0]}×{size[1]}"
            f"{turned}, so its boxes would miss their objects. Mend the image or its boxes; if the boxes are "
            "right, mend its width and height."
        )


def _stored_size(content: bytes) -> tuple[int, int] | None:
    with suppress(OSError), Image.open(io.BytesIO(content)) as image:
        return image.size
    return None


def _read_cells(storage: Storage, source: Source, chunk: Chunk, rows: list[int]) -> Iterator[list[Any]]:
    """Yield each row's image and its values in the late columns, reading a few for each thread at a time."""

    def read(row: int, url: str | None) -> list[Any]:
        if not url:
            return [None] * (1 + len(source.late))
        try:
            image = storage.read(url)
        except FileNotFoundError:
            raise HeadraceError(f"The image {url} does not exist. Check pack.images.") from None
        if declared := source.sizes.get(url):
            _check_size(url, image, declared)
        return [image, *(column.value(row, image) for column in source.late)]

    pool = ThreadPoolExecutor(storage.threads)
    try:
        for start in range(0, len(rows), 4 * storage.threads):
            few = slice(start, start + 4 * storage.threads)
            yield from pool.map(read, rows[few], chunk.images[few])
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
