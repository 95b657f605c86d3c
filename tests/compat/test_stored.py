"""The release's run folders, models and snapshots open today."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from headrace import load
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from tests.compat import cases
from tests.compat.cases import PINNED
from tests.support.runs import launch_here, result, weights
from train.models.vision import small_cnn
from train.state.run_dir import RunDir
from train.workflows.evaluate import evaluate


@pytest.fixture(autouse=True)
def stored_files(empty_working_directory):
    cases.copy_lake()
    for name in ("snapshots", *cases.RUNS):
        shutil.copytree(PINNED / name, name)


def snapshot_files():
    return {path: path.stat().st_mtime_ns for path in Path("snapshots").rglob("*")}


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_run_resumes_to_the_weights_that_the_release_reached(name):
    overrides, stopped_at, resumed_to = cases.RUNS[name]
    found = cases.train_to(resumed_to, name, overrides)
    assert (found["resumed_from_step"], found["steps"]) == (stopped_at, resumed_to)
    expected = torch.load(PINNED / f"{name}_resumed.pt")["model"]
    torch.testing.assert_close(weights(Path(name)), expected, rtol=1e-3, atol=1e-4)


def test_a_run_still_refuses_another_task():
    overrides = [*cases.RUNS["sample_run"][0], "task.samples._target_=headrace.Samples"]
    with pytest.raises(HeadraceError, match=r"task\.samples was"):
        cases.train_to(4, "sample_run", overrides)


def test_a_model_loads_and_gets_the_score_that_the_release_gave_it():
    saved = torch.load("snapshot_run/model.pt")
    model = small_cnn(len(saved["classes"]), image_size=saved["image_size"], **saved["model_args"])
    model.load_state_dict(saved["model"])
    settings = load_settings([*cases.SNAPSHOT, "model.init_from=snapshot_run/model.pt"])
    scored, expected = evaluate(settings, RunDir(settings), launch_here), result(PINNED / "snapshot_run")
    assert scored["val_rows"] == expected["val_rows"]
    assert scored["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-3)


def test_a_snapshot_is_reused_and_gives_the_same_batches():
    before = snapshot_files()
    assert Path(load(*cases.SNAPSHOT).split.index.root).relative_to(Path.cwd()) in before
    assert cases.batch_digests(cases.SNAPSHOT) == json.loads((PINNED / "batches.json").read_text())["snapshot"]
    assert snapshot_files() == before
