"""Saves indexes as a NumPy archive of JSON and Arrow streams. Nothing in it is pickled.

Each distinct file, row group and partition value is stored once, in a pool. An index is a list of offsets in the pools,
and those compress to almost nothing, so many versions of a table take little more room than one.
"""

import io
import json
import zipfile
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import chain, count, islice
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.errors import Damaged, HeadraceError, first_line
from headrace.lake.index import GROUPS, Index, Weighting, from_bytes, to_bytes, without_secrets
from headrace.lake.listing import DataFile
from headrace.lake.scan import in_share
from headrace.urls import redact_url

VERSION = 3
_PLAIN_FIELDS = ("found_rows", "pruned_files", "table_version", "column_mapping", "weighting", "share")
_BY_FILE = ("partitions", "defaults")  # the fields that map a column to its value for each file
_POOLED = ("file", "number", "first_row", "rows", "bytes", "mask", "share")  # of a row group
_LEAST_THINNED_BYTES = 128  # a shorter mask is not worth the time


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


class _Pool(defaultdict[Any, int]):
    """Numbers distinct values in the order in which they are first seen."""

    def __init__(self) -> None:
        super().__init__(count().__next__)

    def offsets(self, values: Iterable[Any]) -> np.ndarray:
        return np.fromiter(map(self.__getitem__, values), np.int64)


