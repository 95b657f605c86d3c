"""A table as the bytes of an Arrow IPC stream, for caches and saved files."""

import io

import pyarrow as pa


def to_bytes(table: pa.Table) -> bytes:
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def from_bytes(content: bytes | memoryview) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()
