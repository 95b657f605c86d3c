"""A run's `metrics.jsonl`: the scalars that the dashboards get, with a JSON object on each line."""

import json
import math
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from headrace.urls import scheme
from train.events import Progress
from train.state.run_dir import RunDir

VERSION = 1
_NAME = "metrics.jsonl"
_SECONDS_APART = 10  # for the lines of training


def read_metrics(run: RunDir) -> list[dict[str, Any]]:
    """Returns the file's records, without any line that a kill has cut short."""
    records = []
    for line in (run.read(_NAME) or b"").splitlines():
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


class MetricsFile:
    """Goes on from `step`, so what was written after that checkpoint is dropped.

    A file on disk grows line by line. One on other storage is written whole, by `flush`.
    """

    def __init__(self, run: RunDir, step: int) -> None:
        self._run, self._url, self._is_on_disk = run, f"{run.url}/{_NAME}", scheme(run.url) == "file"
        self._lines = [json.dumps(record) + "\n" for record in read_metrics(run) if 0 < record["step"] <= step]
        self._held_back, self._due_at = "", 0.0
        self._latest_progress: Progress | None = None
        self._written_progress: Progress | None = None
        self._write_whole()

    def add_progress(self, event: Progress, scalars: dict[str, float]) -> None:
        """Writes a line if one is due, and otherwise holds it for `flush`. Its speeds cover the time since the last."""
        self._hold_back(event.step, scalars | speeds(self._written_progress, event))
        self._latest_progress = event
        if time.monotonic() > self._due_at:
            self._append()

    def add(self, step: int, scalars: dict[str, float]) -> None:
        self._append()
        self._hold_back(step, scalars)
        self.flush()

    def _hold_back(self, step: int, scalars: dict[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in scalars.items()}
        record = {"version": VERSION, "time": datetime.now(UTC).isoformat(timespec="seconds"), "step": step, **finite}
        self._held_back = json.dumps(record) + "\n"

    def flush(self) -> None:
        self._append()
        if not self._is_on_disk:
            self._write_whole()

    def _append(self) -> None:
        line, self._held_back, self._due_at = self._held_back, "", time.monotonic() + _SECONDS_APART
        self._written_progress = self._latest_progress
        if self._is_on_disk:
            with open(self._url, "a") as file:  # noqa: PTH123
                file.write(line)
        else:
            self._lines.append(line)

    def _write_whole(self) -> None:
        self._run.storage.write(self._url, "".join(self._lines).encode())
