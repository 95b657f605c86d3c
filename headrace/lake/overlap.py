"""Finds the stored rows that several indexes share, so that training can leave out those of validation."""

import os
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from headrace.lake.index import Index
from headrace.urls import scheme


def stored_rows(index: Index, file: int) -> np.ndarray:
    """Return the numbers, within one of the index's files, of the rows that it keeps."""
    groups = range(*np.searchsorted(index.column("file"), [file, file + 1]))
    return np.concatenate([np.empty(0, np.int64), *map(index.row_numbers, groups)])


def _location(index: Index, file: int) -> str:
    url = index.url(file)
    return os.path.realpath(url) if scheme(url) == "file" else url


def shared_rows(index: Index, others: Iterable[Index]) -> dict[str, np.ndarray]:
    """Return the rows of `index` that any of the others keeps too: their numbers, by the path of their file.

    A file is recognised under another root, and through a link.
    """
    alike = defaultdict(list)
    for other in others:
        for file, (_, size, version) in enumerate(other.files):
            alike[size, version].append((other, file))
    shared = {}
    for file, (path, size, version) in enumerate(index.files):
        if theirs := [stored_rows(*own) for own in alike[size, version] if _location(*own) == _location(index, file)]:
            ours = stored_rows(index, file)
            shared[path] = ours[np.isin(ours, np.concatenate(theirs))]
    return {path: rows for path, rows in shared.items() if len(rows)}
