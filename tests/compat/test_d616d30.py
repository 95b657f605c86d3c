"""A seed gives the batches that it gave in commit d616d30, and what that commit stored opens today."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer

import headrace
from headrace.config.compose import load_settings
from tests.compat import cases
from tests.compat import cases_d616d30 as pinned
from tests.compat.cases_d616d30 import PINNED
from tests.support.runs import launch_here, result, weights
from train.state.run_dir import RunDir
from train.workflows.evaluate import evaluate

DIGESTS = json.loads((PINNED / "batches.json").read_text())
STATES = json.loads((PINNED / "states.json").read_text())


@pytest.fixture(autouse=True)
def stored_files(empty_working_directory):
    pinned.copy_tables()
    for name in ("snapshots", "predictions", *pinned.RUNS):
        shutil.copytree(PINNED / name, name)


def score(*overrides):
    settings = load_settings([*pinned.SNAPSHOT, "model.init_from=snapshot_run/model.pt", *overrides])
    return evaluate(settings, RunDir(settings), launch_here)


def tokenised_apart(row):
    """That release tokenised a prompt and its response apart, which put this tokenizer's [SEP] between them."""
    tokenizer = Tokenizer.from_file("lake/_tokenizer/tokenizer.json")
    response = tokenizer.encode(row["response"], add_special_tokens=False)
    return {"prompt": tokenizer.encode(row["prompt"]).ids, "response": response.ids}


@pytest.mark.parametrize("name", pinned.BATCH_CASES)
def test_batches_are_those_of_the_release(name):
    upgrade = ["shuffle.sequences=false"] if "task=clm" in pinned.BATCH_CASES[name] else []  # the changelog's step
    if name == "sft":
        upgrade = [f"prepare={__name__}.tokenised_apart"]
    assert cases.batch_digests([*pinned.BATCH_CASES[name], *upgrade]) == DIGESTS[name]


@pytest.mark.parametrize("name", pinned.STATES)
def test_a_loaders_state_goes_on_with_the_batches_that_it_would_have_had(name):
    assert pinned.resumed_digests(pinned.STATES[name], STATES[name]["state"]) == STATES[name]["batches"]


@pytest.mark.parametrize("name", pinned.RUNS)
def test_a_run_resumes_to_the_weights_that_the_release_reached(name):
    metrics = Path(name, "metrics.jsonl").read_text()
    assert pinned.train_to(4, name)["resumed_from_step"] == 2
    expected = torch.load(PINNED / f"{name}_resumed.pt")["model"]
    torch.testing.assert_close(weights(Path(name)), expected, rtol=1e-3, atol=1e-4)
    assert Path(name, "metrics.jsonl").read_text().startswith(metrics)


def test_a_model_gets_the_score_that_the_release_gave_it():
    scored, expected = score(), result(PINNED / "snapshot_run")
    assert (scored["val_rows"], scored["val_loss"]) == (expected["val_rows"], pytest.approx(expected["val_loss"], 1e-3))
    assert headrace.load_model("snapshot_run/model.pt")[1].classes == [0, 1, 2]


def test_a_model_is_not_scored_on_the_rows_that_its_run_trained_on():
    with pytest.raises(headrace.HeadraceError, match="chooses rows that the model was trained on"):
        score("data.val_fraction=0.75")


def test_a_snapshot_is_reused_and_gives_the_same_batches():
    before = {path: path.stat().st_mtime_ns for path in Path("snapshots").rglob("*")}
    assert cases.batch_digests(pinned.SNAPSHOT) == DIGESTS["snapshot"]
    assert {path: path.stat().st_mtime_ns for path in Path("snapshots").rglob("*")} == before


def test_predictions_that_were_cut_short_go_on():
    record = Path("predictions/_predict.json")
    record.write_text(record.read_text().replace(pinned.RECORDED_IN, str(Path.cwd())))
    for name in ("_SUCCESS", "part-00003.parquet"):
        Path("predictions", name).unlink()
    assert pinned.predict_scenes().rows == 16
    found, expected = (pq.read_table(folder / "predictions") for folder in (Path(), PINNED))
    assert found.schema == expected.schema
    assert found.select(["id", "prediction"]) == expected.select(["id", "prediction"])
