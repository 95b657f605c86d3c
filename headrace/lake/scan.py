"""Learns from a table's files what their footers cannot say: which rows pass, and which labels they have."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate, compress, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.lake.filters import HIGH, LOW
from headrace.lake.marks import MARKS
from headrace.lake.parquet import ParquetFile
from headrace.lake.scanned import SCANNED_GROUPS, Scanned, as_entry, from_entry, joined
from headrace.lake.selection import Selection
from headrace.order.draws import derive, uniform
from headrace.order.group_counts import NO_COUNTS, GroupCounts, narrowed

_VERSION = 5  # of the format of cached scans; part of their key
_SMALL_FILE_BYTES = 2**20
_MEAN_BUNDLE_FILES = 32
_RUN_ROWS, _RUN_BYTES = 2**13, 2**24  # neighbouring row groups are scanned together, up to so much of what is read
_NO_COLUMNS = pa.table({})


def in_share(share: Sequence[float], *identity: str | np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose hash lies in this part of [0, 1).

    A row's identity is either a checksum of its key, or its file's name and its number in that file.
    """
    hashes = uniform(derive("split", *identity), 1)[:, 0]
    return (share[0] <= hashes) & (hashes < share[1])


class _Group(NamedTuple):
    """What the footer says of a row group."""

    number: int
    first_row: int
    rows: int
    bytes: int  # of the needed columns
    has_nulls: tuple[bool | None, ...]  # for each of those; see `FileScan._has_nulls`


