"""The rows that a task is given, which stay in their row groups until a column is asked for."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.kernel import columns, library, records, sorting
from headrace.lake.schema import expanded, has_dictionary
from headrace.order.access_order import AccessOrder, GroupKey
from headrace.samples import buffers
from headrace.samples.stage_clock import timing
from headrace.samples.tokenised import excerpts_of_rows

Part = tuple[pa.Table, np.ndarray]  # a table whose columns have one chunk each, and the numbers of its wanted rows


class Needed(NamedTuple):
    """The part of the wanted rows that will be used. A row store that sends copies leaves out the rest."""

    column: str | None = None  # by default, all
    tokens: Mapping[GroupKey, np.ndarray] | None = None  # of tokenised rows: the start and count in each, as 2×N

    def of(self, groups: Iterable[GroupKey]) -> "Needed":
        return self._replace(tokens=self.tokens and {group: self.tokens[group] for group in groups})

    def copy(self, group: GroupKey, table: pa.Table, rows: np.ndarray) -> pa.Table:
        table = table.select([self.column]) if self.column else table
        if self.tokens:
            return excerpts_of_rows(table, rows, *self.tokens[group])
        return table.take(rows) if table.num_columns else table


WHOLE = Needed()


class Fetch(Protocol):
    def __call__(self, wanted: Mapping[GroupKey, np.ndarray], visit: int, only: Needed = WHOLE, /) -> list[Part]:
        """Takes the wanted rows of each row group, and the visit that needs them. Returns a part for each, in order."""


HINTS = "\0hints"  # the column in which a row store may offer the memory of `Samples.hint_bytes`
# The column of prepared rows, and of their snapshot, that says why a row is bad.
BAD = "headrace.bad_row"


def with_hints(table: pa.Table, memory: pa.Buffer) -> pa.Table:
    """A row group with the memory for its rows' hints, unless that is empty."""
    if not memory.size:
        return table
    kind = pa.binary(memory.size // table.num_rows)
    return table.append_column(HINTS, pa.Array.from_buffers(kind, table.num_rows, [None, memory]))


class Rows:
    """The rows that are built together, such as those of one ticket, in the order of their samples.

    A row's *place* is its offset in that order. `column` gives a column's values in that order, as a copy. `map` and
    `pieces` read them where they lie, which suits large cells such as images. All three take the column's name in the
    table, such as `self.columns["image"]` in a `Samples`.
    """

    def __init__(self, parts: Sequence[Part], places: np.ndarray, samples: np.ndarray | None = None) -> None:
        """Takes the wanted rows of each row group. If they are laid end to end, the k-th has place `places[k]`.

        `samples` has a dict for each place, if `prepare` has made values that are to reach `map` as they are.
        """
        self._parts, self._places, self.samples = parts, places, samples

    @classmethod
    def of(cls, table: pa.Table) -> "Rows":
        """All rows of a table, in its order. Each of its columns must have a single chunk."""
        return cls([(table, np.arange(table.num_rows))], np.arange(table.num_rows))

    def __len__(self) -> int:
        return len(self._places)

    def has(self, name: str) -> bool:
        return self._parts[0][0].schema.get_field_index(name) >= 0

    def having(self, name: str) -> np.ndarray:
        """A mask of the places whose part has a column."""
        has = [table.schema.get_field_index(name) >= 0 for table, _ in self._parts]
        return np.repeat(has, [len(rows) for _, rows in self._parts])[self._order]

    def bad(self) -> dict[int, str]:
        """The reason why each row is bad that `prepare` has found so, by its place."""
        return self.reasons(BAD) if self.has(BAD) else {}

    def reasons(self, name: str) -> dict[int, str]:
        """The texts in a column that is mostly null, by their places."""
        if all(table[name].null_count == table.num_rows for table, _ in self._parts):
            return {}
        return {place: reason for place, reason in enumerate(self.column(name).to_pylist()) if reason is not None}

    def replaced(self, others: Mapping[int, "Rows"]) -> "Rows":
        """These rows, with the one at each of some places replaced by the only row of another `Rows`."""
        if not others:
            return self
        parts = [*self._parts, *(part for other in others.values() for part in other._parts)]
        added, places = len(self) + np.arange(len(others)), np.arange(len(self))
        places[list(others)] = added
        each = [rows.samples for rows in (self, *others.values()) if rows.samples is not None]
        return Rows(parts, np.concatenate([self._places, added]), np.concatenate(each) if each else None).take(places)

    def take(self, places: np.ndarray) -> "Rows":
        """The rows at these places, which may repeat."""
        sources = self._order[places]
        order, bounds, parts = np.argsort(sources, kind="stable"), self._part_bounds, []
        sources, edges = sources[order], np.searchsorted(sources[order], bounds)
        for part in np.flatnonzero(np.diff(edges)).tolist():
            table, rows = self._parts[part]
            parts.append((table, rows[sources[edges[part] : edges[part + 1]] - bounds[part]]))
        return Rows(parts, order, None if self.samples is None else self.samples[places])

    @cached_property
    def _part_bounds(self) -> np.ndarray:
        return np.cumsum([0, *(len(rows) for _, rows in self._parts)])

    @cached_property
    def _order(self) -> np.ndarray:
        """The inverse of `_places`: for each place, the row's offset when the parts are laid end to end."""
        order = np.empty_like(self._places)
        order[self._places] = np.arange(len(self))
        return order

    def column(self, name: str) -> pa.Array:
        """A copy of a column's values, one for each place."""
        chunks = self.chunks(name)
        if library.find() and columns.is_number(kind := chunks[0].type):
            numbers = buffers.empty((len(self),), kind.to_pandas_dtype())
            return _as_arrow(kind, numbers, columns.take_numbers(chunks, self._wanted, numbers))
        if library.find() and columns.has_spans(chunks):
            return _joined_lists(chunks[0].type, self.spans(chunks))
        if pa.types.is_integer(chunks[0].type) and not any(chunk.null_count for chunk in chunks):
            # A shortcut for labels and ids: there is a `take` for each row group, and Arrow's costs ten times NumPy's.
            taken = [chunk.to_numpy()[rows] for chunk, (_, rows) in zip(chunks, self._parts, strict=True)]
            return pa.array(np.concatenate(taken)[self._order])
        taken = [chunk.take(rows) for chunk, (_, rows) in zip(chunks, self._parts, strict=True)]
        return pa.concat_arrays(taken).take(self._order)

    def view(self, name: str) -> pa.Array:
        """As `column`, but without a copy if these are all rows of one table, in its order."""
        table, rows = self._parts[0]
        is_whole = len(self) == len(rows) == table.num_rows and (rows[self._order] == np.arange(len(rows))).all()
        return table[name].chunk(0) if is_whole else self.column(name)

    def unpacked(self, fields: Sequence[pa.Field]) -> dict[str, pa.Array]:
        """As `column` for each of these, if the row store has packed them into records. Otherwise it is empty."""
        tables = [table for table, _ in self._parts]
        if tables[0].schema.get_field_index(records.RECORDS) < 0:
            return {}
        dtypes = [np.dtype(field.type.to_pandas_dtype()) for field in fields]
        arrays = records.unpack(tables, self._wanted, dtypes, lambda size: buffers.empty((size,), np.uint8))
        return {field.name: _as_arrow(field.type, *pair) for field, pair in zip(fields, arrays, strict=True)}

    def chunks(self, name: str) -> list[pa.Array]:
        """A column of each row group, whole."""
        return [table[name].chunk(0) for table, _ in self._parts]

    def spans(self, chunks: Sequence[pa.Array]) -> columns.Spans:
        """Where each place's cell lies in memory, given a column as `chunks` returns it. This needs the kernel."""
        return columns.find_spans(chunks, self._wanted)

    @cached_property
    def _wanted(self) -> columns.Wanted:
        """The rows as the kernel takes them. It trusts these numbers, so they are checked here."""
        counts = [len(rows) for _, rows in self._parts]
        rows = np.concatenate([rows for _, rows in self._parts], dtype=np.int64)
        places = np.ascontiguousarray(self._places, np.int64)
        group_rows = np.repeat([table.num_rows for table, _ in self._parts], counts).astype(np.uint64)
        rows_exist = len(rows) == len(places) and (rows.view(np.uint64) < group_rows).all()
        if not (rows_exist and (places.view(np.uint64) < len(places)).all()):
            raise IndexError("A wanted row is not in its row group.")
        return columns.Wanted(list(accumulate(counts)), rows, places)

    def pieces(self, name: str) -> Iterator[tuple[pa.Array, np.ndarray, np.ndarray]]:
        """Yields, for each row group: its whole column, the numbers of its wanted rows, and those rows' places."""
        end = 0
        for table, rows in self._parts:
            start, end = end, end + len(rows)
            yield table[name].chunk(0), rows, self._places[start:end]

    def hint_addresses(self, size: int) -> np.ndarray:
        """The address of the `size` bytes that the row store keeps for each row, or zeros. See `Samples.hint_bytes`."""
        addresses = np.zeros(len(self), np.uintp)
        for (table, rows), start in zip(self._parts, self._part_bounds.tolist(), strict=False):
            if table.schema.get_field_index(HINTS) >= 0 and (column := table[HINTS].chunk(0)).type.byte_width == size:
                addresses[self._places[start : start + len(rows)]] = column.buffers()[1].address + size * rows
        return addresses

    def map(self, name: str, function: Callable[[pa.Array, np.ndarray], list[Any]]) -> list[Any]:
        """Applies a function to a column without copying it, and returns a result for each place.

        `function(column, rows)` is called once for each row group, with its whole column and the numbers of its wanted
        rows. It returns a list with a result for each of those, as `blobs` does.
        """
        joined = [value for table, rows in self._parts for value in function(table[name].chunk(0), rows)]
        return [joined[source] for source in self._order.tolist()]


def _as_arrow(kind: pa.DataType, values: np.ndarray, valid: np.ndarray | None, *children: pa.Array) -> pa.Array:
    """Wraps numbers, or the offsets of lists, without a copy."""
    validity = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    length = len(values) - len(children)
    return pa.Array.from_buffers(kind, length, [validity, pa.py_buffer(values)], children=list(children) or None)


def _joined_lists(kind: pa.DataType, spans: columns.Spans) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(np.maximum(spans.lengths, 0))])
    values = buffers.empty((int(offsets[-1]),), kind.value_type.to_pandas_dtype())
    columns.join_spans(spans, values)
    return _as_arrow(kind, offsets, spans.lengths >= 0, _as_arrow(kind.value_type, values, None))


