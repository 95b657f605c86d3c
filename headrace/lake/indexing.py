"""Builds a table's index: lists and prunes its files, reads their footers, settles the types and scans the rows."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, starmap

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake import file_order
from headrace.lake.footers import Footers, known_names, settle_types, top_level_names
from headrace.lake.index import GROUPS, Index, Weighting
from headrace.lake.labels import Label, matcher, read_labels, with_class_names
from headrace.lake.listing import NOT_IN_VERSION, NOT_PARQUET, DataFile, Listing, Listings
from headrace.lake.parquet import NotParquet, ParquetFile
from headrace.lake.scan import FileScan, bundles, scan_bundle
from headrace.lake.scanned import Scanned, joined
from headrace.lake.schema import expand_patterns, find_field
from headrace.lake.selection import Selection
from headrace.lake.storage import Storage
from headrace.lake.threads import in_parallel
from headrace.lake.weights import with_weights
from headrace.order.group_counts import GroupCounts

_NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True)
class IndexedTable:
    """An index, and what else was learned while building it."""

    index: Index
    listing: Listing
    schemas: dict[str, pa.Schema]  # each distinct schema, by the first file that has it
    label_column: str | None
    labels: list[Label | None]  # one for each distinct value of that
    label_counts: GroupCounts  # for each indexed group: offsets in `labels`, and how often each occurs
    selection: Selection  # that was asked for


def index_table(storage: Storage, selection: Selection, listings: Listings | None = None) -> IndexedTable:
    """Index the selected rows and columns of a table. Raises if there is no parquet file or no row is kept."""
    asked, listings = selection, listings or Listings(storage)
    listing = listings.of(selection.path, selection.path_setting, selection.version)
    _refuse_stored_keys(storage, listing, selection)
    unpruned = _prune(listing, selection)
    if selection.in_reading_order:
        keys = file_order.sort_keys([file.path for file in listing.files])
        unpruned.sort(key=lambda number: (listing.origin(listing.files[number].path)[0], keys[number]))
    files = {n: ParquetFile(storage, listing.root, listing.files[n], listing.log.column_mapping) for n in unpruned}
    footers = Footers(selection.label)
    threads = partial(footers.most_threads, storage.threads)
    for number, is_parquet in zip(unpruned, in_parallel(threads, footers.add, files.values()), strict=True):
        if not is_parquet:
            listing.ignored[files.pop(number).path] = NOT_PARQUET
    if not files:
        raise HeadraceError(_no_files_message(listing, selection))

    schemas = footers.distinct_schemas(files.values(), listing)
    selection = _made_definite(selection, known_names(listing, schemas), top_level_names(listing, schemas))
    schema = settle_types(selection, listing, schemas)
    footers.check_widening(schema)
    if (class_names := footers.class_names()) is not None:
        selection = replace(selection, minus_one_is_null=True, classes=None)  # its names are matched, not its numbers
    partitions = {key: values.take(list(files)) for key, values in listing.partitions.items() if key in schema.names}
    defaults = _defaults_in_use(listing, {file.url: footers.schemas[file] for file in files.values()}, schema)

    def scan_of(place: int, file: ParquetFile) -> FileScan:
        constants = {key: values[place] for key, values in partitions.items()}
        constants |= {name: values[place] for name, values in defaults.items() if values[place].is_valid}
        left_out = [listing.log.deleted_rows.get(file.url, _NO_ROWS), selection.without.get(file.path, _NO_ROWS)]
        name = listing.origin(file.path)[1]
        return FileScan(file, selection, schema, name, constants, np.sort(np.concatenate(left_out)))

    def pieces(bundle: list[FileScan]) -> int:
        return sum(max(1, footers.num_groups[scan.file]) for scan in bundle)

    scan = joined(in_parallel(threads, scan_bundle, bundles(starmap(scan_of, enumerate(files.values()))), pieces))
    if not scan.groups.num_rows:
        raise HeadraceError(_no_rows_message(selection, scan.found_rows))

    indexed = [listing.files[number] for number in files]
    labels, label_counts = _labels(scan, selection), scan.label_counts
    groups = scan.groups.append_column("file", [np.repeat(np.arange(len(files)), scan.groups_by_file)])
    groups = groups.append_column("stratum", [_strata(groups, indexed, len(labels), label_counts)])
    with_nulls = scan.with_nulls - {selection.weight}  # `with_weights` refuses any among the kept rows
    schema = pa.schema([field.with_nullable(field.name in with_nulls) for field in schema])
    balanced = selection.label if selection.balance else None
    weighting = Weighting(selection.weight, balanced, selection.classes, selection.minus_one_is_null)
    index = Index(
        root=listing.root,
        files=indexed,
        partitions=partitions,
        defaults=defaults,
        groups=groups.select(GROUPS.names).cast(GROUPS).combine_chunks(),
        schema=with_class_names(schema, selection.label, class_names) if class_names and selection.label else schema,
        share=None if selection.share_key or selection.share == (0, 1) else selection.share,
        weighting=weighting if weighting.column or weighting.label else None,
        found_rows=scan.found_rows,
        pruned_files=len(listing.files) - len(unpruned),
        other_files=sorted(file.path for number, file in enumerate(listing.files) if number not in files),
        table_version=listing.log.number,
        column_mapping=listing.log.column_mapping,
    ).only(selection.needed)
    return IndexedTable(with_weights(storage, index), listing, schemas, selection.label, labels, label_counts, asked)


def with_labels(
    table: IndexedTable, column: str, counts: Sequence[Mapping[Label | None, int]], classes: Sequence[Label] | None
) -> IndexedTable:
    """Return the table with labels that no stored column holds, given how often each occurs in each row group."""
    offsets = {label: offset for offset, label in enumerate(dict.fromkeys(label for own in counts for label in own))}
    by_group = GroupCounts.of(
        list(map(len, counts)),
        np.fromiter(map(offsets.get, chain.from_iterable(counts)), np.int64),
        np.fromiter((rows for own in counts for rows in own.values()), np.int64),
    )
    groups, place = table.index.groups, GROUPS.get_field_index("stratum")
    groups = groups.set_column(place, GROUPS.field(place), [_strata(groups, table.index.files, len(offsets), by_group)])
    labels = list(map(matcher(classes), offsets) if classes else offsets)
    return replace(
        table, index=replace(table.index, groups=groups), label_column=column, labels=labels, label_counts=by_group
    )


def _made_definite(selection: Selection, columns: list[str], top_level: list[str]) -> Selection:
    """Return the selection with just the columns that are read from this table, each by its name."""
    optional = list(top_level) if selection.for_prepare else []
    optional += expand_patterns(selection.optional, columns, selection.never_matched, top_level)
    optional += [name for name in selection.if_present if name in columns]
    share_key = selection.share_key if selection.share != (0, 1) else None
    return replace(selection, optional=tuple(dict.fromkeys(optional)), share_key=share_key)


def _defaults_in_use(listing: Listing, stored: dict[str, pa.Schema], wanted: pa.Schema) -> dict[str, pa.Array]:
    """Return the log's value for each wanted column that some of these files lack, with null for the other files."""
    defaults: dict[str, list[pa.Scalar | None]] = defaultdict(lambda: [None] * len(stored))
    for place, (url, schema) in enumerate(stored.items()):
        for name, value in listing.log.defaults.get(url, {}).items():
            if wanted.get_field_index(name) >= 0 and not find_field(schema, name):
                defaults[name][place] = value.cast(wanted.field(name).type)
    return {name: pa.array(values, wanted.field(name).type) for name, values in defaults.items()}


