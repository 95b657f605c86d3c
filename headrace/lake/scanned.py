"""What a scan has learned of some row groups: how it is joined with other scans', and stored in the disk cache."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.lake.index import GROUPS
from headrace.lake.streams import from_bytes, to_bytes
from headrace.order.group_counts import NO_COUNTS, GroupCounts, narrowed

SCANNED_GROUPS = pa.schema([field for field in GROUPS if field.name not in ("file", "stratum")])


class Scanned(NamedTuple):
    """The scan of some whole files, or of some row groups of one. It lists only the row groups with a kept row."""

    groups: pa.Table = SCANNED_GROUPS.empty_table()
    with_nulls: frozenset[str] = frozenset()  # the needed columns in which a kept row may be null
    labels: pa.Array | None = None  # the label column's distinct values, in the order in which they were met
    label_counts: GroupCounts = NO_COUNTS  # whose classes are offsets in `labels`
    groups_by_file: Sequence[int] = ()  # how many of `groups` each whole file has
    found_rows: int = 0  # in those files, before filters


def joined(scans: Sequence[Scanned]) -> Scanned:
    """Return the scans of consecutive row groups or files as one."""
    if len(scans) <= 1:
        return scans[0] if scans else Scanned()
    return Scanned(
        pa.concat_tables([scan.groups for scan in scans]).combine_chunks(),
        frozenset().union(*(scan.with_nulls for scan in scans)),
        *_joined_labels([(scan.labels, scan.label_counts) for scan in scans if scan.labels is not None]),
        groups_by_file=[count for scan in scans for count in scan.groups_by_file],
        found_rows=sum(scan.found_rows for scan in scans),
    )


def _joined_labels(each: list[tuple[pa.Array, GroupCounts]]) -> tuple[pa.Array | None, GroupCounts]:
    if not each:
        return None, NO_COUNTS
    values = pa.concat_arrays([labels for labels, _ in each])
    distinct = values.unique()
    offsets, first, classes = narrowed(pc.index_in(values, distinct).to_numpy()), 0, []
    for labels, counts in each:
        classes.append(offsets[first:][counts.classes])
        first += len(labels)
    lengths = np.concatenate([counts.starts[1:] - counts.starts[:-1] for _, counts in each])
    rows = narrowed(np.concatenate([counts.rows for _, counts in each]))
    return distinct, GroupCounts.of(lengths, np.concatenate(classes), rows)


def as_entry(scan: Scanned) -> bytes:
    """Serialise a scan as a table of one row. Its arrays differ in length, so each is a list in a cell."""
    arrays = {name: scan.groups[name].combine_chunks() for name in SCANNED_GROUPS.names}
    if scan.labels is not None:
        counts = scan.label_counts
        arrays |= {"labels": scan.labels, "starts": counts.starts, "classes": counts.classes, "counts": counts.rows}
    cells = {name: pa.LargeListArray.from_arrays([0, len(values)], values) for name, values in arrays.items()}
    facts = json.dumps([sorted(scan.with_nulls), scan.groups_by_file, scan.found_rows])
    return to_bytes(pa.table(cells, metadata={"facts": facts}))


def from_entry(content: memoryview) -> Scanned:
    table = from_bytes(content)
    arrays = {name: table[name].chunk(0).values for name in table.column_names}
    with_nulls, groups_by_file, found_rows = json.loads(table.schema.metadata[b"facts"])
    groups = pa.table([arrays[name] for name in SCANNED_GROUPS.names], schema=SCANNED_GROUPS)
    counts = NO_COUNTS
    if "labels" in arrays:
        counts = GroupCounts(*(arrays[name].to_numpy() for name in ("starts", "classes", "counts")))
    return Scanned(groups, frozenset(with_nulls), arrays.get("labels"), counts, groups_by_file, found_rows)
