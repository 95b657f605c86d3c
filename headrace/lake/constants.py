"""The columns whose value for a whole file comes from its path or its table's log."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.listing import Listing
from headrace.lake.parquet import NotParquet, ParquetSource
from headrace.lake.schema import expand_patterns, find_field
from headrace.lake.selection import Selection
from headrace.lake.storage import Storage
from headrace.urls import url_under


def defaults_in_use(listing: Listing, stored: Mapping[int, pa.Schema], wanted: pa.Schema) -> dict[str, pa.Array]:
    """Return the log's value for each wanted column that some file lacks, with null for all other listed files.

    `stored` has the schemas of the files that are read, by their offsets in the listing.
    """
    defaults: dict[str, list[pa.Scalar | None]] = {}
    for number, schema in stored.items():
        for name, value in listing.defaults.get(listing.files[number].path, {}).items():
            if wanted.get_field_index(name) >= 0 and not find_field(schema, name):
                if name not in defaults:
                    defaults[name] = [None] * len(listing.files)
                defaults[name][number] = value.cast(wanted.field(name).type)
    return {name: pa.array(values, wanted.field(name).type) for name, values in defaults.items()}


def missed_default(storage: Storage, index: Index, listing: Listing) -> str | None:
    """Return a column that a saved index reads as null in some file, although the log has a value for it."""

    def missed(number: int) -> str | None:
        file = index.files[number]
        names = (listing.defaults[file.path].keys() & index.schema.names) - index.constants(number).keys()
        with closing(ParquetSource(storage, index.root, file, index.column_mapping)) as source:
            return next((name for name in names if not find_field(source.open().schema, name)), None)

    with ThreadPoolExecutor(storage.threads) as pool:
        numbers = [number for number, file in enumerate(index.files) if file.path in listing.defaults]
        return next(filter(None, pool.map(missed, numbers)), None)


def refuse_stored_keys(storage: Storage, listing: Listing, selection: Selection) -> None:
    """Raise if a selected column is a partition key of some files only, and others store it. It would read as null."""
    if listing.table_version is not None:
        return
    selected = {*selection.required, selection.share_key, *(selection.filter.columns if selection.filter else ())}
    selected.update(expand_patterns(selection.optional, list(listing.partitions), selection.never_matched))
    for key in [key for key in listing.partitions if key in selected]:
        for number in np.flatnonzero(listing.partitions[key].is_null()):
            file = listing.files[number]
            if f"/{key}=" in url_under(listing.root, file.path):
                continue
            source = ParquetSource(storage, listing.root, file, listing.column_mapping)
            with suppress(NotParquet), closing(source.open()):
                if find_field(source.schema, key):
                    raise HeadraceError(
                        f"{key} is a partition key of some files of {selection.quoted_path}, but a column stored in "
                        f"{file.path}. Leave one kind out with a glob, or make each kind one of data.sources."
                    )
