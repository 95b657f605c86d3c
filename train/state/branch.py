"""Starts a run from another run's checkpoint, as `run.from_checkpoint` asks. That other run is only read."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headrace.config.training_settings import RunSettings
from headrace.errors import Damaged, HeadraceError
from headrace.urls import redact_url
from train.state.checkpoints import Checkpoints, load_tensors
from train.state.metrics_file import NAME, lines_up_to
from train.state.run_dir import ORIGIN, RunDir

log = logging.getLogger("headrace")

_CHECKPOINT = re.compile(r"(.+)/checkpoints/step-(\d+)\.pt")


@dataclass(frozen=True)
class Branch:
    """The run that a new one goes on from, and the step at which they part."""

    source: RunDir
    step: int

    def checkpoint(self) -> dict[str, Any]:
        checkpoints = Checkpoints(self.source.storage, self.source.url)
        if not self.source.record():
            raise HeadraceError(f"run.from_checkpoint needs the run around it, but {self.source} has no run.json.")
        if self.step not in (steps := checkpoints.steps()):
            raise HeadraceError(
                f"run.from_checkpoint: {self.source} has no checkpoint of step {self.step}. It has those of "
                f"{', '.join(map(str, steps)) or 'no step'}; train.keep_checkpoints decides how many a run keeps."
            )
        return checkpoints.at(self.step, way_out="Give another run.from_checkpoint.")

    def copy_to(self, run: RunDir, state: dict[str, Any]) -> dict[str, Any]:
        """Gives `run` all that the source had at the checkpoint `state`, but for that. Returns the one to save."""
        run.copy_beginning(self.source)
        run.write(NAME, lines_up_to(self.source, self.step))
        run.write_json(ORIGIN, {"run": str(self.source), "step": self.step})
        if state["best"] and not self._copy_best(run, state["best"]["step"]):
            log.info(f"{self.source}/best.pt is no longer that of the checkpoint, so the next validation is the best.")
            return state | {"best": None}
        return state

    def _copy_best(self, run: RunDir, step: int) -> bool:
        with suppress(FileNotFoundError, Damaged):
            if load_tensors(run.storage, url := f"{self.source.url}/best.pt", way_out="").get("step") == step:
                run.write("best.pt", run.storage.read(url))
                return True
        return False


def origin(run: RunDir) -> dict[str, Any] | None:
    """The `run` and `step` that a run went on from, if it did."""
    with suppress(ValueError):
        return json.loads(run.read(ORIGIN) or b"")
    return None


def branch_to_make(settings: RunSettings, run: RunDir) -> Branch | None:
    """None unless the run has yet to begin from `run.from_checkpoint`. Raises if it has begun in another way."""
    if not (url := settings.run.from_checkpoint):
        return None
    setting = f"run.from_checkpoint={redact_url(url)}"
    if not (parts := _CHECKPOINT.fullmatch(url)):
        raise HeadraceError(
            f"{setting} must be one of a run's checkpoints/step-N.pt. To take only weights, use model.init_from."
        )
    branch = Branch(RunDir(settings.changed({"run.dir": parts[1]})), int(parts[2]))
    if not run.has_checkpoint():
        return branch
    if origin(run) != {"run": str(branch.source), "step": branch.step}:
        raise HeadraceError(
            f"{setting} would go back over what run.dir={run} has trained. Give a new run.dir, which leaves that run "
            "as it is, or resume it with run.from_checkpoint=null."
        )
    return None
