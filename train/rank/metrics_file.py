"""A run's `metrics.jsonl`: the scalars that the dashboards get, with a JSON object on each line."""

import json
import math
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from train.events import Progress
from train.state.run_dir import RunDir

VERSION = 1
NAME = "metrics.jsonl"
_SECONDS_APART = 10  # for the lines of training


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


def _line(step: int, scalars: dict[str, float]) -> str:
    finite = {name: value if math.isfinite(value) else None for name, value in scalars.items()}
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return json.dumps({"version": VERSION, "time": now, "step": step, **finite}) + "\n"


class MetricsFile:
    """Grows line by line in a local `folder`. It begins with the run's lines up to `step`, that of its checkpoint."""

    def __init__(self, run: RunDir, step: int, folder: Path) -> None:
        self._path, self._held_back, self._due_at = folder / NAME, "", 0.0
        self._latest_progress: Progress | None = None
        self._written_progress: Progress | None = None
        earlier = [json.dumps(record) + "\n" for record in read_metrics(run) if 0 < record["step"] <= step]
        run.storage.write(str(self._path), "".join(earlier).encode())

    def add_progress(self, event: Progress, scalars: dict[str, float]) -> None:
        """Writes a line if one is due, and otherwise holds it for `flush`. Its speeds cover the time since the last."""
        self._held_back = _line(event.step, scalars | speeds(self._written_progress, event))
        self._latest_progress = event
        if time.monotonic() > self._due_at:
            self.flush()

    def add(self, step: int, scalars: dict[str, float]) -> None:
        self._held_back += _line(step, scalars)
        self.flush()

    def flush(self) -> None:
        line, self._held_back, self._due_at = self._held_back, "", time.monotonic() + _SECONDS_APART
        self._written_progress = self._latest_progress
        with self._path.open("a") as file:
            file.write(line)
