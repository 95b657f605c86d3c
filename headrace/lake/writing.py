"""Writes parquet files that read well for training."""

import io
import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.lake.casting import cast_table

# A key of the footer: the bytes that checksums take, by row group and column chunk. Sizes decide how row groups are
# dealt into windows, so they are counted without these, and a table has the order that it had before checksums.
CHECKSUM_BYTES = "headrace.checksum_bytes"


def to_parquet(schema: pa.Schema, groups: Iterable[pa.Table]) -> memoryview:
    """Return the bytes of a parquet file with a row group for each table, and a checksum for each page.

    Binary columns, such as images, get no dictionary, statistics or compression, which only cost time.
    """
    non_binary = [field.name for field in schema if field.type != pa.large_binary()]
    flat = [name for name in non_binary if not pa.types.is_nested(schema.field(name).type)]
    has_binary = non_binary != schema.names
    codecs = dict.fromkeys(schema.names, "none") | dict.fromkeys(flat, "zstd")
    options = {"use_dictionary": flat, "write_statistics": flat, "compression": codecs if has_binary else "zstd"}
    sink, checksum_bytes = io.BytesIO(), []
    with pq.ParquetWriter(sink, schema, write_page_checksum=True, **options) as writer:
        for group in groups:
            group = cast_table(group, schema)
            writer.write_table(group, row_group_size=max(1, group.num_rows))
            plain, checked = (_chunk_sizes(group, write_page_checksum=on, **options) for on in (False, True))
            checksum_bytes.append([after - before for before, after in zip(plain, checked, strict=True)])
        writer.add_key_value_metadata({CHECKSUM_BYTES: json.dumps(checksum_bytes)})
    return sink.getbuffer()


def _chunk_sizes(group: pa.Table, **options: Any) -> list[int]:
    """Return the uncompressed size that the footer would give each column chunk of this row group."""
    footers: list[pq.FileMetaData] = []
    pq.write_table(group, pa.MockOutputStream(), max(1, group.num_rows), metadata_collector=footers, **options)
    return [footers[0].row_group(0).column(n).total_uncompressed_size for n in range(footers[0].num_columns)]


def group_length(*, rows: int, size: int, group_bytes: int, most_rows: int) -> int:
    """Return the length that cuts `rows` of `size` bytes into near-equal groups, within both limits."""
    count = max(-(-size // group_bytes), -(-rows // most_rows), 1)
    return -(-rows // count) or 1


def slices(table: pa.Table, *, group_bytes: int, most_rows: int) -> list[pa.Table]:
    """Cut a table into row groups of near-equal length, of about `group_bytes` and `most_rows` at the most."""
    length = group_length(rows=table.num_rows, size=table.nbytes, group_bytes=group_bytes, most_rows=most_rows)
    return [table.slice(start, length) for start in range(0, table.num_rows, length)]
