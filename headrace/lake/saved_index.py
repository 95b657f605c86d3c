"""Saves indexes as a NumPy archive of JSON and Arrow streams. Nothing in it is pickled.

Each distinct file and row group is stored once, in a pool. An index is a list of offsets in the pools. The steps from
one offset to the next compress to almost nothing, so many versions of a table take little more room than one.
"""

import io
import json
import zipfile
from collections.abc import Hashable, Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.errors import Damaged, HeadraceError, first_line
from headrace.lake.index import GROUPS, Index, Weighting, without_secrets
from headrace.lake.listing import DataFile
from headrace.lake.scan import in_share
from headrace.lake.streams import from_bytes, to_bytes
from headrace.order.left_out import LeftOut
from headrace.urls import redact_url

VERSION = 3
_PLAIN_FIELDS = ("found_rows", "pruned_files", "table_version", "column_mapping", "weighting", "share")
_BY_FILE = ("partitions", "defaults")  # the fields that map a column to its value for each file
# In the pool, `file` is an offset in that of files, and `stratum` the step from the row group before, since a new file
# can shift all the strata that follow it.
_POOLED_GROUPS = GROUPS.append(pa.field("share", pa.list_(pa.float64())))
_LEAST_REORDERED_BYTES = 128  # a shorter mask is not worth the time


def save_index(index: Index) -> bytes:
    """Serialise one index, which may join several sources."""
    return save_indexes(index.tables, list(index.sources))


def load_index(content: bytes, name: str = "The saved index") -> Index:
    """Read back what `save_index` returned. See `load_indexes`."""
    indexes, sources = _open(content, name)
    return Index.joined(dict(zip(sources, indexes, strict=True))) if sources else indexes[0]


def load_indexes(content: bytes, name: str = "The saved index") -> list[Index]:
    """Read back what `save_indexes` returned. Raises for damage, which checksums show, or a later format.

    The rows' weights are not saved: `check_unchanged` or `with_weights` reads them again.
    """
    return _open(content, name)[0]


def save_indexes(indexes: Sequence[Index], sources: Sequence[str] = ()) -> bytes:
    """Serialise the indexes of single tables, which `sources` names if they are those of one joined index."""
    assert indexes and not any(index.sources for index in indexes)
    files, other_files, groups = dict[Any, int](), dict[Any, int](), list[pa.Table]()
    headers, constants, parts = [], [], {}
    for place, index in enumerate(indexes):
        header, columns = {name: getattr(index, name) for name in _PLAIN_FIELDS}, dict[str, pa.Array]()
        for field in _BY_FILE:
            header[field] = {name: f"{field} {name} {values.type}" for name, values in getattr(index, field).items()}
            columns |= {column: getattr(index, field)[name] for name, column in header[field].items()}
        known_files, cells = len(files), (map(repr, values.to_pylist()) for values in columns.values())
        own_files = _add(files, zip(index.files, repeat(tuple(columns)), *cells))  # its values belong to a file
        constants.append(pa.table({"": pa.nulls(len(own_files))} | columns).filter(own_files >= known_files))
        pooled = {name: index.groups[name] for name in GROUPS.names}
        pooled |= {"file": own_files[index.column("file")], "stratum": np.diff(index.column("stratum"), prepend=0)}
        pooled["share"] = pa.repeat(pa.scalar(index.share, _POOLED_GROUPS.field("share").type), len(index.groups))
        groups.append(pa.table(pooled, schema=_POOLED_GROUPS))
        offsets = {"files": own_files, "other_files": _add(other_files, index.other_files)}
        header |= {name: _steps(own) for name, own in offsets.items()} | {"groups": None}  # which is filled in below
        if index.stored_schema is not None:
            header["stored_schema"] = index.stored_schema.serialize().hex().decode()
        headers.append(header | {"root": redact_url(index.root), "schema": index.schema.serialize().hex().decode()})
        if len(index.left_out):
            parts[f"left out {place}"] = index.left_out.to_bytes()
        if index.row_weights is not None and not index.weighting:  # loaded from format 1, which did not record how
            parts[f"weights {place}"] = index.row_weights.astype("<f4").tobytes()

    group_table, group_offsets = _pooled(groups, [index.share for index in indexes])
    for header, own in zip(headers, group_offsets, strict=True):
        header["groups"] = _steps(own)
    saved_files = without_secrets(file for file, *_ in files)
    parts["lists"] = json.dumps({"indexes": headers, "files": saved_files, "other_files": list(other_files)}).encode()
    parts["constants"] = to_bytes(pa.concat_tables(constants, promote_options="default").combine_chunks())
    parts["groups"] = to_bytes(_with_share_first(group_table, saved_files))
    members = {name: pa.Codec("zstd", 3).compress(content, asbytes=True) for name, content in parts.items()}
    members["facts"] = json.dumps({"version": VERSION, "sources": sources}).encode()
    archive = io.BytesIO()
    np.savez_compressed(archive, allow_pickle=False, **{k: np.frombuffer(v, np.uint8) for k, v in members.items()})
    return archive.getvalue()


def _add(pool: dict[Any, int], values: Iterable[Hashable]) -> np.ndarray:
    """Add the values that a pool lacks to its end, and return the offsets of all of them."""
    return np.array([pool.setdefault(value, len(pool)) for value in values], np.int64)


def _steps(offsets: np.ndarray) -> list[int]:
    return np.diff(offsets, prepend=0).tolist()


