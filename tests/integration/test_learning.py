"""Each task trains its model, in this process."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch

from app import pack
from headrace import load
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from tests.support.runs import same_weights, train_here, weights
from tests.support.scenes import COLOURS, plain, scene
from tests.support.tables import REAL_FILES, assert_same, encode, needs_real_files, pixels, write
from tests.support.texts import CLS, PAD, SEP, WORDS, save_tokenizer, sentences
from tests.support.user_code import JITTER


def test_a_detector_learns_and_counts_what_it_dropped(tmp_path):
    rng = np.random.default_rng(0)
    boxes = [[[*rng.integers(0, 20, 2), 40, 40], [65 + rng.integers(15), 30, 36, 44]] for _ in range(8)]
    columns = {"image": [scene(row) for row in boxes], "boxes": [*boxes[:7], [*boxes[7], [5, 5, 0, 0]]]}
    path = write(tmp_path / "t.parquet", columns | {"label": [*[list(COLOURS)] * 7, [*COLOURS, "red"]]})
    typed = [f"data.path={path}", "task=detect", "image_size=64", "loader.batch_size=8", "logging.tensorboard=false"]
    typed += [f"data.val_path={shutil.copy(path, 'copy')}", "train.epochs=30", "optimizer.lr=0.003"]
    found = train_here(tmp_path / "run", *typed)
    assert found["val_map_50"] > 0.8
    assert found["counts"] == {"clipped_boxes": 0, "dropped_boxes": 30}


def test_a_torchvision_detector_trains_by_name(tmp_path):
    path = write(tmp_path / "t.parquet", plain(2) | {"image": [scene()] * 2})
    typed = ["task=detect", "model=ssdlite320_mobilenet_v3_large", "loader.batch_size=2", "train.epochs=1"]
    assert train_here(tmp_path / "run", f"data.path={path}", *typed)["steps"] == 1


@needs_real_files
@pytest.mark.release
def test_it_overfits_a_few_coco_photos(tmp_path):
    pack.main(load_settings([f"pack.source={REAL_FILES}/coco/annotations/instances_train2017.json", "pack.out=coco"]))
    typed = ["data.path=coco", "task=detect", "data.filter=id < 80000", "data.val_filter=id < 80000", "image_size=160"]
    typed += [f"data.val_path={shutil.copytree('coco', 'copy')}"]
    typed += ["augment=[{_target_: albumentations.Resize, height: 160, width: 160}]", "loader.batch_size=6"]
    assert train_here(tmp_path / "run", *typed, "train.epochs=150", "optimizer.lr=0.003")["val_map_50"] > 0.5


def test_short_empty_and_padded_rows_give_a_finite_loss(text_settings, tmp_path):
    columns = {"text": [[CLS, 9, SEP], [], [PAD] * 4, [CLS, 9, SEP, PAD]]}
    found = train_here(
        tmp_path / "run",
        *text_settings(columns, "mlm"),
        "loader.batch_size=1",
        "train.epochs=2",
        f"data.val_path={shutil.copy(tmp_path / 't.parquet', 'copy')}",
    )
    assert np.isfinite(found["val_loss"])
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "run").values())


@pytest.mark.parametrize(("task", "least"), [("text", 0.95), ("mlm", 0.2), ("image_text", 0.95)])
def test_each_task_learns(text_settings, tmp_path, task, least):
    columns = sentences(400) | {"image": [encode(pixels(n, 8, 8)) for n in range(400)]}
    settings = [
        "data.val_fraction=0.2",
        "image_size=8",
        "loader.batch_size=32",
        "optimizer.lr=0.005",
        "model.args.width=32",
    ]
    found = train_here(
        tmp_path / "run", *text_settings(columns, task), *settings, f"train.epochs={25 if task == 'mlm' else 3}"
    )
    assert found["val_accuracy"] >= least


@pytest.mark.parametrize("task", ["text", "mlm", "classify"])
def test_pretrained_hugging_face_models_load_and_frozen_layers_stay(text_settings, tmp_path, task):
    import transformers

    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = (
        transformers.ViTConfig(image_size=16, **shape)
        if task == "classify"
        else transformers.BertConfig(vocab_size=45, **shape)
    )
    base = transformers.AutoModel.from_config(config)
    base.save_pretrained(tmp_path / "base")
    columns = sentences(16) | {"image": [encode(pixels(0))] * 16}
    settings = [f"model={tmp_path}/base", "model.pretrained=true", "model.freeze=*.embeddings", "image_size=16"]
    train_here(tmp_path / "run", *text_settings(columns, task), *settings, "train.epochs=2")
    trained = {name.partition(".")[2]: tensor for name, tensor in weights(tmp_path / "run").items()}
    same = {name: torch.equal(trained[name], tensor) for name, tensor in base.state_dict().items() if name in trained}
    assert all(is_same for name, is_same in same.items() if name.startswith("embeddings"))
    assert not all(same.values())


def test_a_snapshot_holds_the_tokens_and_another_tokenizer_is_another_recipe(text_settings, tmp_path, jobs_here):
    settings, other = text_settings(sentences(16)), f"text.tokenizer={save_tokenizer(tmp_path / 'other', WORDS[::-1])}"
    stored = load(*settings, "snapshot.enabled=true")
    assert stored.split.index.schema.field("text").type == pa.large_list(pa.int32())
    assert_same(stored.batch(3), load(*settings).batch(3))
    assert load(*settings, "snapshot.enabled=true", other).split.index.root != stored.split.index.root
    train_here(tmp_path / "run", *settings, "train.max_steps=1")
    with pytest.raises(HeadraceError, match=r"text\.tokenizer was"):
        train_here(tmp_path / "run", *settings, other)


def test_own_model_and_loss_learn(line, tmp_path):
    typed = [f"data.path={line}", "task=raw", "data.keep=[x,y]", JITTER, "data.filter=x >= 0", "data.val_fraction=0.2"]
    typed += ["model._target_=torch.nn.Linear", "model.args={in_features: 1, out_features: 1}", "optimizer=sgd"]
    typed += [
        "task.objective.loss._target_=tests.support.user_code.squared_error",
        "loader.batch_size=8",
        "train.epochs=15",
    ]
    found = train_here(tmp_path / "run", *typed)
    assert found["val_absolute_error"] < 0.06
    as_mean = train_here(
        tmp_path / "mean", *typed, "task.objective.loss._target_=tests.support.user_code.mean_squared_error"
    )
    assert found["val_rows"] % 8
    assert as_mean["val_loss"] == pytest.approx(found["val_loss"], rel=1e-3)


def test_a_balanced_run_resumes_exactly(skewed, tmp_path):
    typed = [f"data.path={skewed}", "image_size=8", "sampling.balance=true", "shuffle.window_rows=80", "train.epochs=2"]
    train_here(tmp_path / "whole", *typed)
    train_here(tmp_path / "parts", *typed, "train.max_steps=2")
    with pytest.raises(HeadraceError, match=r"sampling\.balance was true"):
        train_here(tmp_path / "parts", *typed, "sampling.balance=false")
    train_here(tmp_path / "parts", *typed)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
