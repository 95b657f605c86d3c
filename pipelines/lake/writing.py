"""Writes parquet files that read well for training."""

import io
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq


def to_parquet(schema: pa.Schema, groups: Iterable[pa.Table]) -> memoryview:
    """A row group for each table. Images get no dictionary, statistics or compression, which only cost time."""
    others = [field.name for field in schema if field.type != pa.large_binary()]
    flat = [name for name in others if not pa.types.is_nested(schema.field(name).type)]
    codecs = dict.fromkeys(schema.names, "none") | dict.fromkeys(flat, "zstd")
    sink = io.BytesIO()
    options = {
        "use_dictionary": flat,
        "write_statistics": flat,
        "compression": codecs if others != schema.names else "zstd",
    }
    with pq.ParquetWriter(sink, schema, **options) as writer:
        for group in groups:
            writer.write_table(group.cast(schema), row_group_size=max(1, group.num_rows))
    return sink.getbuffer()


def slices(table: pa.Table, *, group_bytes: int, most_rows: int) -> list[pa.Table]:
    """Row groups of near-equal length, within both limits."""
    count = max(-(-table.nbytes // group_bytes), -(-table.num_rows // most_rows), 1)
    length = -(-table.num_rows // count)
    return [table.slice(start, length) for start in range(0, table.num_rows, length or 1)]