def _pooled(each: list[pa.Table], shares: list[Hashable]) -> tuple[pa.Table, list[np.ndarray]]:
    """Return the distinct row groups of several indexes, and the offsets of each one's. As `_add`, but for millions."""
    groups, lengths = pa.concat_tables(each).combine_chunks(), list(map(len, each))
    if len(each) == 1:
        return groups, [np.arange(len(groups))]
    numbers = [groups[field.name].to_numpy() for field in GROUPS if field.name != "mask"]
    masks = groups["mask"].chunk(0).dictionary_encode("encode").indices.to_numpy()
    rows = np.column_stack([*numbers, masks, np.repeat(_add({}, shares), lengths)])
    keys = pa.Array.from_buffers(pa.binary(rows[0].nbytes), len(rows), [None, pa.py_buffer(rows)])
    offsets = keys.dictionary_encode().indices.to_numpy()  # numbered in the order in which they are met
    return groups.take(np.unique(offsets, return_index=True)[1]), np.split(offsets, np.cumsum(lengths)[:-1])


def _with_share_first(groups: pa.Table, files: list[DataFile], *, undo: bool = False) -> pa.Table:
    """Move the bits of the rows in its share to the front of each mask. That turns a random split into two runs."""
    masks = groups["mask"].to_pylist()
    for number, mask in enumerate(masks):
        if mask and len(mask) >= _LEAST_REORDERED_BYTES and (share := groups["share"][number].as_py()):
            file, first_row = (groups[name][number].as_py() for name in ("file", "first_row"))
            bits = np.unpackbits(np.frombuffer(mask, np.uint8))
            order = np.argsort(~in_share(share, files[file].path, first_row + np.arange(len(bits))), kind="stable")
            if undo:
                bits[order] = bits.copy()
            masks[number] = np.packbits(bits if undo else bits[order]).tobytes()
    return groups.drop_columns("mask").append_column("mask", pa.array(masks, pa.large_binary()))


def _open(content: bytes, name: str) -> tuple[list[Index], list[str]]:
    """Return an archive's indexes, and their names if they are the sources of one."""
    try:
        if damaged := zipfile.ZipFile(io.BytesIO(content)).testzip():
            raise ValueError(f"{damaged} fails its checksum")
        parts = {key: array.tobytes() for key, array in np.load(io.BytesIO(content)).items()}
        facts = json.loads(parts.pop("facts"))
        version, sources = facts.pop("version"), facts.get("sources", [])
        if version == 1:
            return [_from_format_1(facts, parts)], []
        if version == 2 and sources:  # an archive of format 1 for each source
            return [load_index(parts[f"source {number}"], name) for number in range(len(sources))], sources
        if version != VERSION:
            raise HeadraceError(f"The saved index has format version {version}; upgrade Headrace to read it.")
        return _from_pools({k: pa.input_stream(pa.py_buffer(v), "zstd").read() for k, v in parts.items()}), sources
    except (HeadraceError, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib, NumPy and Arrow each have their own
        raise Damaged(f"{name} is damaged ({first_line(error)[:120]}). Restore it, or start a new run.") from None


def _from_pools(parts: dict[str, bytes]) -> list[Index]:
    lists, constants = json.loads(parts["lists"]), _columns(parts["constants"])
    files = [DataFile(*file) for file in lists["files"]]
    groups = _with_share_first(from_bytes(parts["groups"]), files, undo=True)
    indexes, place_of_file = [], np.zeros(len(files), np.int64)
    for place, header in enumerate(lists["indexes"]):
        own_files, own = np.cumsum(header["files"]), groups.take(np.cumsum(header["groups"]))
        place_of_file[own_files] = np.arange(len(own_files))
        columns = {name: own[name] for name in GROUPS.names}
        columns |= {"file": place_of_file[own["file"].to_numpy()], "stratum": own["stratum"].to_numpy().cumsum()}
        for field in _BY_FILE:
            header[field] = {name: constants[column].take(own_files) for name, column in header[field].items()}
        weights = parts.get(f"weights {place}")
        header |= {
            "files": list(map(files.__getitem__, own_files.tolist())),
            "other_files": [lists["other_files"][number] for number in np.cumsum(header["other_files"])],
            "groups": pa.table(columns),
            **{name: _schema(header[name]) for name in ("schema", "stored_schema") if name in header},
            "weighting": header["weighting"] and Weighting(*header["weighting"]),
            "share": header["share"] and tuple(header["share"]),
            "row_weights": weights and np.frombuffer(weights, "<f4"),
            "left_out": LeftOut.from_bytes(parts.get(f"left out {place}", b"")),
        }
        indexes.append(Index(**header))
    return indexes


def _schema(digits: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(digits)))


def _from_format_1(facts: dict[str, Any], parts: dict[str, bytes]) -> Index:
    facts["files"] = [DataFile(*file) for file in facts["files"]]
    return Index(
        **facts,
        partitions=_columns(parts["partitions"]),
        defaults=_columns(parts["defaults"]) if "defaults" in parts else {},
        row_weights=np.frombuffer(parts["weights"], "<f4") if "weights" in parts else None,
        groups=from_bytes(parts["groups"]),
        schema=from_bytes(parts["schema"]).schema,
    )


def _columns(content: bytes) -> dict[str, pa.Array]:
    table = from_bytes(content)
    return {name: table[name].combine_chunks() for name in table.column_names}