@dataclass(frozen=True)
class FileScan:
    """The scan of one file for a selection whose patterns have been expanded."""

    file: ParquetFile
    selection: Selection
    schema: pa.Schema  # every column that the selection names
    name: str  # what `in_share` hashes for the file
    constants: Mapping[str, pa.Scalar]  # see `Index.constants`
    left_out: np.ndarray  # the ascending numbers of rows that are not kept in any case

    def result(self) -> Scanned:
        """Return the kept rows of each row group, their size, nulls and labels. It leaves the file closed."""
        with closing(self.file.open()) as file:
            scan = joined([self._scan_run(run, to_read) for run, to_read in self._runs(self._possible_groups())])
            return scan._replace(groups_by_file=[scan.groups.num_rows], found_rows=sum(file.group_rows))

    def _possible_groups(self) -> list[_Group]:
        """Return the row groups in which a row may pass, as far as the footer tells."""
        file, condition, needed = self.file, self.selection.filter, self.selection.needed
        rows, first_rows = file.group_rows, [0, *accumulate(file.group_rows)]
        numbers = [number for number, count in enumerate(rows) if count > 0]
        file.check(self.schema.names)
        if condition and rows:
            may_pass = condition.may_pass(self._bounds(condition.columns))
            numbers = [number for number in numbers if may_pass[number]]
        if (last := self.left_out[-1] if len(self.left_out) else -1) >= first_rows[-1]:
            raise HeadraceError(f"The table's log deletes row {last} of {file.url}, which has no such row.")
        has_nulls = [self._has_nulls(numbers, self.schema.field(name)) for name in needed]
        sizes = file.stored_bytes(numbers, [name for name in needed if name not in self.constants])
        return [
            _Group(number, first_rows[number], rows[number], size, tuple(flags))
            for number, size, *flags in zip(numbers, sizes, *has_nulls, strict=True)
        ]

    def _runs(self, groups: list[_Group]) -> Iterator[tuple[list[_Group], list[str]]]:
        """Yield runs of neighbouring row groups, each with the columns for which the footer is not enough."""
        asked = self.selection
        always = {asked.label, asked.share_key, *(asked.filter.columns if asked.filter else ())}
        to_read, needed = {}, asked.needed  # by `has_nulls`
        for flags in {group.has_nulls for group in groups}:
            unknown = {name for name, flag in zip(needed, flags, strict=True) if flag is None}
            to_read[flags] = [name for name in self.schema.names if name in always or name in unknown]
        sizes = [0] * len(groups)
        if len(groups) > 1:
            names = {name for own in to_read.values() for name in own if name not in self.constants}
            sizes = self.file.stored_bytes([group.number for group in groups], list(names))
        run, run_bytes = list[_Group](), 0
        for group, size in zip(groups, sizes, strict=True):
            if run and (
                group.number != run[-1].number + 1
                or to_read[group.has_nulls] != to_read[run[0].has_nulls]
                or group.first_row + group.rows - run[0].first_row > _RUN_ROWS
                or run_bytes + size > _RUN_BYTES
            ):
                yield run, to_read[run[0].has_nulls]
                run, run_bytes = [], 0
            run.append(group)
            run_bytes += size
        if run:
            yield run, to_read[run[0].has_nulls]

    def _scan_run(self, run: list[_Group], to_read: list[str]) -> Scanned:
        numbers, first_rows, stored_rows, sizes, has_nulls = zip(*run, strict=True)
        table = _NO_COLUMNS
        if to_read:
            table = self.file.read_groups(numbers, pa.schema(map(self.schema.field, to_read)), self.constants)
        rows: Sequence[int] = stored_rows
        masks: list[bytes | None] = [None] * len(run)
        if (keep := self._kept(table, first_rows[0], sum(stored_rows))) is not None:
            parts = [keep[first:end] for first, end in pairwise(accumulate(stored_rows, initial=0))]
            rows = [int(np.count_nonzero(part)) for part in parts]
            masks = [np.packbits(own).tobytes() if n < len(own) else None for own, n in zip(parts, rows, strict=True)]
            sizes = tuple(size * kept // stored for size, kept, stored in zip(sizes, rows, stored_rows, strict=True))
            table = table.filter(keep) if to_read else table
        if not any(rows):
            return Scanned()

        columns = zip((numbers, first_rows, rows, sizes, masks), SCANNED_GROUPS.types, strict=True)
        groups = pa.table([pa.array(compress(own, rows), kind) for own, kind in columns], schema=SCANNED_GROUPS)
        flags = zip(self.selection.needed, zip(*compress(has_nulls, rows), strict=True), strict=True)
        with_nulls = frozenset(name for name, own in flags if (table[name].null_count if name in to_read else any(own)))
        label = self.selection.label
        labels, counts = _count_labels(table[label], list(filter(None, rows))) if label else (None, NO_COUNTS)
        return Scanned(groups, with_nulls, labels, counts)

    def _kept(self, table: pa.Table, first_row: int, count: int) -> np.ndarray | None:
        """Return a mask of the kept among some consecutive rows, or None if all are kept."""
        asked = self.selection
        if not (asked.filter or asked.share_key or asked.share != (0, 1) or len(self.left_out)):
            return None
        keep = np.ones(count, bool)
        start, end = self.left_out.searchsorted([first_row, first_row + count])
        keep[self.left_out[start:end] - first_row] = False
        if asked.filter:
            keep &= asked.filter.may_pass(table if table.num_columns else pa.table({"": pa.nulls(count)}))
        if asked.share_key:
            keep &= in_share(asked.share, _checksums(table[asked.share_key], keep, asked.share_key, self.file.url))
        elif asked.share != (0, 1):
            keep &= in_share(asked.share, self.name, np.arange(first_row, first_row + count))
        return None if keep.all() else keep

    def _has_nulls(self, groups: list[int], field: pa.Field) -> Sequence[bool | None]:
        """Return whether a column may hold nulls in each row group, or None if only reading it can tell.

        The answer matters only for the types whose NumPy form has no null. Any other stored column gets True.
        """
        if field.name in self.constants:
            return [not self.constants[field.name].is_valid] * len(groups)
        is_integer_or_bool = pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)
        declared = (field.metadata or {}).keys() - {MARKS}  # such as a tensor's shape
        has_fixed_shape = pa.types.is_fixed_size_list(field.type) or declared
        if not ((is_integer_or_bool or has_fixed_shape) and self.file.leaves(field.name)):
            return [True] * len(groups)
        each = (chunks[0].statistics for chunks in self.file.chunks(groups, [field.name]))
        return [own.null_count > 0 if own and own.has_null_count else None for own in each]

    def _bounds(self, names: list[str]) -> pa.Table:
        """Return what the path and the statistics say of each row group, in the form that `Filter.may_pass` takes."""
        count = len(self.file.group_rows)
        columns = {"": pa.nulls(count)}
        for name in names:
            kind = self.schema.field(name).type
            if name in self.constants:
                columns[name] = pa.repeat(self.constants[name], count)
            elif self.file.leaves(name) and (pa.types.is_primitive(kind) or pa.types.is_large_string(kind)):
                with suppress(pa.ArrowException, ValueError, OverflowError):  # such as text cut inside a character
                    pairs = list(map(_min_max, self.file.statistics(name)))
                    columns[LOW + name], columns[HIGH + name] = (pa.array(b, kind) for b in zip(*pairs, strict=True))
        return pa.table(columns)


