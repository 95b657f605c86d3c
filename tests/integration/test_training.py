"""The trainer's options. Each must survive a resume."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.loader.ahead import converted
from headrace.loader.device import to_device
from tests.support.runs import launch_here, same_weights, train_here, weights
from tests.support.tables import difference, encode, joined, photos, pixels, write
from tests.support.texts import sentences
from train.state.run_dir import RunDir
from train.workflows.evaluate import evaluate

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LINEAR = [
    "model._target_=tests.support.user_code.linear_model",
    "optimizer=sgd",
    "schedule=constant",
    "schedule.warmup=0",
]


def small_run(table):
    return [f"data.path={table}", "image_size=16", "loader.batch_size=16", "train.epochs=2", "data.val_fraction=0.2"]


@pytest.fixture
def typed(table):
    return small_run(table)


NARROW = ["model.args.width=2", "loader.batch_size=15"]  # quick to train, and with a tail to drop


@pytest.fixture(scope="module")
def plain_run(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    train_here(folder, *small_run(table), *NARROW)
    return folder


def assert_survives_a_resume(folder, *overrides):
    """Returns the folder of the unbroken run."""
    train_here(folder / "whole", *overrides)
    for stop in (3, 7, None):
        train_here(folder / "parts", *overrides, f"train.max_steps={stop or 'null'}")
    assert same_weights(folder / "whole", folder / "parts")
    assert torch.load(folder / "whole/best.pt")["model"].keys() == weights(folder / "whole").keys()
    return folder / "whole"


@pytest.mark.parametrize(
    "option",
    [
        "optimizer=sgd",
        "schedule=linear",
        "schedule={_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 0.01}",
        "train.accumulate=4",
        "train.clip_grad_norm=0.1",
        "train.precision=bf16",
        "train.precision=fp16",
        "loader.drop_last=false",
        "loader.decode=device",
    ],
)
def test_an_option_changes_training_and_survives_a_resume(typed, plain_run, tmp_path, option):
    assert not same_weights(assert_survives_a_resume(tmp_path, *typed, *NARROW, option), plain_run)


def test_freezing_changes_training_and_survives_a_resume(typed, plain_run, tmp_path):
    typed = [*typed, *NARROW, f"model.init_from={plain_run}/model.pt"]
    train_here(tmp_path / "free", *typed)
    assert not same_weights(assert_survives_a_resume(tmp_path, *typed, "model.freeze=[0,1]"), tmp_path / "free")


def test_options_survive_a_resume_together(typed, plain_run, tmp_path):
    options = ["optimizer=sgd", "schedule=linear", "train.accumulate=4", "train.clip_grad_norm=0.1"]
    options += ["model.freeze=[0,1]", "loader.drop_last=false", "loader.decode=device"]
    options += [f"model.init_from={plain_run}/model.pt"]
    assert_survives_a_resume(tmp_path, *typed, *NARROW, *options)


def test_a_torch_scheduler_refuses_a_rate_that_it_would_override(typed, tmp_path):
    typed = [*typed, "schedule={_target_: torch.optim.lr_scheduler.StepLR, step_size: 2}"]
    train_here(tmp_path, *typed, "train.max_steps=1")
    with pytest.raises(HeadraceError, match="optimizer, under a Torch scheduler, was"):
        train_here(tmp_path, *typed, "optimizer.lr=0.5")


def test_scoring_keeps_the_text_settings_and_takes_no_code_from_the_file(typed, tmp_path, tokenizer):
    text = ["task=mlm", f"data.path={write(tmp_path / 't.parquet', sentences(99))}", "data.val_fraction=0.5"]
    found = train_here(
        tmp_path / "a",
        *text,
        f"text.tokenizer={tokenizer}",
        "text.max_length=6",
        "loader.batch_size=16",
        "train.epochs=1",
    )
    for named in ([], [f"text.tokenizer={tokenizer}"]):
        assert scored(*text, *named, f"model.init_from={tmp_path}/a/model.pt")["val_loss"] == pytest.approx(
            found["val_loss"]
        )
    train_here(
        tmp_path / "b",
        *typed,
        *LINEAR,
        "optimizer.lr=0",
        "val_augment=[{_target_: albumentations.Resize, height: 16, width: 16}, "
        "{_target_: tests.support.user_code.brighten, by: 1}]",
    )
    for given, missing in (([], "model._target_"), (LINEAR, "val_augment")):
        with pytest.raises(HeadraceError, match=f"with {missing}="):
            scored(*typed, *given, f"model.init_from={tmp_path}/b/model.pt")


def test_accumulating_two_halves_is_one_whole_batch(table, tmp_path):
    typed = [f"data.path={table}", "image_size=16", "train.epochs=1", "optimizer.lr=0.001", *LINEAR]
    train_here(tmp_path / "one", *typed, "loader.batch_size=20")
    train_here(tmp_path / "two", *typed, "loader.batch_size=10", "train.accumulate=2")
    torch.testing.assert_close(weights(tmp_path / "one"), weights(tmp_path / "two"))


def test_clipping_bounds_an_update(typed, tmp_path):
    typed = [*typed, *LINEAR, "train.max_steps=1", "optimizer.weight_decay=0", "train.clip_grad_norm=0.01"]
    for rate in (0, 1):
        train_here(tmp_path / str(rate), *typed, f"optimizer.lr={rate}")
    before, after = (torch.cat([t.flatten() for t in weights(tmp_path / rate).values()]) for rate in "01")
    assert (after - before).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_early_stopping_keeps_the_best_epoch_and_remembers_across_a_resume(typed, tmp_path):
    typed = [*typed, *LINEAR, "optimizer.lr=0", "train.epochs=9", "train.patience=2", "train.monitor=loss"]
    steps = train_here(tmp_path, *typed, "train.max_steps=8")["best"]["step"]
    found = train_here(tmp_path, *typed)
    assert (found["steps"], found["stopped_early"], found["best"]["step"]) == (3 * steps, True, steps)
    assert train_here(tmp_path, *typed)["steps"] == 3 * steps
    assert train_here(tmp_path, *typed, "train.patience=3")["steps"] == 4 * steps


def scored(*overrides):
    settings = load_settings(overrides)
    return evaluate(settings, RunDir(settings), launch_here)


def test_a_saved_model_is_scored_alone_and_can_start_another_run(typed, table, tmp_path):
    found = train_here(tmp_path / "first", *typed, "model.args.width=4", "train.epochs=4", "train.monitor=loss")
    start = f"model.init_from={tmp_path}/first/model.pt"
    again = scored(start, f"data.path={table}", "data.val_fraction=0.2", "loader.batch_size=7")
    assert (again["val_rows"], again["val_accuracy"]) == (found["val_rows"], found["val_accuracy"])
    best = scored(start.replace("model.pt", "best.pt"), f"data.path={table}", "data.val_fraction=0.2")
    assert best["val_loss"] == pytest.approx(found["best"]["value"])
    assert scored(start, f"data.path={table}", "data.filter=label = 3")["val_rows"] == 30
    with pytest.raises(HeadraceError, match="not trained on the label 4"):
        scored(start, f"data.path={table}", "data.columns.label=id")

    frozen = ["model.args.width=4", "model.freeze=[0,1]", "data.filter=label < 2"]
    train_here(tmp_path / "second", *typed, start, *frozen)
    first, second = weights(tmp_path / "first"), weights(tmp_path / "second")
    assert [torch.equal(first[name], second[name]) for name in ("0.weight", "1.running_mean", "3.weight")] == [
        True,
        True,
        False,
    ]
    assert len(second["12.bias"]) == 2
    with pytest.raises(HeadraceError, match=r"another architecture.*width"):
        train_here(tmp_path / "third", *typed, start)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.freeze=backbone"], "model.freeze: backbone matches no parameter"),
        (["optimizer.learning_rate=1"], "optimizer: cannot build.*learning_rate"),
        (["schedule.warm=1"], "schedule: cannot build.*warm"),
        (["train.monitor=acuracy"], "Did you mean accuracy"),
        (["train.patience=1", "data.val_fraction=0"], "train.patience needs validation"),
        (["model.init_from=absent.pt"], "absent.pt is not a file"),
        (["model._target_=tests.support.user_code.greedy_model"], "Out of memory. Lower loader.batch_size=16 to 8"),
        (["optimizer={_target_: torch.optim.LBFGS}"], "needs closure"),
        (["schedule={_target_: torch.optim.lr_scheduler.ReduceLROnPlateau}"], "needs metrics"),
        (["schedule.warmup=100"], "must be a share"),
        (["optimizer=sgd", "optimizer.lr=1e30"], "The loss is (nan|inf)"),
        (["task=raw"], "needs your own model._target_"),
    ],
)
def test_a_faulty_option_names_itself(typed, tmp_path, overrides, message):
    with pytest.raises(HeadraceError, match=message):
        train_here(tmp_path, *typed, *overrides)


def test_tensorboard_gets_scalars_weights_graph_and_samples_and_changes_nothing(typed, tmp_path):
    train_here(tmp_path / "quiet", *typed)
    train_here(tmp_path / "logged", *typed, "logging.tensorboard=true")
    assert same_weights(tmp_path / "quiet", tmp_path / "logged")
    events = EventAccumulator(str(tmp_path / "logged/tensorboard")).Reload()
    tags = events.Tags()
    assert {"train/loss", "train/learning_rate", "speed/data_wait", "validation/accuracy"} <= set(tags["scalars"])
    assert ("weights/0.weight" in tags["histograms"], tags["graph"], tags["images"]) == (True, True, ["samples"])
    assert len(events.Scalars("validation/loss")) == 2


def test_weights_and_biases_logs_offline_without_secrets(typed, tmp_path, monkeypatch):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    train_here(
        tmp_path, *typed, "logging.wandb=true", "logging.wandb_args.mode=offline", "storage.options.secret=hush-hush"
    )
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"validation/accuracy" in record.read_bytes()
    assert b"hush-hush" not in record.read_bytes()


@pytest.mark.parametrize("device", DEVICES)
def test_the_next_batch_is_fetched_ahead_and_errors_wait_their_turn(device):
    fetched = threading.Event()

    def batches():
        yield {"x": np.arange(4), "words": np.array(["a"], object)}
        fetched.set()
        yield {"x": np.arange(4)[::-1]}
        raise HeadraceError("later")

    stream = converted(
        batches(), lambda batch: to_device(batch, torch.device(device)), torch.device(device), ahead=True
    )
    first = next(stream)
    assert fetched.wait(30)
    assert (first["x"].device.type, first["x"].tolist(), first["words"].tolist()) == (device, [0, 1, 2, 3], ["a"])
    assert next(stream)["x"].tolist() == [3, 2, 1, 0]
    with pytest.raises(HeadraceError, match="later"):
        next(stream)


def test_a_script_that_ends_while_a_batch_is_being_copied_waits_for_that():
    """A daemon thread that returns from Torch during Python's exit aborts the process."""
    script = """
import time, torch
from headrace.loader.ahead import converted

def convert(number):
    time.sleep(number)
    print(number)
    return {}

next(converted([0, 1], convert, torch.device("cpu"), ahead=True))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["0", "1"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("augment", ["imagenet", "none"])
def test_decoding_on_the_device_gives_nearly_the_actors_pixels(tmp_path, device, augment):
    images = [encode(pixels(n, 50 + 20 * n, 90), "PNG" if n == 3 else "JPEG") for n in range(6)]
    path = write(tmp_path / "t.parquet", {"image": [*images, images[0][:700]], "label": [0] * 7})
    typed = [f"augment={augment}", "image_size=40", "loader.drop_last=false", "data.max_bad_rows=1"]
    expected, pipe = photos(path, *typed).batch(0), photos(path, *typed, "loader.decode=device")
    batch = to_device(joined(pipe.batch(0, rank, 2) for rank in range(2)), torch.device(device), 40)
    assert batch["row_id"].tolist() == expected["row_id"].tolist()
    assert max(map(difference, batch["image"].cpu().numpy()[:7], expected["image"])) < 4
    with pytest.raises(HeadraceError, match=r"loader\.decode=device takes crops"):
        photos(path, "augment=cifar", "loader.decode=device")
