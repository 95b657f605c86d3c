"""`evaluate` finds a model's classes by name, and never takes its training rows for held-out ones."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from tests.support.runs import launch_here, train_here
from tests.support.tables import encode, labelled
from train.state.run_dir import RunDir
from train.workflows.evaluate import evaluate

MODEL = ["model._target_=tests.support.user_code.linear_model", "loader.batch_size=16"]
DARK, LIGHT = (encode(np.full((16, 16, 3), level, np.uint8)) for level in (20, 230))


def train(*overrides):
    trained = train_here("run", "data.path=t", "image_size=16", "train.epochs=2", *MODEL, *overrides)
    shutil.copy("run/model.pt", "model.pt")  # away from the run's own records
    return trained


def score(*overrides):
    settings = load_settings(["model.init_from=model.pt", *MODEL, *overrides])
    return evaluate(settings, RunDir(settings), launch_here)


def append(first):
    table = pa.table({"id": range(first, first + 40), "image": [DARK, LIGHT] * 20, "label": [0, 1] * 20})
    write_deltalake("t", table, mode="append")


def test_a_share_is_scored_only_while_it_is_the_one_that_was_held_out():
    append(0), append(40)
    held_out, share = train("data.val_fraction=0.25")["val_rows"], "data.val_fraction=0.25"
    shutil.copytree("t", "copy", copy_function=shutil.copy)
    assert [score(f"data.path={path}", share)["val_rows"] for path in ("t", "copy")] == [held_out] * 2
    for other in ("data.val_fraction=0.5", "data.val_filter=id < 20"):
        with pytest.raises(HeadraceError, match="chooses rows that the model was trained on"):
            score("data.path=t", other)
    append(80)
    assert score("data.path=t", share)["val_rows"] > held_out
    DeltaTable("t").optimize.compact()
    with pytest.raises(HeadraceError, match=r"have been rewritten.*data\.val_key"):
        score("data.path=t", share)
    assert (score("data.path=t", share, "data.version=1")["val_rows"], score("data.path=t")["val_rows"]) == (
        held_out,
        120,
    )


def test_any_one_of_many_trained_files_is_recognised():
    for number in range(20):
        labelled(f"t/{number:02}.parquet", [0, 1], image=[DARK, LIGHT])
    train()
    with pytest.raises(HeadraceError, match="chooses rows that the model was trained on"):
        score("data.path=t", "data.val_path=t/01.parquet")


def test_a_share_by_key_survives_a_compaction():
    append(0), append(40)
    trained = train("data.val_fraction=0.25", "data.val_key=id")
    DeltaTable("t").optimize.compact()
    scored = score("data.path=t", "data.val_fraction=0.25")
    assert (scored["val_rows"], scored["val_loss"]) == (
        trained["val_rows"],
        pytest.approx(trained["val_loss"], abs=1e-5),
    )


def test_labels_are_matched_with_the_models_classes_by_name():
    images = {"image": [DARK, LIGHT] * 16}
    labelled("t", [1, 0] * 16, ["light", "dark"], **images)
    train("optimizer.lr=0.01")
    tables = [([0, 1], ["dark", "light"]), (["Dark", "light"], None), ([1, 0], None)]
    for number, (labels, names) in enumerate(tables):
        assert score(f"data.path={labelled(f'v{number}', labels * 16, names, **images)}")["val_accuracy"] == 1
    labelled("bare", [0, 1] * 16, **images)
    assert score("data.path=bare", "data.classes=[dark,light]")["val_accuracy"] == 1
    with pytest.raises(HeadraceError, match="not trained on the label grey"):
        score(f"data.path={labelled(Path('new'), [0, 1] * 16, ['dark', 'grey'], **images)}")


def test_names_that_are_a_models_numbers_stop_until_the_classes_are_listed():
    images = {"image": [DARK, LIGHT] * 16}
    labelled("t", [0, 1] * 16, **images)
    train("optimizer.lr=0.01")
    labelled("v", [1, 0] * 16, ["1", "0"], **images)
    with pytest.raises(HeadraceError, match=r"0 to 1 stand for 1, 0.*data\.classes"):
        score("data.path=v")
    assert [score("data.path=v", f"data.classes={own}")["val_accuracy"] for own in ("['1','0']", "[0,1]")] == [1, 0]
