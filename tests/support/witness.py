"""A classifier that records what it trains on, and that a test can hold at a step."""

import json
import time
import zlib
from contextlib import suppress
from pathlib import Path

import torch
from torch import distributed

from train.objectives.classify import Classifier
from train.objectives.media import ClipClassifier


class Witness(Classifier):
    key = "image"

    def __init__(self, model, facts, folder, ballast=0, pause=0):
        super().__init__(model, facts)
        self._folder, self._ballast, self._pause = Path(folder), ballast, pause

    def build_model(self):
        """Its count of steps is saved with the weights, so it shows a step that was lost or trained on twice."""
        self._model = super().build_model()
        self._model.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self._model.register_buffer("ballast", torch.zeros(self._ballast))
        return self._model

    def loss(self, model, batch):
        step, rank = int(self._model.steps), distributed.get_rank() if distributed.is_initialized() else 0
        while self._is_held(step, rank):
            (self._folder / f"held-{step}").touch()
            time.sleep(0.05)
        time.sleep(0 if (self._folder / "hurry").exists() else self._pause)
        rows = [[int(i), zlib.crc32(own.numpy())] for i, own in zip(batch["row_id"], batch[self.key], strict=True)]
        with (self._folder / "seen.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, "rank": rank, "rows": rows}) + "\n")
        self._model.steps += 1
        return super().loss(model, batch)

    def _is_held(self, step, rank):
        with suppress(FileNotFoundError, ValueError):
            hold = json.loads((self._folder / "hold").read_text())
            return step == hold["step"] and hold["rank"] in (None, rank)
        return False


class ClipWitness(Witness, ClipClassifier):
    key = "video"
