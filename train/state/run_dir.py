"""A run's folder: the recipe and indexes that it began with, its bad rows, and its results."""

import json
import logging
import uuid
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from headrace import migrate
from headrace.batching.bad_rows import BadRowRecord
from headrace.config.training_settings import RunSettings
from headrace.errors import Damaged, HeadraceError
from headrace.lake import folder_lock
from headrace.lake.index import Index
from headrace.lake.privacy import keep_private
from headrace.lake.saved_index import load_index, save_index
from headrace.lake.storage import Storage
from headrace.pipeline.recipe import as_json, without_nan
from headrace.pipeline.timeline import Timeline
from headrace.tables.files_read import files_read
from headrace.tables.indexed import Tables
from headrace.urls import redact_url

log = logging.getLogger("headrace")

VERSION = 1
_STEERED_VERSION = 2  # which earlier releases refuse, since they would resume it without its changes
_FIELDS = {"version": int, "recipe": dict, "splits": list, "classes": list}  # of `run.json`
_CHECKSUM = "checksum"  # of those fields. The first release wrote none
_BAD_ROW = TypeAdapter(BadRowRecord)
_STATE = "index/state.json"
ORIGIN = "origin.json"  # of a run that went on from another's checkpoint
_SPLITS = ("training", "validation")
_WAY_OUT = "Restore it, or give a new run.dir."


def _checksum(record: dict[str, Any]) -> str:
    return sha256(json.dumps(without_nan(record), sort_keys=True).encode()).hexdigest()[:16]


