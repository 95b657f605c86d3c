"""On a GPU, every task trains across a resume, and its model scores and predicts as it does on the CPU."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from headrace.batching.values import each_leaf
from headrace.config.compose import load_settings
from tests.support.media import moving, sound, video, wave
from tests.support.runs import weights
from tests.support.scenes import patches, plain, scene
from tests.support.tables import write
from tests.support.texts import sentences
from train.state.run_dir import RunDir
from train.workflows.evaluate import evaluate
from train.workflows.fit import train
from train.workflows.predict import predict

pytestmark = pytest.mark.gpu
ROWS = 64
ON_GPU, ON_CPU = (["engine=local", "scale.workers=1", f"scale.gpus_per_worker={gpus}"] for gpus in (1, 0))
IMAGES, TEXT = ["image_size=32"], ["text.tokenizer={tokenizer}", "text.max_length=16"]
TASKS = {
    "classify": [*IMAGES, "batch_mix.mixup=0.2"],
    "multilabel": [*IMAGES, "data.columns.label=tags"],
    "regress": [*IMAGES, "data.columns.label=count"],
    "segment": IMAGES,
    "detect": ["image_size=64"],
    "contrastive": IMAGES,
    "clip": [*IMAGES, *TEXT],
    "image_text": [*IMAGES, *TEXT],
    "text": TEXT,
    "mlm": TEXT,
    "clm": TEXT,
    "audio": [],
    "video": [*IMAGES, "task.samples.frames=2"],
}


def table_for(task):
    columns = patches(ROWS) | sentences(ROWS)
    if task == "detect":
        columns = plain(ROWS) | {"image": [scene()] * ROWS}
    if task == "audio":
        columns["audio"] = [sound(wave(n, 3000 + 50 * n)) for n in range(ROWS)]
    if task == "video":
        columns["video"] = [video(moving(n, 8)) for n in range(ROWS)]
    write(Path("held.parquet"), columns, 20)
    return write(Path("t.parquet"), columns, 20)


def run(workflow, *overrides):
    settings = load_settings(overrides)
    return workflow(settings, RunDir(settings), *([lambda event: None] if workflow is train else []))


def training(task, tokenizer):
    own = [setting.format(tokenizer=tokenizer) for setting in TASKS[task]]
    tables = [f"data.path={table_for(task)}", "data.val_path=held.parquet"]
    return [*tables, f"task={task}", *own, "loader.batch_size=12", "train.epochs=3", "loader.actors=2"]


def predicted_floats(out, *overrides):
    predict(load_settings([*overrides, f"predict.out={out}"]), lambda event: None)
    leaves = []
    each_leaf(leaves.append, pq.read_table(out).to_pylist())
    return [leaf for leaf in leaves if isinstance(leaf, float)]


@pytest.fixture
def exact(monkeypatch):
    """Convolutions keep all the bits of float32, as they do on the CPU."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("task", TASKS)
def test_a_model_scores_and_predicts_as_on_the_cpu(task, tokenizer, exact):
    trained = run(train, *training(task, tokenizer), *ON_GPU, "run.dir=run")
    saved = ["model.init_from=run/model.pt", "data.path=held.parquet", "loader.actors=2"]
    scores = {name: value for name, value in trained.items() if name.startswith("val_") and isinstance(value, float)}
    on_cpu = run(evaluate, *saved, *ON_CPU, "run.dir=scored", "loader.batch_size=12")
    assert scores and scores == pytest.approx({name: on_cpu[name] for name in scores}, rel=1e-3, abs=1e-3)
    if task != "mlm":
        found, expected = predicted_floats("gpu", *saved, *ON_GPU), predicted_floats("cpu", *saved, *ON_CPU)
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("task", TASKS)
def test_a_task_trains_in_half_precision_across_a_resume(task, precision, tokenizer):
    typed = [*training(task, tokenizer), *ON_GPU, "run.dir=run", f"train.precision={precision}"]
    typed += ["train.accumulate=2", "train.ema_decay=0.9", "train.clip_grad_norm=1"]
    run(train, *typed, "train.max_steps=3")
    paused = weights(Path("run"))
    assert run(train, *typed)["resumed_from_step"] == 3
    final = weights(Path("run"))
    assert all(tensor.is_cpu and tensor.isfinite().all() for tensor in final.values())
    assert any(not torch.equal(final[name], paused[name]) for name in final if name.endswith("weight"))
    if task != "mlm":
        saved = ["model.init_from=run/model.pt", "data.path=held.parquet", f"train.precision={precision}"]
        assert np.isfinite(predicted_floats("out", *saved, *ON_GPU)).all()


@pytest.mark.parametrize(("first", "then"), [(ON_GPU, ON_CPU), (ON_CPU, ON_GPU), (ON_GPU, ON_GPU)])
def test_a_run_moves_between_gpu_and_cpu_in_the_middle_of_an_update(first, then, exact):
    typed = [*training("classify", None), "train.accumulate=2", "optimizer=sgd", "optimizer.lr=0.01"]
    typed += ["model.args.dropout=0", "scale.threads=1"]  # a GPU draws other random numbers than the CPU
    run(train, *typed, *ON_CPU, "run.dir=whole")
    run(train, *typed, *first, "run.dir=moved", "train.max_steps=3")
    run(train, *typed, *then, "run.dir=moved")
    torch.testing.assert_close(weights(Path("moved")), weights(Path("whole")), rtol=1e-3, atol=1e-3)


def test_a_checkpoint_that_was_written_during_training_is_that_of_its_step(exact):
    typed = [*training("classify", None), *ON_GPU, "data.val_path=null", "optimizer=sgd", "optimizer.lr=0.01"]
    typed += ["train.accumulate=2", "train.ema_decay=0.9", "train.keep_checkpoints=all"]
    run(train, *typed, "run.dir=run", "train.checkpoint_every=1")
    expected, saved = weights(Path("run")), sorted(Path("run/checkpoints").iterdir())
    assert len(saved) == 15
    for path in [*saved[3:], Path("run/model.pt"), Path("run/result.json")]:
        path.unlink()
    assert run(train, *typed, "run.dir=run")["resumed_from_step"] == 3
    torch.testing.assert_close(weights(Path("run")), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("task", ["classify", "clm"])
def test_a_compiled_model_learns_what_a_plain_one_does(task, tokenizer, exact):
    typed = [*training(task, tokenizer), *ON_GPU]
    plain_run, compiled = (run(train, *typed, f"run.dir={own}", f"train.compile={own}") for own in ("false", "true"))
    assert compiled["val_loss"] == pytest.approx(plain_run["val_loss"], rel=0.02)
