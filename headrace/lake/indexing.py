"""Builds a table's index: lists and prunes its files, reads their footers, settles the types and scans the rows."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.lake import file_order
from headrace.lake.column_types import known_names, settle_types
from headrace.lake.constants import defaults_in_use, refuse_stored_keys
from headrace.lake.footers import Footers
from headrace.lake.index import GROUPS, Index, Weighting
from headrace.lake.labels import Label, read_labels, with_class_names
from headrace.lake.listing import NOT_IN_VERSION, NOT_PARQUET, DataFile, Listing, list_table
from headrace.lake.parquet import ParquetSource
from headrace.lake.scan import Query, scan_file
from headrace.lake.schema import expand_patterns
from headrace.lake.selection import Selection
from headrace.lake.storage import Storage
from headrace.lake.threads import in_parallel
from headrace.lake.weights import with_weights
from headrace.order.mixing import GroupCounts


@dataclass(frozen=True)
class IndexedTable:
    """An index, and what else was learned while building it."""

    index: Index
    listing: Listing
    schemas: dict[str, pa.Schema]  # each distinct schema, by the first file that has it
    label_column: str | None
    labels: list[Label | None]  # one for each distinct value of that
    label_counts: GroupCounts  # for each indexed group: offsets in `labels`, and how often each occurs


def index_table(storage: Storage, selection: Selection) -> IndexedTable:
    """Index the selected rows and columns of a table. Raises if there is no parquet file or no row is kept."""
    listing = list_table(storage, selection.path, selection.path_setting, selection.version)
    refuse_stored_keys(storage, listing, selection)
    unpruned = _prune(listing, selection)
    if selection.in_reading_order:
        unpruned = _in_reading_order(listing, unpruned)
    sources = {
        number: ParquetSource(storage, listing.root, listing.files[number], listing.column_mapping)
        for number in unpruned
    }
    footers = Footers(selection.label)
    threads = partial(footers.most_threads, storage.threads)
    has_footer = dict(zip(sources, in_parallel(threads, footers.add, sources.values()), strict=True))
    not_parquet = {source.file.path for number, source in sources.items() if not has_footer[number]}
    listing = replace(listing, ignored=listing.ignored | dict.fromkeys(not_parquet, NOT_PARQUET))
    sources = {number: source for number, source in sources.items() if source.file.path not in not_parquet}
    if not sources:
        raise HeadraceError(_no_files_message(listing, selection))

    schemas = footers.distinct_schemas(sources.values(), listing)
    optional = expand_patterns(selection.optional, known_names(listing, schemas), selection.never_matched)
    optional += [name for name in selection.if_present if name in known_names(listing, schemas)]
    selection = replace(selection, optional=tuple(optional))
    needed = tuple(dict.fromkeys([*selection.required, *selection.optional]))
    share_key = selection.share_key if selection.share != (0, 1) else None
    hashed = {share_key: "data.val_key"} if share_key else {}
    schema = settle_types(replace(selection, required={**hashed, **selection.required}), listing, schemas)
    footers.check_widening(schema)
    if (class_names := footers.class_names()) is not None:
        selection = replace(selection, minus_one_is_null=True, classes=None)  # its names are matched, not its numbers
    partitions = {key: values for key, values in listing.partitions.items() if schema.get_field_index(key) >= 0}
    defaults = defaults_in_use(listing, {number: footers.schema(source) for number, source in sources.items()}, schema)
    query = Query(
        schema=schema,
        filter=selection.filter,
        share=selection.share,
        share_key=share_key,
        needed=needed,
        label=selection.label,
    )
    stored = _scan_files(threads, sources, partitions, defaults, query, listing, selection.without)
    groups = stored if stored["rows"].to_numpy().all() else stored.filter(pc.greater(stored["rows"], 0))
    found_rows = int(stored["stored_rows"].to_numpy().sum())
    if not groups.num_rows:
        raise HeadraceError(_no_rows_message(selection, found_rows))

    files = [source.file for source in sources.values()]
    labels, label_counts = _count_labels(groups, selection)
    strata = _strata(groups, files, len(labels), label_counts)
    with_nulls = set(pc.list_flatten(groups["with_nulls"]).unique().to_pylist())
    balanced = selection.label if selection.balance else None
    weighting = Weighting(selection.weight, balanced, selection.classes, selection.minus_one_is_null)
    index = Index(
        root=listing.root,
        files=files,
        partitions={key: values.take(list(sources)) for key, values in partitions.items() if key in needed},
        defaults={name: values.take(list(sources)) for name, values in defaults.items() if name in needed},
        groups=groups.append_column("stratum", pa.array(strata)).select(GROUPS.names).cast(GROUPS).combine_chunks(),
        schema=pa.schema([schema.field(name).with_nullable(name in with_nulls) for name in needed]),
        share=None if share_key or selection.share == (0, 1) else selection.share,
        weighting=weighting if weighting.column or weighting.label else None,
        found_rows=found_rows,
        pruned_files=len(listing.files) - len(unpruned),
        other_files=sorted({file.path for file in listing.files} - {file.path for file in files}),
        table_version=listing.table_version,
        column_mapping=listing.column_mapping,
    )
    if class_names and selection.label:
        index = replace(index, schema=with_class_names(index.schema, selection.label, class_names))
    return IndexedTable(with_weights(storage, index), listing, schemas, selection.label, labels, label_counts)


def _scan_files(
    threads: Callable[[], int],
    sources: dict[int, ParquetSource],
    partitions: dict[str, pa.Array],
    defaults: dict[str, pa.Array],
    query: Query,
    listing: Listing,
    without: Mapping[str, np.ndarray],
) -> pa.Table:
    """Join the files' scans, adding a `file` column that counts them from 0. `sources` is keyed by listing offset."""

    def scan_one(number: int) -> pa.Table:
        with closing(sources[number]) as source:
            partition = {key: values[number] for key, values in partitions.items()}
            partition |= {name: values[number] for name, values in defaults.items() if values[number].is_valid}
            path, none = source.file.path, np.empty(0, np.int64)
            left_out = np.sort(np.concatenate([listing.deleted_rows.get(path, none), without.get(path, none)]))
            return scan_file(source, listing.origin(path)[1], partition, query, left_out)

    scans = in_parallel(threads, scan_one, sources)
    file_of_group = np.repeat(np.arange(len(scans)), [len(scan) for scan in scans])
    return pa.concat_tables(scans).append_column("file", pa.array(file_of_group))


