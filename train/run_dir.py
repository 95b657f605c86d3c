"""A run's folder: what it assumed, what it found bad, and what it produced."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock

from pipelines.core.errors import HeadraceError
from pipelines.core.ledger import Fault
from pipelines.lake.index import Index
from pipelines.lake.storage import Storage, scheme, shown
from pipelines.tables import Tables
from train.settings import RunSettings

VERSION = 1
_SPLITS = ("training", "validation")


class RunDir:
    def __init__(self, settings: RunSettings) -> None:
        fresh = Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}").absolute()
        self.url = settings.run.dir or str(fresh)
        self.storage = Storage(settings.storage, settings.cache)
        self._accept_changed_code = settings.run.accept_changed_code

    def __str__(self) -> str:
        return shown(self.url)

    def read(self, name: str) -> bytes | None:
        try:
            return self.storage.read(f"{self.url}/{name}")
        except FileNotFoundError:
            return None

    def write_json(self, name: str, value: Any) -> None:
        strict = json.loads(json.dumps(value), parse_constant=lambda _: None)  # JSON has no NaN
        self.storage.write(f"{self.url}/{name}", json.dumps(strict, indent=2).encode() + b"\n")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second run out of a folder on disk. The lock dies with its process."""
        if scheme(self.url) != "file":
            yield
            return
        try:
            Path(self.url).mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(f"{self.url}/.lock").acquire(timeout=2)
        except filelock.Timeout:
            raise HeadraceError(f"run.dir={self} is in use by another run. Wait for it, or give another.") from None
        except OSError as error:
            raise HeadraceError(f"run.dir={self} cannot be written: {error}. Give another.") from None
        with lock:
            yield

    def has_checkpoint(self) -> bool:
        """Until it has one, a run has nothing to lose, and may start over with any settings."""
        try:
            return any(name.endswith(".pt") for name in self.storage.walk(f"{self.url}/checkpoints"))
        except FileNotFoundError:
            raise HeadraceError(f"run.dir={self} is in a bucket that does not exist. Create it first.") from None

    def record(self) -> dict[str, Any] | None:
        """What `begin` saved, or None for a folder that holds no run."""
        content = self.read("run.json")
        if content is None:
            return None
        try:
            record = json.loads(content)
            version = record["version"]
        except (ValueError, KeyError, TypeError):
            raise HeadraceError(f"{self}/run.json is not a Headrace run's. Give another run.dir.") from None
        if version != VERSION:
            raise HeadraceError(f"run.dir={self} has format version {version}; upgrade Headrace to open it.")
        return record

    def refuse_if_training_run(self) -> None:
        if self.record():
            raise HeadraceError(f"run.dir={self} holds a training run, whose reports would be lost. Give another.")

    def begin(self, tables: Tables, recipe: dict[str, Any]) -> None:
        """`run.json` is written last: a folder holds a run only once it is there."""
        self.storage.remove(f"{self.url}/bad_rows.jsonl")
        for name, index in zip(_SPLITS, tables.indexes, strict=False):
            self.storage.write(f"{self.url}/index/{name}.npz", index.save())
        splits = _SPLITS[: len(tables.indexes)]
        self.write_json("run.json", {"version": VERSION, "recipe": recipe, "splits": splits, "classes": tables.classes})

    def tables(self, record: dict[str, Any]) -> Tables:
        saved = [self.read(f"index/{name}.npz") for name in record["splits"]]
        if not all(saved):
            raise HeadraceError(
                f"Cannot resume {self}: its index folder is missing. Restore it, or give a new run.dir."
            )
        return Tables([Index.load(content) for content in saved if content], record["classes"], [])

    def check_recipe(self, record: dict[str, Any], recipe: dict[str, Any]) -> None:
        """Settings that the run did not record did not exist when it began, or do not apply to it."""
        before, now = record["recipe"], json.loads(json.dumps(recipe))
        changed = [name for name in now if name in before and before[name] != now[name]]
        if self._accept_changed_code:
            changed = [name for name in changed if not name.startswith("the code of")]
        if not changed:
            return
        lines = [
            f"  {name} changed (run.accept_changed_code=true accepts that)"
            if name.startswith("the code of")
            else f"  {name} was {json.dumps(before[name])}, and is now {json.dumps(now[name])}"
            for name in changed
        ]
        raise HeadraceError(
            "\n".join([f"Cannot resume {self} with other settings:", *lines, "Restore them, or give a new run.dir."])
        )

    def save_settings(self, settings: RunSettings) -> None:
        self.storage.write(f"{self.url}/config.yaml", settings.as_yaml().encode())

    def bad_rows(self) -> list[Fault]:
        lines = [json.loads(line) for line in (self.read("bad_rows.jsonl") or b"").splitlines()]
        return [Fault(**line) for line in lines]

    def save_bad_rows(self, faults: list[Fault]) -> None:
        report = "".join(json.dumps(fault._asdict()) + "\n" for fault in faults)
        self.storage.write(f"{self.url}/bad_rows.jsonl", report.encode())