class RunDir:
    """Reads and writes the folder `run.dir`, on any storage. If that is not set, it is a new one under `runs/`."""

    def __init__(self, settings: RunSettings) -> None:
        default = Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}").absolute()
        self.url = settings.run.dir or str(default)
        self.storage = Storage(settings.storage, settings.cache)

    def __str__(self) -> str:
        return redact_url(self.url)

    def read(self, name: str) -> bytes | None:
        """Returns the content of a file in the folder, or None if there is no such file."""
        try:
            return self.storage.read(f"{self.url}/{name}")
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes | memoryview) -> None:
        self.storage.write(f"{self.url}/{name}", content)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(without_nan(value), indent=2).encode() + b"\n")

    def locked(self) -> AbstractContextManager[folder_lock.Check]:
        """Keeps a second run out of the folder. It gives a function that raises if one has taken over all the same."""
        return folder_lock.locked(self.storage, self.url, f"run.dir={self}")

    def keep_private(self, settings: RunSettings, indexes: list[Index]) -> None:
        """Makes what is written from now on no more readable than these splits and the starting weights."""
        weights = settings.model.init_from, settings.run.from_checkpoint
        keep_private(self.storage, self.url, [*weights, *files_read(self.storage, settings, indexes)])

    def has_checkpoint(self) -> bool:
        """Whether there is a checkpoint. A run without one has nothing to lose, and may restart with any settings."""
        try:
            return any(name.endswith(".pt") for name in self.storage.walk(f"{self.url}/checkpoints"))
        except FileNotFoundError:
            raise HeadraceError(f"run.dir={self} is in a bucket that does not exist. Create it first.") from None

    def record(self) -> dict[str, Any] | None:
        """Returns the `run.json` that `begin` saved, or None if the folder holds no run."""
        if (content := self.read("run.json")) is None:
            return None
        try:
            record = json.loads(content)
            version = record["version"]
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{self}/run.json is damaged, or is not a Headrace run's. Give another run.dir.") from None
        if version not in (VERSION, _STEERED_VERSION):
            raise HeadraceError(f"run.dir={self} has format version {version}; upgrade Headrace to open it.")
        checksum, kinds = record.pop(_CHECKSUM, None), {name: type(value) for name, value in record.items()}
        if kinds not in (_FIELDS, _FIELDS | {"field_classes": dict}) or checksum not in (None, _checksum(record)):
            raise Damaged(f"{self}/run.json is damaged, or has been edited. {_WAY_OUT}")
        return record

    def refuse_if_training_run(self) -> None:
        if self.record():
            raise HeadraceError(f"run.dir={self} holds a training run, whose reports would be lost. Give another.")

    def begin(self, timeline: Timeline) -> None:
        """Saves a new run's indexes and recipe. `run.json` comes last, since it marks the folder as holding a run."""
        self._clear()
        indexes = dict(zip(_SPLITS, timeline.tables(timeline.phases[0]).indexes, strict=False))
        for name, index in indexes.items():
            self.write(f"index/{name}.npz", save_index(index))
        recipe = as_json(timeline.recipe)
        record = {"version": VERSION, "recipe": recipe, "splits": [*indexes], "classes": timeline.classes}
        if timeline.field_classes:
            record["field_classes"] = dict(timeline.field_classes)
        self._save_record(record)

    def _save_record(self, record: dict[str, Any]) -> None:
        self.write_json("run.json", record | {_CHECKSUM: _checksum(record)})

    def is_steered(self) -> bool:
        """Whether a change has been recorded. The recipe in `run.json` is still the one that the run began with."""
        return (self.record() or {}).get("version") == _STEERED_VERSION

    def copy_beginning(self, source: "RunDir") -> None:
        """As `begin`, with the recipe, indexes and bad rows of another run."""
        self._clear()
        for name in (*(f"index/{split}.npz" for split in _SPLITS), _STATE, "bad_rows.jsonl", "run.json"):
            if (content := source.read(name)) is not None:
                self.write(name, content)

    def _clear(self) -> None:
        """Removes what a start that reached no checkpoint may have left."""
        for name in ("bad_rows.jsonl", _STATE, ORIGIN):
            self.storage.remove(f"{self.url}/{name}")

    def save_state(self, state: dict[str, Any], *, is_steered: bool) -> None:
        """Saves the pipeline's state, which has every change, and under `data.refresh` the files of every epoch."""
        self.write_json(_STATE, state | {_CHECKSUM: _checksum(state["history"])})
        if is_steered and (record := self.record()) and record["version"] != _STEERED_VERSION:
            self._save_record(record | {"version": _STEERED_VERSION})

    def timeline(self, record: dict[str, Any]) -> Timeline:
        """Loads what `begin` saved, with the later phases that `save_state` has added."""
        recipe = migrate.recipe(record["recipe"])
        if recipe["data.refresh"] or record["version"] == _STEERED_VERSION:
            with suppress(ValueError, LookupError, TypeError):
                state = json.loads(self.read(_STATE) or b"")
                if state[_CHECKSUM] == _checksum(state["history"]):
                    return replace(Timeline.of_state(state, "training"), recipe=recipe)
            raise Damaged(f"{self}/{_STATE} is missing or damaged. {_WAY_OUT}")
        try:
            urls = [f"{self.url}/index/{name}.npz" for name in record["splits"]]
            indexes = [load_index(self.storage.read(url), redact_url(url)) for url in urls]
        except FileNotFoundError:
            raise HeadraceError(f"Cannot resume {self}: its index folder is missing. {_WAY_OUT}") from None
        return Timeline.of(recipe, Tables(indexes, record["classes"], [], record.get("field_classes", {})))

    def bad_rows(self) -> list[BadRowRecord]:
        """Returns the rows of the report. A damaged line is left out, and its row is found again when it is met."""
        lines, bad_rows = (self.read("bad_rows.jsonl") or b"").splitlines(), []
        for line in lines:
            with suppress(ValidationError):
                bad_rows.append(_BAD_ROW.validate_json(line))
        if damaged := len(lines) - len(bad_rows):
            self.save_bad_rows(bad_rows)
            log.warning(f"{self}/bad_rows.jsonl has {damaged:,} damaged line(s), which are left out.")
        return bad_rows

    def save_bad_rows(self, bad_rows: list[BadRowRecord]) -> None:
        self.write("bad_rows.jsonl", "".join(json.dumps(row._asdict()) + "\n" for row in bad_rows).encode())
