"""Saves and finds a run's checkpoints: plain tensors and numbers, written atomically.

Torch is imported only to read or write a file, so that a mistake in the settings shows before that wait.
"""

import io
import logging
import re
import zipfile
from collections.abc import Mapping
from typing import Any, Literal

from headrace import migrate
from headrace.errors import Damaged, HeadraceError, first_line
from headrace.lake.storage import Storage
from headrace.urls import redact_url
from train.state.run_dir import RunDir

log = logging.getLogger("headrace")

VERSION = 1
_FOLDER_ATTRIBUTE = 0x10  # of a zip's member; Torch would skip such a one, and leave its tensor unset
_STATE = {"step", "model", "optimizer", "validated", "best", "counts", "gradients", "scaler", "scheduler"}
_CHECKPOINT_NAME = re.compile(r"step-\d+\.pt")


def save_tensors(storage: Storage, url: str, content: dict[str, Any]) -> None:
    import torch

    buffer = io.BytesIO()
    torch.serialization.set_crc32_options(True)  # whatever the user's code has set
    torch.save({"version": VERSION, **content}, buffer)
    storage.write(url, buffer.getbuffer())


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


def read_model_file(storage: Storage, url: str) -> dict[str, Any]:
    """Loads the file that `model.init_from` names, and checks that it holds a model."""
    way_out = "Give the model.pt or best.pt of a run."
    if not storage.exists(url) or not storage.stat(url):
        raise HeadraceError(redact_url(f"model.init_from={url} is not a file. {way_out}"))
    saved = load_tensors(storage, url, way_out=way_out)
    if not isinstance(saved.get("model"), Mapping):
        raise HeadraceError(redact_url(f"model.init_from={url} holds no `model`. {way_out}"))
    return migrate.model(saved)


def check_best(run: RunDir, state: dict[str, Any]) -> None:
    """Warns if the checkpoint `state` records a best validation, but its `best.pt` is gone or damaged."""
    if not state["best"]:
        return
    way_out = "Only a better validation will write it again."
    try:
        best = load_tensors(run.storage, f"{run.url}/best.pt", way_out=way_out)
        if best.get("step", 0) > state["step"]:
            log.warning(f"{run}/best.pt is from step {best['step']}, which is later than the checkpoint. {way_out}")
    except FileNotFoundError:
        log.warning(f"{run}/best.pt is missing. {way_out}")
    except Damaged as error:
        log.warning(error)


class Checkpoints:
    """A run's `checkpoints` folder. Each file is named after its `step`, so that the names sort by age."""

    def __init__(self, storage: Storage, run_dir: str) -> None:
        self._storage, self._folder = storage, f"{run_dir}/checkpoints"

    def url(self, step: int) -> str:
        return f"{self._folder}/step-{step:09d}.pt"

    def steps(self) -> list[int]:
        """Those that have a checkpoint, in order."""
        return sorted(int(name[5:-3]) for name in filter(_CHECKPOINT_NAME.fullmatch, self._storage.walk(self._folder)))

    def latest(self) -> dict[str, Any] | None:
        """Loads the newest sound checkpoint, and sets aside any damaged ones after it. Raises if all are damaged."""
        damaged: dict[str, Damaged] = {}
        for name in sorted(filter(_CHECKPOINT_NAME.fullmatch, self._storage.walk(self._folder)), reverse=True):
            try:
                state = self._load(url := f"{self._folder}/{name}", way_out="")
            except Damaged as error:
                damaged[url] = error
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
        if not state.keys() >= _STATE or url != self.url(state["step"]):
            raise Damaged(f"{url} is not the checkpoint of that step. {way_out}".strip())
        return migrate.checkpoint(state)

    def at(self, step: int, *, way_out: str = "Run the command again.") -> dict[str, Any]:
        """Loads the checkpoint of this step.

        Ranks load the one that the driver chose, not the latest, which the ranks of a killed driver may have written
        since.
        """
        return self._load(self.url(step), way_out=way_out)

    def save(self, state: dict[str, Any], *, keep: int | Literal["all"]) -> None:
        """Writes a checkpoint, and removes all but the latest `keep`."""
        save_tensors(self._storage, self.url(state["step"]), state)
        names = list(self._storage.walk(self._folder))
        drafts = [name for name in names if name.startswith(".step-")]  # left by a kill during a write
        older = [] if keep == "all" else sorted(filter(_CHECKPOINT_NAME.fullmatch, names))[:-keep]
        for name in older + drafts:
            self._storage.remove(f"{self._folder}/{name}")
