"""A saved detector or regressor meets other tables, and defaults that differ from those it began with."""

import json
from pathlib import Path

import pytest

from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.tasks.detect import Detect
from tests.support.runs import launch_here, train_here
from tests.support.tables import encode, pixels, write
from train.state.run_dir import RunDir, _checksum
from train.workflows.evaluate import evaluate
from train.workflows.fit import train
from train.workflows.predict import predict

pytestmark = pytest.mark.usefixtures("empty_working_directory")

SMALL = ["image_size=32", "loader.batch_size=4", "train.max_steps=1"]


def table(name, **row):
    columns = {"image": [encode(pixels(n, 32, 32)) for n in range(8)]} | {key: [own] * 8 for key, own in row.items()}
    return f"data.path={write(Path(f'{name}.parquet'), columns)}"


def test_a_saved_box_format_holds_for_plain_lists_and_yields_to_named_fields(caplog):
    lists = table("lists", boxes=[[0.5, 0.5, 0.5, 0.25]], label=["a"])
    named = table("named", boxes=[{"x1": 8, "y1": 12, "x2": 24, "y2": 20}], label=["a"])
    train_here("run", lists, "task=detect", "data.box_format=yolo", *SMALL)
    seen = []

    def launch(job, pipe, on_event):
        seen.append(pipe.validation.batch(0)["boxes"][0].tolist())
        launch_here(job, pipe, on_event)

    for own in (lists, named):
        settings = load_settings(["model.init_from=run/model.pt", own])
        evaluate(settings, RunDir(settings), launch)
    assert seen == [[[8, 12, 24, 20]]] * 2
    predict(load_settings(["model.init_from=run/model.pt", named, "predict.out=out"]), lambda event: None, launch_here)
    assert "no effect" not in caplog.text


def test_a_run_that_was_indexed_without_its_crowds_sets_them_aside_when_it_resumes(monkeypatch):
    path = table("t", boxes=[[2, 2, 20, 20], [9, 9, 20, 20]], label=["a", "a"], iscrowd=[0, 1])
    typed = [path, "task=detect", "augment=none", *SMALL]
    with monkeypatch.context() as patch:
        patch.setattr(Detect, "columns_if_present", lambda named: ())
        train_here("run", *typed)
    record = json.loads(Path("run/run.json").read_text())
    del record["recipe"]["the start"], record["checksum"]
    Path("run/run.json").write_text(json.dumps(record | {"checksum": _checksum(record)}))
    shapes = []

    def launch(job, pipe, on_event):
        shapes.append(pipe.batch(1)["boxes"].shape)
        launch_here(job, pipe, on_event)

    settings = load_settings([*typed, "train.max_steps=2", "run.dir=run", "logging.tensorboard=false"])
    train(settings, RunDir(settings), lambda event: None, launch)
    assert shapes == [(4, 1, 4)]


def test_a_resume_under_another_augment_names_the_one_that_it_began_with():
    typed = [table("t", label=1.5), "task=regress", *SMALL]
    train_here("run", *typed, "augment=imagenet")
    with pytest.raises(HeadraceError, match="began with the transforms of augment=imagenet"):
        train_here("run", *typed)
