"""A saved model gives its objective's arguments back, whoever wrote the class."""

from pathlib import Path

from headrace import load_settings
from headrace.lake.storage import Storage
from tests.support.runs import train_here
from train.objectives.classify import Classifier
from train.state.checkpoints import read_model_file
from train.workflows.loading import as_trained


class Mine(Classifier):
    def __init__(self, model, facts, api_key=None, note=None, loss="cross_entropy"):
        super().__init__(model, facts, loss=loss)


def test_an_objective_gets_the_saved_arguments_that_it_takes_and_no_secret_is_saved(table):
    mine = f"task.objective._target_={__name__}.Mine"
    given = ["task.objective.loss=bce", "task.objective.note=hello", "task.objective.api_key=HUSH"]
    train_here("run", f"data.path={table}", "image_size=8", "train.max_steps=1", mine, *given)
    assert b"HUSH" not in Path("run/model.pt").read_bytes()
    for typed, expected in [([mine], {"loss": "bce", "note": "hello"}), ([], {"loss": "bce"})]:
        settings = load_settings([*typed, "model.init_from=run/model.pt"])
        saved = read_model_file(Storage(settings.storage, settings.cache), settings.model.init_from)
        assert as_trained(settings, saved).task.objective == settings.task.objective | expected
