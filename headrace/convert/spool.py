"""Sorts rows by partition through a scratch file, so that memory does not grow with the source."""

import pickle
from array import array
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import IO

import pyarrow as pa

from headrace.convert.rows import Chunk
from headrace.lake.partitions import partition_folder


class Partition:
    """The rows of one folder, as pieces in a scratch file that all partitions share."""

    def __init__(self, file: IO[bytes]) -> None:
        self.rows = self.bytes = 0
        self._file, self._offsets = file, array("q")

    def add(self, table: pa.Table, images: dict[int, str | None]) -> None:
        self.rows += table.num_rows
        self.bytes += table.nbytes
        self._offsets.append(self._file.tell())
        pickle.dump((table, images), self._file)

    def pieces(self) -> Iterator[tuple[pa.Table, dict[int, str | None]]]:
        """Yield what was added: some rows, and their images' URLs by the rows' offsets in their chunk."""
        for offset in self._offsets:
            self._file.seek(offset)
            yield pickle.load(self._file)

    def tables(self, length: int) -> Iterator[pa.Table]:
        """Yield the rows in tables of `length`, or fewer at the end."""
        held = None
        for table, _ in self.pieces():
            held = pa.concat_tables([held, table]) if held else table
            while len(held) >= length:
                yield held[:length].combine_chunks()
                held = held[length:]
        if held:
            yield held.combine_chunks()


def deal(chunk: Chunk, keys: list[str], partitions: defaultdict[str, Partition]) -> None:
    """Add each row, without its keys, to the partition of its folder: "a=1/b=2/", or "" if there are no keys."""

    @cache
    def folder_of(*values: object) -> str:
        return "".join(f"{partition_folder(key, value)}/" for key, value in zip(keys, values, strict=True))

    folders = map(folder_of, *(chunk.table[key].to_pylist() for key in keys)) if keys else [""] * len(chunk.table)
    by_folder, table = defaultdict(list), chunk.table.drop_columns(keys)
    for row, folder in enumerate(folders):
        by_folder[folder].append(row)
    for folder, rows in by_folder.items():
        partitions[folder].add(table.take(rows), {row: chunk.images[row] for row in rows} if chunk.images else {})
