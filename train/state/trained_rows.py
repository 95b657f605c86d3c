"""What a model records of its training rows, so that `evaluate` never takes them for held-out ones.

It holds hashes of the files' names, so a model that is passed on does not give those away.
"""

import json
from hashlib import sha256
from typing import Any

import numpy as np

from headrace.config.pipeline_settings import Data
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.indexing import IndexedTable
from headrace.lake.listing import DataFile
from headrace.lake.overlap import stored_rows
from headrace.lake.saved_index import load_index
from headrace.lake.storage import Storage
from headrace.urls import redact_url, url_under

Record = dict[str, Any]

_MOST_RUNS = 4096  # of a table; each file has at least two


def _hash(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:12]


def _in_place(root: str, file: DataFile) -> str:
    return _hash(redact_url(url_under(root, file.path)), file.size, file.version)


def _as_copy(file: DataFile) -> str:
    return _hash(redact_url(file.path), file.size)


def record(training: Index, val_fraction: float, val_key: str | None) -> Record:
    """How the rows were split, the files that were trained on, and some runs of trained rows in each."""
    tables = []
    for index in training.tables:
        read = np.unique(index.column("file")).tolist()
        most = max(2, _MOST_RUNS // len(read))
        files = [
            [_in_place(index.root, index.files[file]), _as_copy(index.files[file]), _some_runs(index, file, most)]
            for file in read
        ]
        tables.append({"root": _hash(redact_url(index.root)), "files": files})
    return {"val_fraction": val_fraction, "val_key": val_key, "tables": tables}


def of_run(storage: Storage, model_url: str) -> Record | None:
    """The record of a model that has none in it, if it still lies in the folder of its run."""
    folder = model_url.rpartition("/")[0]
    if not all(storage.exists(f"{folder}/{name}") for name in ("run.json", "index/training.npz")):
        return None
    recipe = json.loads(storage.read(f"{folder}/run.json"))["recipe"]
    index = load_index(storage.read(f"{folder}/index/training.npz"), f"{redact_url(folder)}/index/training.npz")
    return record(index, max(value for name, value in recipe.items() if name.endswith(".val_fraction")), None)


def _some_runs(index: Index, file: int, most: int) -> list[list[int]]:
    """The first and last row of some runs of kept rows, from all over the file. A whole file is one run."""
    rows = stored_rows(index, file)
    gaps = np.flatnonzero(np.diff(rows) > 1)
    runs = np.stack([rows[np.r_[0, gaps + 1]], rows[np.r_[gaps, -1]]], axis=1)
    return runs[:: -(-len(runs) // most)].tolist()


def _has_any(rows: np.ndarray, runs: list[list[int]]) -> bool:
    firsts, lasts = np.transpose(runs)
    return bool((np.searchsorted(rows, firsts) < np.searchsorted(rows, lasts, side="right")).any())


def refuse_if_scored(trained: Record, data: Data, scored: IndexedTable) -> None:
    """Raises if the validation rows that `data` chooses from a table may be rows that the model was trained on."""
    if data.val_fraction and data.val_key and data.val_key == trained["val_key"]:
        if data.val_fraction > trained["val_fraction"]:
            raise _overlap(trained, data)
        return
    index, files = scored.index, [file for own in trained["tables"] for file in own["files"]]
    # Another table may have files of the same names and sizes, so only `val_fraction` suggests that this is a copy.
    may_be_copy = data.val_fraction and all(own["root"] != _hash(redact_url(index.root)) for own in trained["tables"])
    originals = {copy: in_place for in_place, copy, _ in files} if may_be_copy else {}
    runs = {in_place: own for in_place, _, own in files}

    def key(file: DataFile) -> str:
        in_place = _in_place(index.root, file)
        return in_place if in_place in runs else originals.get(_as_copy(file), in_place)

    read = {file: key(index.files[file]) for file in np.unique(index.column("file")).tolist()}
    if any(own in runs and _has_any(stored_rows(index, file), runs[own]) for file, own in read.items()):
        raise _overlap(trained, data)
    new = [index.files[file].path for file, own in read.items() if own not in runs]
    present = set(map(key, scored.listing.files))
    is_intact = any(present.issuperset(file[0] for file in own["files"]) for own in trained["tables"])
    if data.val_fraction and new and not is_intact:
        raise HeadraceError(
            f"data.val_fraction chooses rows by their place in their file, but the files that the model was trained on "
            f"have been rewritten or replaced, such as by {new[0]}. So it would score rows that it was trained on. "
            "Give the table as it was then (data.version), or leave data.val_fraction out to score every row. "
            "Train with data.val_key for a split that survives a rewrite."
        )


def _overlap(trained: Record, data: Data) -> HeadraceError:
    setting = "val_fraction" if data.val_fraction else "val_path" if data.val_path else "val_filter"
    key = f" data.val_key={trained['val_key']}" if trained["val_key"] else ""
    how = f"data.val_fraction={trained['val_fraction']}{key}" if trained["val_fraction"] else "settings"
    return HeadraceError(
        f"{data.setting(setting)} chooses rows that the model was trained on. Give the data.path and {how} of its "
        "training. To score rows whether they were trained on or not, choose them with data.path and data.filter alone."
    )