def _refuse_stored_keys(storage: Storage, listing: Listing, selection: Selection) -> None:
    """Raise if a selected column is a partition key of some files only, and others store it. It would read as null."""
    if listing.log.number is not None:
        return
    selected = {*selection.required, selection.share_key, *(selection.filter.columns if selection.filter else ())}
    selected.update(expand_patterns(selection.optional, list(listing.partitions), selection.never_matched))
    for key in [key for key in listing.partitions if key in selected or selection.for_prepare]:
        for number in np.flatnonzero(listing.partitions[key].is_null()):
            file = ParquetFile(storage, listing.root, listing.files[number], listing.log.column_mapping)
            with suppress(NotParquet):
                if f"/{key}=" not in file.url and find_field(file.open().schema, key):
                    raise HeadraceError(
                        f"{key} is a partition key of some files of {selection.quoted_path}, but a column stored in "
                        f"{file.path}. Leave one kind out with a glob, or make each kind one of data.parquets."
                    )


def _strata(groups: pa.Table, files: list[DataFile], num_labels: int, label_counts: GroupCounts) -> np.ndarray:
    """Return a number for each row group, which is equal where the folder and the commonest label are."""
    folders = np.unique([file.path.rpartition("/")[0] for file in files], return_inverse=True)[1]
    return folders[groups["file"].to_numpy()] * (num_labels + 1) + (label_counts.commonest() if label_counts else 0)


def _prune(listing: Listing, selection: Selection) -> list[int]:
    """Return the offsets of the listed files whose partition keys allow a passing row. Raises if none does."""
    if not (condition := selection.filter) or not listing.files:
        return list(range(len(listing.files)))
    keys = pa.table({"": pa.nulls(len(listing.files)), **listing.partitions})
    unpruned = np.flatnonzero(condition.may_pass(keys)).tolist()
    if not unpruned:
        hints = [
            f" {key} is one of: {', '.join(map(str, keys[key].unique().sort()[:12].to_pylist()))}."
            for key in condition.columns
            if key in listing.partitions
        ]
        raise HeadraceError(f"{condition.label} matches no partition of {selection.quoted_path}.{''.join(hints)}")
    return unpruned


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


def _labels(scan: Scanned, selection: Selection) -> list[Label | None]:
    """Return the label that each distinct value of the label column stands for."""
    if not selection.label:
        return []
    try:
        return read_labels(scan.labels, selection.classes, minus_one_is_null=selection.minus_one_is_null)
    except (ValueError, TypeError, OverflowError) as error:
        setting = f"{selection.required[selection.label]}={selection.label}"
        raise HeadraceError(f"{setting} does not hold classes ({error}). Name a column of integers or text.") from None
