"""The frozen description of a table that a run reads: its files, row groups and kept rows."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.column_mapping import ColumnMapping
from headrace.lake.labels import Label
from headrace.lake.listing import DataFile
from headrace.lake.row_lengths import RowLengths
from headrace.order.left_out import LeftOut
from headrace.urls import redact_url, url_under

GROUPS = pa.schema(
    {
        "file": pa.int64(),  # an offset in `Index.files`
        "number": pa.int64(),  # within the file
        "first_row": pa.int64(),  # within the file
        "rows": pa.int64(),  # kept by the filters
        "bytes": pa.int64(),  # uncompressed, of the needed columns' kept rows
        "stratum": pa.int64(),
        "mask": pa.large_binary(),  # a bit for each stored row; null when all are kept
    }
)


def without_secrets(files: Iterable[DataFile]) -> list[DataFile]:
    return [file._replace(path=redact_url(file.path)) if "?" in file.path else file for file in files]


class Weighting(NamedTuple):
    """How the rows' weights follow from their columns."""

    column: str | None  # of weights
    label: str | None  # the column whose classes are balanced; see `read_labels` for the rest
    classes: Sequence[Label] | None
    minus_one_is_null: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Index:
    """The files, row groups and kept rows of a table. Row ids count the kept rows in the order of `groups`."""

    root: str
    files: list[DataFile]
    partitions: dict[str, pa.Array]  # the needed keys, a value for each file
    groups: pa.Table  # only those with a kept row; see GROUPS
    schema: pa.Schema  # the needed columns, flat; nullable only where a null may occur
    found_rows: int  # in the files that were opened, before filters
    pruned_files: int  # ruled out by their partition keys and never opened
    other_files: list[str]  # listed, but not among `files`
    table_version: int | None = None  # of a Delta or an Iceberg table
    column_mapping: ColumnMapping | None = None
    # For needed columns that some files lack, what the table's log gives in their place. It is null for other files.
    defaults: dict[str, pa.Array] = field(default_factory=dict)
    share: tuple[float, float] | None = None  # if rows were chosen by the hash of their place; see `scan.in_share`
    weighting: Weighting | None = None  # if rows are drawn by weight
    row_weights: np.ndarray | None = None  # see `weights`
    lengths: RowLengths | None = None  # if the order of rows depends on them; never saved
    stored_schema: pa.Schema | None = None  # under `prepare`, the columns that are read; `schema` has those it gives
    prepare: Any = None  # then a `headrace.samples.prepare.Prepare`; never saved
    sources: Mapping[str, "Index"] = field(default_factory=dict)  # by name, if this index joins several
    left_out: LeftOut = field(default_factory=LeftOut)  # a single table's rows that a run has stopped reading
    vacuumed: frozenset[int] = frozenset()  # the files that are gone, all of whose rows are among those; never saved

    @classmethod
    def joined(cls, sources: Mapping[str, "Index"]) -> "Index":
        """One index whose files, row groups and row ids count through several tables. Each is read in its own way."""
        files, groups = list[DataFile](), []
        for index in sources.values():
            groups.append(index.groups.set_column(0, GROUPS.field("file"), pa.array(index.column("file") + len(files))))
            files += [file._replace(path=index.url(number)) for number, file in enumerate(index.files)]
        first = next(iter(sources.values()))
        return cls(
            root=first.root,
            files=files,
            partitions={},
            groups=pa.concat_tables(groups).combine_chunks(),
            schema=first.schema,
            found_rows=sum(index.found_rows for index in sources.values()),
            pruned_files=sum(index.pruned_files for index in sources.values()),
            other_files=[],
            sources=sources,
        )

    @property
    def tables(self) -> list["Index"]:
        """The index of each source, or just this one."""
        return list(self.sources.values()) or [self]

    @cached_property
    def _first_groups(self) -> list[int]:
        return [0, *accumulate(table.groups.num_rows for table in self.tables)]

    def place_of(self, group: int) -> tuple[int, int]:
        """Return the offset of a row group's table in `tables`, and the group's number in that table."""
        table = bisect_right(self._first_groups, group) - 1
        return table, group - self._first_groups[table]

    @property
    def weights(self) -> np.ndarray | None:
        """Each row's weight by row id, if rows are drawn by weight."""
        assert self.row_weights is not None or not self.weighting, "a loaded index needs `with_weights` first"
        return self.row_weights

    @property
    def is_prepared(self) -> bool:
        return self.tables[0].stored_schema is not None

    @cached_property
    def is_tokenised(self) -> bool:
        """Whether a row store holds its rows as token ids."""
        return all(table.lengths and table.lengths.tokens for table in self.tables)

    def prepared(self, schema: pa.Schema, prepare: Any) -> "Index":
        """The same rows, with the columns that `prepare` makes of these."""
        return replace(self, schema=schema, stored_schema=self.schema, prepare=prepare)

    @property
    def as_stored(self) -> "Index":
        """A single table's rows with the columns that its files have. It is the reverse of `prepared`."""
        if self.stored_schema is None:
            return self
        return replace(self, schema=self.stored_schema, stored_schema=None, prepare=None, lengths=None)

    def only(self, columns: Sequence[str]) -> "Index":
        """The same rows, with just some of the columns."""
        read = columns if self.stored_schema is None else self.stored_schema.names
        return replace(
            self,
            schema=pa.schema([self.schema.field(name) for name in columns]),
            partitions={key: values for key, values in self.partitions.items() if key in read},
            defaults={name: values for name, values in self.defaults.items() if name in read},
            lengths=None,
            sources={name: index.only(columns) for name, index in self.sources.items()},
        )

    @cached_property
    def num_rows(self) -> int:
        return int(self.column("rows").sum())

    def column(self, name: str) -> np.ndarray:
        """Return a column of `groups`, with a value for each row group."""
        return self.groups[name].to_numpy()

    @cached_property
    def _first_row_ids(self) -> np.ndarray:
        return np.cumsum(self.column("rows")) - self.column("rows")

    def first_row_id(self, group: int) -> int:
        return int(self._first_row_ids[group])

    def row_ids(self, group: int) -> np.ndarray:
        return self.first_row_id(group) + np.arange(self.column("rows")[group])

    def rows_without(self, left_out: LeftOut) -> np.ndarray:
        """Return how many rows each row group has besides these."""
        return self.column("rows") - left_out.between(np.append(self._first_row_ids, self.num_rows))

    def files_still_read(self) -> set[int]:
        return set(self.column("file")[self.rows_without(self.left_out) > 0].tolist())

    def narrowed(self, step: int) -> "Index":
        """A single table's index without the rows that are left out at a step. The others have new ids in it."""
        if not len(left_out := self.left_out.at(step)):
            return self
        rows, masks = self.rows_without(left_out), self.groups["mask"].to_pylist()
        for group in np.flatnonzero((rows > 0) & (rows < self.column("rows"))).tolist():
            offsets = self.row_numbers(group) - self.column("first_row")[group]
            bits = np.zeros(8 * len(masks[group]) if masks[group] else len(offsets), bool)
            bits[offsets[~left_out.has(self.row_ids(group))]] = True
            masks[group] = np.packbits(bits).tobytes()
        columns = {name: self.groups[name] for name in GROUPS.names} | {"rows": rows, "mask": masks}
        weights = None  # a balance of classes must be found anew
        if self.row_weights is not None and not self.weighting:
            weights = self.row_weights[~left_out.has(np.arange(self.num_rows))]
        groups = pa.table(columns, schema=GROUPS).filter(rows > 0).combine_chunks()
        return replace(self, groups=groups, left_out=LeftOut(), row_weights=weights)

    def readable(self) -> "Index":
        """The index without the row groups of `vacuumed` files, for whoever looks at a sample of its rows."""
        if any(table.vacuumed for table in self.sources.values()):
            return Index.joined({name: table.readable() for name, table in self.sources.items()})
        if not self.vacuumed:
            return self
        groups = self.groups.filter(~np.isin(self.column("file"), list(self.vacuumed))).combine_chunks()
        return replace(self, groups=groups, left_out=LeftOut(), vacuumed=frozenset(), weighting=None)

    def kept(self, group: int) -> np.ndarray | None:
        """Return the offsets of a row group's kept rows within it, or None if all are kept."""
        mask = self.groups["mask"][group].as_py()
        return None if mask is None else np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8)))

    def row_numbers(self, group: int) -> np.ndarray:
        """Return the numbers that a row group's kept rows have in their file."""
        kept = self.kept(group)
        return self.column("first_row")[group] + (np.arange(self.column("rows")[group]) if kept is None else kept)

    def locate(self, row_id: int) -> tuple[str, int]:
        """Return the redacted URL of a row's file, and the row's number in that file."""
        if not 0 <= row_id < self.num_rows:
            raise HeadraceError(f"There is no row_id {row_id}; the table has {self.num_rows:,} rows.")
        group = int(np.searchsorted(self._first_row_ids, row_id, side="right")) - 1
        offset, kept = int(row_id - self._first_row_ids[group]), self.kept(group)
        row = self.groups["first_row"][group].as_py() + (offset if kept is None else int(kept[offset]))
        return redact_url(self.url(self.groups["file"][group].as_py())), row

    def url(self, file: int) -> str:
        return url_under(self.root, self.files[file].path)

    def constants(self, file: int) -> dict[str, pa.Scalar]:
        """Return the columns that are not read from a file, since its path or its table's log gives their value."""
        schema = self.schema if self.stored_schema is None else self.stored_schema
        defaults = {name: values[file].cast(schema.field(name).type) for name, values in self.defaults.items()}
        keys = {key: values[file] for key, values in self.partitions.items()}
        return keys | {name: value for name, value in defaults.items() if value.is_valid}

    def group_identity(self, group: int) -> str | None:
        """Text that differs whenever a row group's kept rows do, or None if its storage gives files no version."""
        file, number, mask = (self.groups[name][group].as_py() for name in ("file", "number", "mask"))
        _, size, version = self.files[file]
        partition = {name: value.as_py() for name, value in self.constants(file).items()}
        facts = self.url(file), size, version, number, mask and sha256(mask).hexdigest(), partition, self.column_mapping
        return json.dumps(facts, default=str) if version else None

    def fingerprint(self) -> str:
        """Hash the files' versions and the rows and columns taken from them. The table's root is left out."""
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        if self.sources:
            return sha256(
                repr([(name, index.fingerprint()) for name, index in self.sources.items()]).encode()
            ).hexdigest()
        contents: dict[str, Any] = {
            "files": without_secrets(self.files),
            "columns": [(column.name, str(column.type)) for column in self.schema],
            "partitions": {key: values.to_pylist() for key, values in self.partitions.items()},
            "groups": [self.column(name).tolist() for name in ("file", "number")],
            "masks": [mask and sha256(mask).hexdigest() for mask in self.groups["mask"].to_pylist()],
        }
        if self.defaults:
            contents["defaults"] = {name: values.to_pylist() for name, values in self.defaults.items()}
        if self.stored_schema is not None:
            contents["stored"] = self.as_stored.fingerprint()
        if self.lengths:
            contents["lengths"] = self.lengths.recipe
        if self.column_mapping:  # only how the needed columns are found, so that other changes of schema do not count
            needed = {name.partition(".")[0] for name in self.schema.names} | set(self.schema.names)
            contents["column_mapping"] = [column for column in self.column_mapping if column[0] in needed]
        return sha256(json.dumps(contents, sort_keys=True, default=str).encode()).hexdigest()
