"""Sorts a source's rows by partition through a scratch file, so that memory does not grow with the source."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

import numpy as np
import pyarrow as pa

from headrace.convert.source import Chunk
from headrace.errors import HeadraceError
from headrace.lake.partitions import partition_folder

_MOST_PARTITIONS = 10_000


@dataclass
class Partition:
    rows: int = 0
    bytes: int = 0  # of its columns in memory
    offsets: "array[int]" = field(default_factory=lambda: array("q"))  # of its pieces in the file


class Spool:
    """Holds rows without their partition keys. Two columns follow theirs: each row's number, and its image's URL."""

    def __init__(self, file: IO[bytes], keys: list[str]) -> None:
        self.partitions: dict[str, Partition] = defaultdict(Partition)  # by folder: "a=1/b=2/", or "" without keys
        self.rows = 0
        self._file, self._keys, self._schema = file, keys, pa.schema([])

    def add(self, chunk: Chunk) -> None:
        count, columns = chunk.table.num_rows, chunk.table.drop_columns(self._keys)
        urls = [url and url.encode(errors="surrogatepass") for url in chunk.images]  # a file's name need not be text
        table = columns.append_column("row", pa.array(np.arange(self.rows, self.rows + count)))
        table = table.append_column("url", pa.array(urls or [None] * count, pa.large_binary()))
        for folder, rows in self._rows_by_folder(chunk.table).items():
            piece, partition = table.take(rows), self.partitions[folder]
            partition.rows += len(rows)
            partition.bytes += sum(column.nbytes for column in piece.columns[:-2])
            for batch in piece.to_batches():
                partition.offsets.append(self._file.tell())
                self._file.write(batch.serialize())
        if len(self.partitions) > _MOST_PARTITIONS:
            raise HeadraceError(
                f"pack.partition_by={self._keys} gives more than {_MOST_PARTITIONS:,} folders. Name coarser columns."
            )
        self.rows, self._schema = self.rows + count, table.schema

    def _rows_by_folder(self, table: pa.Table) -> dict[str, list[int]]:
        if not self._keys:
            return {"": list(range(table.num_rows))}
        by_values = defaultdict(list)
        for row, values in enumerate(zip(*(table[key].to_pylist() for key in self._keys), strict=True)):
            by_values[values].append(row)
        by_folder: dict[str, list[int]] = defaultdict(list)
        for own, rows in by_values.items():  # no two NaNs are equal, but they share a folder
            by_folder["".join(f"{partition_folder(*pair)}/" for pair in zip(self._keys, own, strict=True))] += rows
        return by_folder

    def read(self, partition: Partition, length: int) -> Iterator[tuple[Chunk, list[int]]]:
        """Yield a partition's rows in chunks of `length`, or fewer at the end, with their numbers."""
        held, count = [], 0
        for offset in partition.offsets:
            self._file.seek(offset)
            held.append(pa.ipc.read_record_batch(pa.ipc.read_message(self._file), self._schema))
            count += held[-1].num_rows
            while count >= length or (count and offset == partition.offsets[-1]):
                table = pa.Table.from_batches(held)
                yield _without_extras(table.slice(0, length).combine_chunks())
                held, count = table.slice(length).to_batches(), max(0, count - length)


def _without_extras(table: pa.Table) -> tuple[Chunk, list[int]]:
    rows, urls = (column.to_pylist() for column in table.columns[-2:])
    images = [url and url.decode(errors="surrogatepass") for url in urls]
    return Chunk(table.select(range(table.num_columns - 2)), images), rows
