"""A run's `metrics.jsonl`: the scalars that the dashboards get, with a JSON object on each line."""

import json
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from train.events import Progress
from train.state.run_dir import RunDir

VERSION = 1
NAME = "metrics.jsonl"
_SECONDS_APART = 10  # for writes to the file


def read_metrics(run: RunDir) -> list[dict[str, Any]]:
    """Returns the file's records, without any line that a kill has cut short."""
    records = []
    for line in (run.read(NAME) or b"").splitlines():
        with suppress(ValueError, TypeError, KeyError):
            if (record := json.loads(line))["step"] >= 0:
                records.append(record)
    return records


def speeds(before: Progress | None, now: Progress) -> dict[str, float]:
    if not before or not (seconds := now.seconds - before.seconds):
        return {}
    return {
        "speed/samples_per_second": (now.samples - before.samples) / seconds,
        "speed/data_wait": (now.wait_seconds - before.wait_seconds) / seconds,
    }


def _record(step: int, scalars: dict[str, float]) -> dict[str, Any]:
    finite = {name: value if math.isfinite(value) else None for name, value in scalars.items()}
    return {"version": VERSION, "time": datetime.now(UTC).isoformat(timespec="seconds"), "step": step, **finite}


def _lines(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def lines_up_to(run: RunDir, step: int) -> bytes:
    """The file as it was when the checkpoint of this step was saved, with any validation that followed."""
    return _lines(record for record in read_metrics(run) if 0 < record["step"] <= step).encode()


class MetricsFile:
    """Grows line by line in a local `folder`. It begins with the run's lines up to `step`, that of its checkpoint."""

    def __init__(self, run: RunDir, step: int, folder: Path) -> None:
        self._path, self._due_at = folder / NAME, 0.0
        self._held_back: list[dict[str, Any]] = []
        self._latest_progress: Progress | None = None
        self._written_progress: Progress | None = None
        run.storage.write(str(self._path), lines_up_to(run, step))

    def add_step(self, step: int, scalars: dict[str, float]) -> None:
        """Holds a line for `flush`. Its `step` counts the steps done, so the `batch` that gave its loss is one less."""
        self._held_back.append(_record(step, {"batch": step - 1} | scalars))

    def add_progress(self, event: Progress) -> None:
        """Writes the lines so far if that is due. The last gets the speeds of all the time since the previous write."""
        self._latest_progress = event
        if time.monotonic() > self._due_at:
            self.flush()

    def add(self, step: int, scalars: dict[str, float]) -> None:
        self.flush()
        self._held_back.append(_record(step, scalars))
        self.flush()

    def flush(self) -> None:
        records, self._held_back, self._due_at = self._held_back, [], time.monotonic() + _SECONDS_APART
        if records and self._latest_progress:
            records[-1] |= speeds(self._written_progress, self._latest_progress)
        self._written_progress = self._latest_progress
        with self._path.open("a") as file:
            file.write(_lines(records))
