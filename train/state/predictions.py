"""The folder that `headrace predict` writes: parquet files in the order of the rows, and what a resume needs."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace import migrate
from headrace.errors import Damaged, HeadraceError
from headrace.lake.index import Index
from headrace.lake.saved_index import load_index, save_index
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.lake.writing import slices, to_parquet
from headrace.pipeline.timeline import Phase, Timeline
from headrace.urls import redact_url

VERSION = 1
# Readers of parquet pass over names that begin with an underscore.
WORK, _RECORD, _INDEX, _DONE = "_work", "_predict.json", "_index.npz", "_SUCCESS"
ORIGIN = ("source_file", "source_row")
_PART = re.compile(r"part-(\d+)\.parquet")
_GROUP_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Predictions:
    storage: Storage
    url: str

    def __str__(self) -> str:
        return redact_url(self.url)

    def _names(self) -> list[str]:
        try:
            return [name for name in self.storage.walk(self.url) if not name.startswith(f"{WORK}/")]
        except FileNotFoundError:
            raise HeadraceError(f"predict.out={self} is in a bucket that does not exist. Create it first.") from None

    def parts_done(self) -> int:
        """The number of files, from the first on, that are there."""
        numbers = {int(match[1]) for name in self._names() if (match := _PART.fullmatch(name))}
        return min(set(range(len(numbers) + 1)) - numbers)

    def refuse_if_foreign(self) -> None:
        is_file = self.storage.exists(self.url) and self.storage.stat(self.url)
        if is_file or ((names := set(self._names()) - {_INDEX}) and _RECORD not in names):
            raise HeadraceError(f"predict.out={self} already exists, and is never overwritten. Give a new folder.")

    def timeline(self) -> Timeline | None:
        """The recipe and rows with which earlier files were made, or None if there are none."""
        if not any(map(_PART.fullmatch, self._names())):
            return None
        try:
            record = json.loads(self.storage.read(f"{self.url}/{_RECORD}"))
            version, before, index = record["version"], record["recipe"], self.storage.read(f"{self.url}/{_INDEX}")
        except (ValueError, KeyError, TypeError, FileNotFoundError):
            raise Damaged(f"{self}/{_RECORD} or {_INDEX} is damaged or missing. Give a new predict.out.") from None
        if version != VERSION:
            raise HeadraceError(f"predict.out={self} has format version {version}; upgrade Headrace to go on with it.")
        rows = load_index(index, f"{self}/{_INDEX}")
        return Timeline(recipe=migrate.recipe(before), classes=[], phases=(Phase(rows),))

    def begin(self, index: Index, recipe: dict[str, Any]) -> None:
        self.storage.write(f"{self.url}/{_INDEX}", save_index(index))
        self.storage.write(f"{self.url}/{_RECORD}", json.dumps({"version": VERSION, "recipe": recipe}).encode())

    def write(self, number: int, table: pa.Table) -> None:
        groups = slices(table, group_bytes=_GROUP_BYTES, most_rows=table.num_rows)
        self.storage.write(f"{self.url}/part-{number:05d}.parquet", to_parquet(table.schema, groups))

    def finish(self) -> int:
        """Marks the table as whole, and returns its number of bad rows."""
        bad_rows = 0
        for name in self._names():
            if _PART.fullmatch(name):
                bad_rows += self.storage.call(f"{self.url}/{name}", _count_errors)
            elif name.startswith(".part-"):  # left by a kill during a write
                self.storage.remove(f"{self.url}/{name}")
        self.storage.write(f"{self.url}/{_DONE}", b"")
        return bad_rows


def _count_errors(filesystem: Any, path: str) -> int:
    with filesystem.open(path) as file:
        return len(pq.ParquetFile(file).read(["error"])["error"].drop_null())


def kept_rows(index: Index, storage: Storage, start: int, stop: int) -> pa.Table:
    """The index's columns of these row ids, as they are stored, and the file and number of each row."""
    reader, counts, pieces = Source(index, storage), index.column("rows"), []
    firsts = np.cumsum(counts) - counts
    for group in np.flatnonzero((firsts < stop) & (firsts + counts > start)).tolist():
        own = slice(max(0, start - firsts[group]), min(counts[group], stop - firsts[group]))
        offsets = np.arange(counts[group]) if (kept := index.kept(group)) is None else kept
        file, rows = index.locate(int(firsts[group]))[0], index.column("first_row")[group] + offsets[own]
        table = reader.read(group).slice(own.start, len(rows)) if index.schema.names else None
        columns = {name: table[name] for name in index.schema.names} if table else {}
        pieces.append(pa.table(columns | dict(zip(ORIGIN, (pa.repeat(file, len(rows)), rows), strict=True))))
    return pa.concat_tables(pieces)