def _strata(groups: pa.Table, files: list[DataFile], num_labels: int, label_counts: GroupCounts) -> np.ndarray:
    """Return a number for each row group, which is equal where the folder and the commonest label are."""
    folders = np.unique([file.path.rpartition("/")[0] for file in files], return_inverse=True)[1]
    commonest = [offsets[counts.argmax()] if len(counts) else 0 for offsets, counts in label_counts]
    return folders[groups["file"].to_numpy()] * (num_labels + 1) + (commonest or 0)


def _prune(listing: Listing, selection: Selection) -> list[int]:
    """Return the offsets of the listed files whose partition keys allow a passing row. Raises if none does."""
    if not selection.filter or not listing.files:
        return list(range(len(listing.files)))
    keys = pa.table({"": pa.nulls(len(listing.files)), **listing.partitions})
    unpruned = np.flatnonzero(selection.filter.possible(keys)).tolist()
    if not unpruned:
        hints = [
            f" {key} is one of: {', '.join(map(str, keys[key].unique().sort()[:12].to_pylist()))}."
            for key in selection.filter.columns
            if key in listing.partitions
        ]
        raise HeadraceError(
            f"{selection.filter.label} matches no partition of {selection.quoted_path}.{''.join(hints)}"
        )
    return unpruned


def _in_reading_order(listing: Listing, numbers: list[int]) -> list[int]:
    keys = file_order.sort_keys([file.path for file in listing.files])
    return sorted(numbers, key=lambda number: (listing.origin(listing.files[number].path)[0], keys[number]))


def _no_files_message(listing: Listing, selection: Selection) -> str:
    reasons = "; ".join(f"{count} {reason}" for reason, count in Counter(listing.ignored.values()).items())
    ignored = f" (ignored: {reasons})" if reasons else ""
    way_out = "Point it at a parquet table, or make one with `headrace pack`."
    if NOT_IN_VERSION in listing.ignored.values():
        way_out = "The log of a Delta or Iceberg table says which files count. Give the table, or another data.version."
    return f"{selection.quoted_path} holds no parquet file{ignored}. {way_out}"


def _no_rows_message(selection: Selection, found_rows: int) -> str:
    if not found_rows:
        return f"{selection.quoted_path} is an empty table: its files hold no rows. Point it at one that has some."
    settings = selection.filter.label if selection.filter else ""
    if selection.share != (0, 1):
        settings += " with data.val_fraction" if settings else "data.val_fraction"
    if not settings:
        return f"All {found_rows:,} rows in the files of {selection.quoted_path} have been deleted."
    return f"{settings} leaves none of the {found_rows:,} rows of {selection.quoted_path}. Loosen it."


def _count_labels(groups: pa.Table, selection: Selection) -> tuple[list[Label | None], GroupCounts]:
    """Return the distinct labels and, for each row group, its labels' offsets in that list and their counts."""
    if not selection.label:
        return [], []
    values = pc.list_flatten(groups["labels"])
    distinct = values.unique()
    try:
        labels = read_labels(distinct, selection.classes, minus_one_is_null=selection.minus_one_is_null)
    except (ValueError, TypeError, OverflowError) as error:
        setting = f"{selection.required[selection.label]}={selection.label}"
        raise HeadraceError(f"{setting} does not hold classes ({error}). Name a column of integers or text.") from None
    edges = np.cumsum(pc.list_value_length(groups["labels"]).to_numpy())[:-1]
    offsets = np.split(pc.index_in(values, distinct).to_numpy(), edges)
    return labels, list(zip(offsets, np.split(pc.list_flatten(groups["counts"]).to_numpy(), edges), strict=True))
