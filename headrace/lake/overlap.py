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


class KeptRows:
    """The stored rows that any of some indexes keep. A file is recognised under another root, and through a link."""

    def __init__(self, indexes: Iterable[Index]) -> None:
        self._alike: dict[tuple[int, str], list[tuple[Index, int]]] = defaultdict(list)  # files, by size and version
        self._keepers: dict[tuple[int, str], dict[str, list[tuple[Index, int]]]] = {}  # those again, by location
        self._rows: dict[tuple[int, str, str], np.ndarray] = {}  # only of the files that several indexes have
        for index in indexes:
            for file, (_, size, version) in enumerate(index.files):
                self._alike[size, version].append((index, file))

    def shared_with(self, index: Index, apart: Index | None = None) -> dict[str, np.ndarray]:
        """Return the rows of `index` that are among these: their numbers, by the path of their file.

        `apart` is one of the indexes that is known to share none, so that its rows need not be listed.
        """
        shared = {}
        for file, (path, size, version) in enumerate(index.files):
            if (size, version) not in self._alike:
                continue
            location = _location(index, file)
            keepers = self._by_location(size, version).get(location, [])
            if any(keeper is not apart for keeper, _ in keepers):
                if (theirs := self._rows.get((size, version, location))) is None:
                    theirs = np.concatenate([stored_rows(*own) for own in keepers])
                    if len(keepers) > 1:
                        self._rows[size, version, location] = theirs
                ours = stored_rows(index, file)
                shared[path] = ours[np.isin(ours, theirs)]
        return {path: rows for path, rows in shared.items() if len(rows)}

    def _by_location(self, size: int, version: str) -> dict[str, list[tuple[Index, int]]]:
        if (size, version) not in self._keepers:
            keepers = self._keepers[size, version] = {}
            for own in self._alike[size, version]:
                keepers.setdefault(_location(*own), []).append(own)
        return self._keepers[size, version]


def shared_rows(index: Index, others: Iterable[Index]) -> dict[str, np.ndarray]:
    """Return the rows of `index` that any of the others keeps too: their numbers, by the path of their file."""
    return KeptRows(others).shared_with(index)