def list_lengths(lists: pa.Array) -> np.ndarray:
    """The length of each list. A null one is empty."""
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def blobs(column: pa.Array, places: np.ndarray) -> list[memoryview | None]:
    """The values at these offsets of a `large_binary` array, without a copy. A null gives None."""
    _, offsets, data = column.buffers()
    bounds = np.frombuffer(offsets, np.int64)[column.offset :]
    view = memoryview(data or b"").cast("B")
    values: list[Any] = [view[a:b] for a, b in zip(bounds[places].tolist(), bounds[places + 1].tolist(), strict=True)]
    if column.null_count:
        for place in np.flatnonzero(column.is_null().to_numpy(zero_copy_only=False)[places]):
            values[place] = None
    return values


def gather(
    access_order: AccessOrder,
    fetch: Fetch,
    row_ids: np.ndarray,
    positions: np.ndarray,
    *,
    split: int,
    epoch: int,
    tokens: np.ndarray | None = None,
) -> Rows:
    """Fetches rows for these ascending positions, one for each, with one call of `fetch` for each window.

    `tokens` has the start and the count of those that are needed of each row, as 2×N. Some rows may then be excerpts.
    """
    order, parts, places = access_order.orders[split], [], []
    starts, edges = order.table.starts, positions.searchsorted(order.window_starts(epoch))
    for window in np.flatnonzero(np.diff(edges)).tolist():
        first, end = edges[window : window + 2]
        by_row = first + sorting.argsort(row_ids[first:end])
        wanted = {(split, group): rows for group, rows in _by_group(row_ids[by_row], starts)}
        needed = WHOLE if tokens is None else Needed(tokens=_for_each_group(tokens[:, by_row], wanted))
        with timing("store"):
            parts += fetch(wanted, access_order.visit(split=split, epoch=epoch, window=window), needed)
        places.append(by_row)
    return Rows(list(map(_plain, parts)), np.concatenate(places))


def _for_each_group(values: np.ndarray, wanted: Mapping[GroupKey, np.ndarray]) -> dict[GroupKey, np.ndarray]:
    edges = accumulate(map(len, wanted.values()), initial=0)
    return {group: values[:, first:end] for group, (first, end) in zip(wanted, pairwise(edges), strict=True)}


def _by_group(row_ids: np.ndarray, starts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each row group that has some of these ascending rows, with their numbers in it."""
    has_few_groups = len(starts) <= len(row_ids)  # it searches for whichever are fewer
    groups = np.arange(len(starts) - 1) if has_few_groups else np.unique(starts.searchsorted(row_ids, "right") - 1)
    firsts, ends = row_ids.searchsorted(starts[groups]), row_ids.searchsorted(starts[groups + 1])
    numbers = row_ids - np.repeat(starts[groups], ends - firsts)
    for group, first, end in np.column_stack([groups, firsts, ends])[ends > firsts].tolist():
        yield group, numbers[first:end]


def _plain(part: Part) -> Part:
    """Copies the wanted rows out of a row group that `Source.read_compact` has left with dictionaries."""
    table, rows = part
    if not any(map(has_dictionary, table.schema.types)):
        return part
    return expanded(table.take(rows)), np.arange(len(rows))