class _Changes:
    """Codes a number for each pooled file or row group by how it differs from that in an earlier index.

    It takes the differences between neighbours first, since a new file can shift all the numbers that follow it.
    """

    def __init__(self, pool_size: int) -> None:
        self._last = np.zeros(pool_size, np.int64)

    def encode(self, offsets: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        changes = np.diff(numbers, prepend=0) - self._last[offsets]
        self._last[offsets] += changes
        return changes

    def decode(self, offsets: np.ndarray, changes: np.ndarray) -> np.ndarray:
        self._last[offsets] += changes
        return np.cumsum(self._last[offsets])


def save_indexes(indexes: Sequence[Index], sources: Sequence[str] = ()) -> bytes:
    """Serialise the indexes of single tables, which `sources` names if they are those of one joined index."""
    assert indexes and not any(index.sources for index in indexes)
    files, other_files, groups, masks, shares = (_Pool() for _ in range(5))
    headers, parts = [], dict[str, bytes | memoryview]()
    offsets: dict[str, list[np.ndarray]] = defaultdict(list)  # in a pool, for each index
    constants: dict[str, dict[int, pa.Array]] = defaultdict(dict)  # by column, and then by the index's place
    for place, index in enumerate(indexes):
        header = {name: getattr(index, name) for name in _PLAIN_FIELDS}
        header |= {"root": redact_url(index.root), "schema": index.schema.serialize().hex().decode()}
        for field in _BY_FILE:
            header[field] = {name: f"{field} {name} {values.type}" for name, values in getattr(index, field).items()}
            for name, column in header[field].items():
                constants[column][place] = getattr(index, field)[name]
        headers.append(header)
        offsets["files"].append(files.offsets(index.files))
        offsets["other_files"].append(other_files.offsets(index.other_files))
        file, share = offsets["files"][-1][index.column("file")], np.full(len(index.groups), shares[index.share])
        rows = np.column_stack([file, *map(index.column, _POOLED[1:-2]), masks.offsets(index.column("mask")), share])
        offsets["groups"].append(groups.offsets(rows.view(f"V{rows[0].nbytes}").ravel().tolist()))
        if index.row_weights is not None and not index.weighting:  # loaded from format 1, which did not record how
            parts[f"weights {place}"] = index.row_weights.astype("<f4").tobytes()

    numbers = {key: [np.diff(own, prepend=0) for own in arrays] for key, arrays in offsets.items()}
    strata = [index.column("stratum") for index in indexes]
    numbers["strata"] = list(map(_Changes(len(groups)).encode, offsets["groups"], strata))
    distinct_values = []
    for column, arrays in constants.items():
        values, codes = _distinct(list(arrays.values()))
        numbers[column] = list(map(_Changes(len(files)).encode, [offsets["files"][place] for place in arrays], codes))
        distinct_values.append(pa.LargeListArray.from_arrays([0, len(values)], values))
    saved_files = without_secrets(files)
    lists = {"indexes": headers, "files": saved_files, "other_files": list(other_files), "shares": list(shares)}
    lists["lengths"] = {key: list(map(len, arrays)) for key, arrays in numbers.items()}
    parts |= {
        "lists": json.dumps(lists).encode(),
        "numbers": np.concatenate([own for arrays in numbers.values() for own in arrays], dtype="<i8").data,
        "values": to_bytes(pa.table(distinct_values, list(constants))),
        "groups": to_bytes(_group_table(groups, saved_files, list(masks), list(shares))),
    }
    members = {name: pa.Codec("zstd", 3).compress(content, asbytes=True) for name, content in parts.items()}
    members["facts"] = json.dumps({"version": VERSION, "sources": sources}).encode()
    archive = io.BytesIO()
    np.savez_compressed(archive, allow_pickle=False, **{k: np.frombuffer(v, np.uint8) for k, v in members.items()})
    return archive.getvalue()


def _distinct(arrays: list[pa.Array]) -> tuple[pa.Array, list[np.ndarray]]:
    """Return the distinct values of these arrays, and each array as offsets in those. Arrow cannot hash nested ones."""
    values = pa.concat_arrays(arrays)
    offsets = np.arange(len(values))
    if not pa.types.is_nested(values.type) and not pa.types.is_null(values.type):
        encoded = values.dictionary_encode(null_encoding="encode")
        values, offsets = encoded.dictionary, encoded.indices.to_numpy()
    return values, np.split(offsets, np.cumsum(list(map(len, arrays)))[:-1])


def _group_table(groups: _Pool, files: list[DataFile], masks: list[bytes | None], shares: list[Any]) -> pa.Table:
    rows = np.frombuffer(b"".join(groups), np.int64).reshape(-1, len(_POOLED))
    thinned = [_thinned(masks[m], shares[s], files[file].path, first) for file, _, first, _, _, m, s in rows.tolist()]
    saved_masks, sizes = zip(*thinned, strict=True)
    columns = dict(zip(_POOLED, rows.T, strict=True))
    return pa.table(columns | {"mask": pa.array(saved_masks, pa.large_binary()), "size": sizes})


def _thinned(mask: bytes | None, share: Sequence[float] | None, path: str, first_row: int) -> tuple[bytes | None, int]:
    """Drop a mask's bits for the rows outside its share, which are random and so would not compress.

    It also returns the mask's former size, or 0 if it stays as it is.
    """
    if share and mask and len(mask) >= _LEAST_THINNED_BYTES:
        bits = np.unpackbits(np.frombuffer(mask, np.uint8))
        inside = bits[in_share(share, path, first_row + np.arange(len(bits)))]
        if np.count_nonzero(inside) == np.count_nonzero(bits):  # it is not, if the file was hashed by another name
            return np.packbits(inside).tobytes(), len(mask)
    return mask, 0


def _restored(mask: bytes, size: int, share: Sequence[float], path: str, first_row: int) -> bytes:
    bits = in_share(share, path, first_row + np.arange(8 * size))
    bits[np.flatnonzero(bits)] = np.unpackbits(np.frombuffer(mask, np.uint8), count=np.count_nonzero(bits))
    return np.packbits(bits).tobytes()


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
    lists, groups = json.loads(parts["lists"]), from_bytes(parts["groups"])
    files, masks = [DataFile(*file) for file in lists["files"]], groups["mask"].to_pylist()
    file, first_row, share, size = (groups[name].to_numpy() for name in ("file", "first_row", "share", "size"))
    for n in np.flatnonzero(size):
        masks[n] = _restored(masks[n], size[n], lists["shares"][share[n]], files[file[n]].path, first_row[n])
    groups = groups.drop_columns("mask").append_column("mask", pa.array(masks, pa.large_binary()))
    lengths = lists["lengths"]
    pieces = iter(np.split(np.frombuffer(parts["numbers"], "<i8"), np.cumsum(list(chain(*lengths.values())))))
    numbers = {key: deque(islice(pieces, len(own))) for key, own in lengths.items()}
    values, strata = _columns(parts["values"]), _Changes(len(groups))
    changes = {column: _Changes(len(files)) for column in values}
    indexes, place_of_file = [], np.zeros(len(files), np.int64)
    for place, header in enumerate(lists["indexes"]):
        own_files, others, own_groups = (numbers[key].popleft().cumsum() for key in ("files", "other_files", "groups"))
        place_of_file[own_files] = np.arange(len(own_files))
        own = groups.take(own_groups).drop_columns("file").append_column("file", [place_of_file[file[own_groups]]])
        own = own.append_column("stratum", [strata.decode(own_groups, numbers["strata"].popleft())])
        for field in _BY_FILE:
            header[field] = {
                name: values[column].values.take(changes[column].decode(own_files, numbers[column].popleft()))
                for name, column in header[field].items()
            }
        weights = parts.get(f"weights {place}")
        header |= {
            "files": list(map(files.__getitem__, own_files.tolist())),
            "other_files": [lists["other_files"][number] for number in others],
            "groups": own.select(GROUPS.names),
            "schema": pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(header["schema"]))),
            "weighting": header["weighting"] and Weighting(*header["weighting"]),
            "share": header["share"] and tuple(header["share"]),
            "row_weights": weights and np.frombuffer(weights, "<f4"),
        }
        indexes.append(Index(**header))
    return indexes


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
