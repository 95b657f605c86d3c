"""An objective that notes the rows of every batch that it trains on, on whichever rank."""

import json
from pathlib import Path

from train.objectives.text import TextClassifier


class NotesRows(TextClassifier):
    def __init__(self, model, facts, path):
        super().__init__(model, facts)
        self._path = Path(path)

    def loss(self, model, batch):
        if model.training:
            with self._path.open("a") as file:
                file.write(json.dumps(batch["row_id"][batch["valid"]].tolist()) + "\n")
        return super().loss(model, batch)


def noting_rows(path):
    return [f"task.objective._target_={__name__}.NotesRows", f"+task.objective.path={path}"]


def noted_rows(path):
    """A list for each step and rank."""
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
