"""Saves and finds a run's checkpoints: plain tensors and numbers, written atomically.

Torch is imported only to read or write a file, so that a mistake in the settings shows before that wait.
"""

import io
import logging
import re
import zipfile
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from headrace import migrate
from headrace.errors import Damaged, HeadraceError, first_line
from headrace.lake.storage import Storage
from headrace.urls import redact_url
from train.state.run_dir import RunDir

if TYPE_CHECKING:
    import torch

log = logging.getLogger("headrace")

VERSION = 1
_FOLDER_ATTRIBUTE = 0x10  # of a zip's member; Torch would skip such a one, and leave its tensor unset
_STATE = {"step", "model", "optimizer", "validated", "best", "counts", "gradients", "scaler", "scheduler"}
_CHECKPOINT_NAME = re.compile(r"step-(\d+)\.pt")
_KEPT_CHECKPOINTS = 2  # older checkpoints are removed


def save_tensors(storage: Storage, url: str, content: dict[str, Any]) -> None:
    import torch

    buffer = io.BytesIO()
    torch.serialization.set_crc32_options(True)  # whatever the user's code has set
    torch.save({"version": VERSION, **content}, buffer)
    storage.write(url, buffer.getbuffer())


def save_model(run: RunDir, name: str, weights: dict[str, "torch.Tensor"], description: dict[str, Any]) -> None:
    save_tensors(run.storage, f"{run.url}/{name}", {"model": weights, **description})


def _verify(content: io.BytesIO) -> None:
    """Checks each tensor against its checksum in the zip archive, which `torch.load` does not do."""
    if content.read(2) == b"PK":
        archive = zipfile.ZipFile(content)
        members = archive.infolist()
        damaged = [member.filename for member in members if member.external_attr & _FOLDER_ATTRIBUTE]
        if not damaged and any(member.CRC for member in members):  # other programs may save without checksums
            damaged = list(filter(None, [archive.testzip()]))
        if damaged:
            raise ValueError(f"{min(damaged)} fails its checksum")
    content.seek(0)


def load_tensors(storage: Storage, url: str, *, way_out: str) -> dict[str, Any]:
    """Loads a file of `save_tensors` onto the CPU, running no code from it.

    `way_out` is the advice that ends the error message if the file is damaged or is not Headrace's.
    """
    import torch

    content = io.BytesIO(storage.read(url))
    try:
        _verify(content)
        loaded = torch.load(content, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise
        cause = first_line(error)[:120] if content.getbuffer()[:2] == b"PK" else "it does not begin as Torch's files do"
        raise Damaged(f"{url} is damaged ({cause}). {way_out}".strip()) from None
    if not isinstance(loaded, dict):
        raise HeadraceError(redact_url(f"{url} is not a file of Headrace's. {way_out}"))
    if loaded.get("version", VERSION) != VERSION:
        raise HeadraceError(redact_url(f"{url} has format version {loaded['version']}; upgrade Headrace to read it."))
    return loaded


def check_best(run: RunDir, state: dict[str, Any]) -> None:
    """Warns if the checkpoint `state` records a best epoch, but its `best.pt` is gone or damaged."""
    if not state["best"]:
        return
    way_out = "Only a better epoch will write it again."
    try:
        load_tensors(run.storage, f"{run.url}/best.pt", way_out=way_out)
    except FileNotFoundError:
        log.warning(f"{run}/best.pt is missing. {way_out}")
    except Damaged as error:
        log.warning(error)


def _oldest_first(names: Iterable[str]) -> list[str]:
    """Those of the names that are checkpoints'."""
    steps = {name: int(match[1]) for name in names if (match := _CHECKPOINT_NAME.fullmatch(name))}
    return sorted(steps, key=steps.__getitem__)


class Checkpoints:
    """A run's `checkpoints` folder. Each file is named after its `step`, the number of batches trained on."""

    def __init__(self, storage: Storage, run_dir: str) -> None:
        self._storage, self._folder = storage, f"{run_dir}/checkpoints"

    def _url(self, step: int) -> str:
        return f"{self._folder}/step-{step:09d}.pt"

    def latest(self) -> dict[str, Any] | None:
        """Loads the newest sound checkpoint, and sets aside any damaged ones after it. Raises if all are damaged."""
        damaged: dict[str, Damaged] = {}
        for name in reversed(_oldest_first(self._storage.walk(self._folder))):
            try:
                state = self._load(f"{self._folder}/{name}", way_out="")
            except Damaged as error:
                damaged[f"{self._folder}/{name}"] = error
                continue
            for url, cause in damaged.items():
                log.warning(f"{cause} Going back to step {state['step']}, and keeping that file as {url}.damaged")
                self._storage.write(f"{url}.damaged", self._storage.read(url))
                self._storage.remove(url)
            return state
        if damaged:
            way_out = "No sound checkpoint is left. Restore one, or give a new run.dir."
            raise Damaged("\n".join([*map(str, damaged.values()), way_out]))
        return None

    def _load(self, url: str, *, way_out: str) -> dict[str, Any]:
        state = load_tensors(self._storage, url, way_out=way_out)
        if not state.keys() >= _STATE or url != self._url(state["step"]):
            raise Damaged(f"{url} is not the checkpoint of that step. {way_out}".strip())
        return migrate.checkpoint(state)

    def at(self, step: int) -> dict[str, Any]:
        """Loads the checkpoint of this step.

        Ranks load the one that the driver chose, not the latest, which the ranks of a killed driver may have written
        since.
        """
        return self._load(self._url(step), way_out="Run the command again.")

    def save(self, state: dict[str, Any]) -> None:
        """Writes a checkpoint, and removes all but the latest few."""
        save_tensors(self._storage, self._url(state["step"]), state)
        names = list(self._storage.walk(self._folder))
        drafts = [name for name in names if name.startswith(".step-")]  # left by a kill during a write
        for name in _oldest_first(names)[:-_KEPT_CHECKPOINTS] + drafts:
            self._storage.remove(f"{self._folder}/{name}")
