"""The number of ranks changes the weights only by rounding, for a model with no batch statistics or dropout."""

import pytest
import torch

from headrace.config.compose import load_settings
from tests.support.runs import train_here, weights
from tests.support.texts import sentences
from train.state.run_dir import RunDir
from train.workflows.fit import train

pytestmark = pytest.mark.usefixtures("cluster")
PLAIN_SGD = ["optimizer=sgd", "optimizer.lr=0.01", "train.epochs=2", "loader.actors=1", "logging.tensorboard=false"]


def assert_agrees_with_one_rank(overrides, world_size, folder):
    alone = train_here(folder / "alone", *PLAIN_SGD, *overrides)
    train_here(folder / "untrained", *PLAIN_SGD, *overrides, "optimizer.lr=0")
    settings = load_settings([*PLAIN_SGD, *overrides, f"scale.workers={world_size}", f"run.dir={folder}/ranks"])
    together = train(settings, RunDir(settings), lambda event: None)
    torch.testing.assert_close(weights(folder / "ranks"), weights(folder / "alone"), rtol=1e-4, atol=1e-5)
    assert together["val_loss"] == pytest.approx(alone["val_loss"], rel=1e-4)
    with pytest.raises(AssertionError):  # the tolerance is far below what training changes
        torch.testing.assert_close(weights(folder / "untrained"), weights(folder / "alone"), rtol=1e-2, atol=1e-3)


@pytest.mark.slow
def test_two_ranks_agree_with_one_though_the_last_batch_leaves_one_of_them_only_padding(table, tmp_path):
    overrides = [f"data.path={table}", "image_size=8", "model._target_=tests.support.user_code.linear_model"]
    overrides += ["data.filter=id < 101", "data.val_filter=id >= 101", "loader.batch_size=16", "loader.drop_last=false"]
    assert_agrees_with_one_rank(overrides, 2, tmp_path)


@pytest.mark.release
def test_four_ranks_agree_with_one_though_each_has_its_own_number_of_masked_tokens(text_settings, tmp_path):
    overrides = [*text_settings(sentences(100), "mlm"), "data.val_fraction=0.2", "model.args={width: 8, dropout: 0.0}"]
    assert_agrees_with_one_rank([*overrides, "train.accumulate=2"], 4, tmp_path)


@pytest.mark.slow
def test_two_ranks_agree_with_one_on_packed_examples_under_accumulation(text_settings, tmp_path):
    texts = sentences(150)["text"]
    overrides = [*text_settings({"prompt": texts, "response": texts[::-1]}, "sft"), "text.max_length=32"]
    overrides += ["data.val_fraction=0.2", "model.args={width: 8, dropout: 0.0}", "train.accumulate=2"]
    assert_agrees_with_one_rank([*overrides, "engine=local"], 2, tmp_path)


@pytest.mark.slow
def test_two_ranks_agree_with_one_on_views_whose_rivals_are_on_the_other_rank(table, tmp_path):
    overrides = [f"data.path={table}", "task=contrastive", "image_size=8", "data.val_fraction=0.2", "engine=local"]
    overrides += [
        "model._target_=tests.support.user_code.linear_model",
        "loader.batch_size=16",
        "loader.drop_last=false",
    ]
    assert_agrees_with_one_rank(overrides, 2, tmp_path)
