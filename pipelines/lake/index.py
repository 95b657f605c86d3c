"""The frozen description of a table that a run reads: its files, row groups and kept rows."""

import io
import json
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np
import pyarrow as pa

from pipelines.core.errors import HeadraceError
from pipelines.lake.listing import DataFile
from pipelines.lake.storage import shown

VERSION = 1

GROUPS = pa.schema(
    {
        "file": pa.int64(),
        "number": pa.int64(),  # within the file
        "first_row": pa.int64(),  # within the file
        "rows": pa.int64(),  # kept by the filters
        "bytes": pa.int64(),  # uncompressed, of the needed columns' kept rows
        "stratum": pa.int64(),
        "mask": pa.large_binary(),  # a bit for each stored row; null when all are kept
    }
)


def to_bytes(table: pa.Table) -> bytes:
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def from_bytes(content: bytes | memoryview) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()


@dataclass(frozen=True, eq=False, kw_only=True)
class Index:
    root: str
    files: list[DataFile]
    partitions: dict[str, pa.Array]  # the needed keys, a value for each file
    groups: pa.Table  # only those with a kept row; see GROUPS
    schema: pa.Schema  # the needed columns, flat; nullable only where a null may occur
    weights: np.ndarray | None  # by row, if rows are drawn by weight
    found_rows: int  # in the files that were opened, before filters
    pruned_files: int  # ruled out by their partition keys and never opened
    other_files: list[str]  # listed, but not among `files`

    @cached_property
    def num_rows(self) -> int:
        return int(self.column("rows").sum())

    def column(self, name: str) -> np.ndarray:
        return self.groups[name].to_numpy()

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.column("rows")) - self.column("rows")

    def kept(self, group: int) -> np.ndarray | None:
        """The numbers of a row group's kept rows, or None for all."""
        mask = self.groups["mask"][group].as_py()
        return None if mask is None else np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8)))

    def locate(self, row_id: int) -> tuple[str, int]:
        if not 0 <= row_id < self.num_rows:
            raise HeadraceError(f"There is no row_id {row_id}; the table has {self.num_rows:,} rows.")
        group = int(np.searchsorted(self._starts, row_id, side="right")) - 1
        place, kept = int(row_id - self._starts[group]), self.kept(group)
        row = self.groups["first_row"][group].as_py() + (place if kept is None else int(kept[place]))
        return shown(f"{self.root}/{self.files[self.groups['file'][group].as_py()].path}"), row

    def _groups_by_place(self) -> dict[tuple[str, int], int]:
        places = zip(self.column("file").tolist(), self.column("number").tolist(), strict=True)
        return {(f"{self.root}/{self.files[file].path}", number): group for group, (file, number) in enumerate(places)}

    def rows_shared_with(self, other: "Index") -> int:
        ours, theirs, shared = self._groups_by_place(), other._groups_by_place(), 0
        for place in ours.keys() & theirs.keys():
            a, b = self.kept(ours[place]), other.kept(theirs[place])
            if a is None or b is None:
                shared += min(self.column("rows")[ours[place]], other.column("rows")[theirs[place]])
            else:
                shared += len(np.intersect1d(a, b, assume_unique=True))
        return int(shared)

    def fingerprint(self) -> str:
        """Of the files' versions and the rows and columns taken from them, wherever they lie."""
        facts = {
            "files": self.files,
            "columns": [(field.name, str(field.type)) for field in self.schema],
            "partitions": {key: values.to_pylist() for key, values in self.partitions.items()},
            "groups": [self.column(name).tolist() for name in ("file", "number")],
            "masks": [mask and sha256(mask).hexdigest() for mask in self.groups["mask"].to_pylist()],
        }
        return sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()

    def save(self) -> bytes:
        """A NumPy archive of JSON and Arrow streams. Nothing in it is pickled."""
        facts = {"version": VERSION, "root": shown(self.root), "files": self.files}
        facts |= {name: getattr(self, name) for name in ("found_rows", "pruned_files", "other_files")}
        parts = {
            "facts": json.dumps(facts).encode(),
            "partitions": to_bytes(pa.table(self.partitions)),
            "groups": to_bytes(self.groups),
            "schema": to_bytes(self.schema.empty_table()),
        }
        if self.weights is not None:
            parts["weights"] = self.weights.astype("<f4").tobytes()
        archive = io.BytesIO()
        np.savez_compressed(archive, allow_pickle=False, **{k: np.frombuffer(v, np.uint8) for k, v in parts.items()})
        return archive.getvalue()

    @classmethod
    def load(cls, content: bytes) -> "Index":
        parts = {name: array.tobytes() for name, array in np.load(io.BytesIO(content)).items()}
        facts = json.loads(parts["facts"])
        if (version := facts.pop("version")) != VERSION:
            raise HeadraceError(f"The saved index has format version {version}; upgrade Headrace to read it.")
        partitions = from_bytes(parts["partitions"])
        return cls(
            **facts | {"files": [DataFile(*file) for file in facts["files"]]},
            partitions={name: partitions[name].combine_chunks() for name in partitions.column_names},
            weights=np.frombuffer(parts["weights"], "<f4") if "weights" in parts else None,
            groups=from_bytes(parts["groups"]),
            schema=from_bytes(parts["schema"]).schema,
        )