def bundles(scans: Iterable[FileScan]) -> Iterator[list[FileScan]]:
    """Yield the scans that share an entry of the disk cache, since to write one costs as much as to scan a small file.

    Only small files on disk share. A hash of the name says where a bundle ends, so a new file changes just its own.
    """
    bundle: list[FileScan] = []
    for scan in scans:
        bundle.append(scan)
        is_small = not scan.file.remote and scan.file.size <= _SMALL_FILE_BYTES
        if not is_small and len(bundle) > 1:
            yield bundle[:-1]
            bundle = [scan]
        if not is_small or not int.from_bytes(sha256(scan.name.encode()).digest()) % _MEAN_BUNDLE_FILES:
            yield bundle
            bundle = []
    if bundle:
        yield bundle


def scan_bundle(bundle: list[FileScan]) -> Scanned:
    """Scan files for one selection. The disk cache keeps the result under their versions and all that was asked."""
    first, asked = bundle[0], bundle[0].selection
    fields = [(field.name, str(field.type), field.metadata) for field in first.schema]
    files = [
        (own.file.identity, own.name, dict(own.constants), sha256(own.left_out.data).hexdigest()) for own in bundle
    ]
    key = repr(("scan", _VERSION, files, first.file.column_mapping, fields))
    key += repr((asked.filter and asked.filter.canonical, asked.share, asked.share_key, asked.needed, asked.label))
    if (cached := first.file.storage.cache.get(key)) is not None:
        for scan in bundle:
            scan.file.close()
        return from_entry(cached)
    result = joined([scan.result() for scan in bundle])
    if all(scan.file.version for scan in bundle):
        first.file.storage.cache.put(key, as_entry(result))
    return result


def _count_labels(column: pa.ChunkedArray, rows: list[int]) -> tuple[pa.Array, GroupCounts]:
    """Return a column's distinct values, taken out of any lists, and their counts in row groups of so many rows."""
    values = pc.list_flatten(column, recursive=True) if pa.types.is_nested(column.type) else column
    if len(rows) == 1:
        distinct, counts = pc.value_counts(values).flatten()
        starts = np.array([0, len(distinct)])
        return distinct, GroupCounts(starts, np.arange(len(distinct)), counts.to_numpy())
    edges = np.cumsum([0, *rows])
    while column.type != values.type:
        edges = np.append(0, np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy()))[edges]
        column = pc.list_flatten(column)
    distinct = values.unique()
    # One number stands for a row group and a label. Arrow counts them in the order in which it meets them.
    firsts = np.arange(len(rows)) * len(distinct)
    pairs, counts = pc.value_counts(
        np.repeat(firsts, np.diff(edges)) + pc.index_in(values, distinct).to_numpy()
    ).flatten()
    groups, classes = np.divmod(pairs.to_numpy(), max(1, len(distinct)))
    lengths = np.bincount(groups, minlength=len(rows))
    return distinct, GroupCounts.of(lengths, narrowed(classes), narrowed(counts.to_numpy()))


def _checksums(column: pa.ChunkedArray, keep: np.ndarray, name: str, url: str) -> np.ndarray:
    """Return a checksum of each value as text, which stays the same if a rewrite changes the column's type."""
    if pa.types.is_nested(column.type):
        raise HeadraceError(f"data.val_key={name} holds lists or structs. Name a column of single values.")
    if column.filter(keep).null_count:
        raise HeadraceError(
            f'data.val_key={name} is null in rows of {url}. Name another, or set data.filter="{name} IS NOT NULL".'
        )
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("us"), safe=False)
    texts = column if column.type == pa.large_binary() else column.cast(pa.large_string()).cast(pa.large_binary())
    encoded = texts.fill_null(b"").combine_chunks().dictionary_encode()
    return np.fromiter(map(zlib.crc32, encoded.dictionary.to_pylist()), np.uint64)[encoded.indices.to_numpy()]


def _min_max(statistics: Any) -> tuple[Any, Any]:
    """Return a column chunk's minimum and maximum, or two Nones if they are unknown or NaN."""
    pair = (statistics.min, statistics.max) if statistics and statistics.has_min_max else (None, None)
    return (None, None) if any(isinstance(value, float) and math.isnan(value) for value in pair) else pair
