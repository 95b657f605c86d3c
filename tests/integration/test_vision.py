"""The image tasks learn, and their saved models score, predict and load from the file alone."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import headrace
from app import describe
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from tests.support.runs import launch_here, same_weights, train_here, weights
from tests.support.scenes import COCO, patches, plain, scene
from tests.support.tables import encode, pixels, write
from tests.support.texts import sentences
from train.state.run_dir import RunDir
from train.workflows.evaluate import evaluate
from train.workflows.predict import predict

SMALL = ["image_size=32", "loader.batch_size=16", "optimizer.lr=0.004", "model.args.width=8"]
WHOLE = "augment=[{_target_: torchvision.transforms.v2.Resize, size: [32, 32]}]"
CROPS = "augment=[{_target_: torchvision.transforms.v2.RandomResizedCrop, size: 32, scale: [0.7, 1]}]"
TASKS = {
    "segment": (["augment=letterbox"], "miou", 0.85),
    "multilabel": ([WHOLE, "data.columns.label=tags", "batch_mix.mixup=0.2"], "f1", 0.97),
    "regress": ([WHOLE, "data.columns.label=count"], "r2", 0.85),
    "contrastive": ([CROPS], "accuracy", 0.5),  # chance is 1 in 63
    "clip": ([WHOLE, "text.vocab_size=6"], "accuracy", 0.22),  # eight captions, so about 8 in 32 is the most
}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write(tmp_path_factory.mktemp("shapes") / "t.parquet", patches(192), 20)


def predicted(model, path, *overrides, out="out", launch=launch_here):
    settings = load_settings([f"model.init_from={model}", f"data.path={path}", f"predict.out={out}", *overrides])
    predict(settings, lambda event: None, launch)
    return pq.read_table(out).to_pydict()


def scored(model, path, *overrides):
    settings = load_settings([f"model.init_from={model}", f"data.path={path}", "run.dir=scored", *overrides])
    return evaluate(settings, RunDir(settings), launch_here)


@pytest.mark.parametrize("task", TASKS)
def test_a_task_learns_is_drawn_and_its_file_is_enough(shapes, tmp_path, task):
    overrides, metric, least = TASKS[task]
    typed = [
        f"data.path={shapes}",
        "data.filter=id >= 32",
        "data.val_filter=id < 32",
        f"task={task}",
        *SMALL,
        *overrides,
    ]
    found = train_here(tmp_path, *typed, "train.epochs=12", "logging.tensorboard=true")
    assert found[f"val_{metric}"] >= least
    describe.main(load_settings([*typed, "describe.step=0"]))
    assert np.asarray(Image.open("batch-0.png")).std() > 30

    again = scored(tmp_path / "model.pt", shapes, "data.filter=id < 32")
    assert again[f"val_{metric}"] == pytest.approx(found[f"val_{metric}"], abs=1e-4)
    truth = pq.read_table(shapes).slice(0, 32)
    unlabelled = write(Path("new.parquet"), truth.select(["image"]))
    rows = predicted(tmp_path / "model.pt", unlabelled)["prediction"]
    model, preprocess = headrace.load_model(tmp_path / "model.pt")
    outputs = model(preprocess(truth["image"].to_pylist())).detach().numpy()
    if task == "segment":
        masks = [np.stack([Image.open(io.BytesIO(png)) for png in own]) for own in (rows, truth["mask"].to_pylist())]
        assert (masks[0] == masks[1]).mean() > 0.96 and outputs.shape == (32, 4, 32, 32)
        assert [own["class"] for own in found["per_class"]] == [0, 1, 2, 3] and (tmp_path / "confusion.png").exists()
    elif task == "multilabel":
        assert list(map(sorted, rows)) == [sorted(np.array(preprocess.classes)[own > 0]) for own in outputs]
        assert np.mean([set(a) == set(b) for a, b in zip(rows, truth["tags"].to_pylist(), strict=True)]) > 0.9
    else:
        np.testing.assert_allclose(rows, outputs, rtol=1e-4, atol=1e-4)
    if task == "regress":
        assert np.abs(rows - truth["count"].to_numpy()).mean() == pytest.approx(found["val_mean_absolute_error"], 1e-3)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Trained by the shipped recipe, on seven classes that are numbers with gaps, in a column of another name."""
    folder = tmp_path_factory.mktemp("classifier")
    kinds = np.arange(210) % 7
    images = [encode(pixels(kind) // 2 + pixels(100 + n) // 2) for n, kind in enumerate(kinds)]
    path = write(folder / "t.parquet", {"photo": images, "kind": (kinds * 5000).astype(np.int32), "id": range(210)}, 25)
    typed = ["experiment=imagenet", f"data.path={path}", "data.columns.image=photo", "data.columns.label=kind"]
    typed += ["model.name=cnn", "~model.args.drop_path_rate", "image_size=16", "loader.batch_size=14", "train.epochs=6"]
    return folder, path, train_here(folder / "run", *typed, "data.val_fraction=0.3", "train.ema_decay=0.9")


def test_predictions_reproduce_validation_and_its_figures_for_each_class(classifier):
    folder, path, found = classifier
    rows = predicted(
        folder / "run/model.pt", path, "data.val_fraction=0.3", "data.keep=[kind]", "predict.embeddings=true"
    )
    truth, said = np.array(rows["kind"]), np.array(rows["prediction"])
    assert 0.3 < found["val_accuracy"] == pytest.approx((truth == said).mean())
    assert found["val_top5_accuracy"] == pytest.approx(
        np.mean([a in b for a, b in zip(truth, rows["top_classes"], strict=True)])
    )
    for own in found["per_class"]:
        assert own["recall"] == pytest.approx((said[truth == own["class"]] == own["class"]).mean())
    assert pq.read_table("out").schema.field("prediction").type == pa.int32()
    assert np.shape(rows["embedding"]) == (len(truth), 96 * 9)
    assert np.asarray(Image.open(folder / "run/confusion.png")).std() > 10


def test_every_row_is_written_once_with_bad_ones_marked_and_a_stopped_run_goes_on(classifier, tmp_path):
    model, images = classifier[0] / "run/model.pt", [encode(pixels(n)) for n in range(50)]
    images[0], images[33] = None, b"junk"
    kept = {"when": pa.array(range(50), pa.timestamp("ms")), "n": [None, *range(49)], "tags": [["a"]] * 50}
    path = write(tmp_path / "day=1/t.parquet", {"image": pa.array(images, pa.binary()), **kept}, 7).parent.parent
    typed = [
        "data.keep=[when,n,tags,day]",
        "loader.batch_size=4",
        "predict.file_rows=12",
        "data.filter=n != 20 OR n IS NULL",
    ]
    whole = predicted(model, path, *typed)
    assert whole["source_row"] == [n for n in range(50) if n != 21] and set(whole["day"]) == {1}
    assert whole["when"] == kept["when"].take(whole["source_row"]).to_pylist()
    bad = {row: error for row, error in zip(whole["source_row"], whole["error"], strict=True) if error}
    assert list(bad) == [0, 33] and "not an image" in bad[33] and whole["prediction"].count(None) == 2

    for name in ("part-00002.parquet", "_SUCCESS"):
        Path("out", name).unlink()
    write(tmp_path / "day=2/t.parquet", {"image": images[1:3], "n": [1, 2]})
    starts = []
    assert whole == predicted(
        model,
        path,
        *typed,
        launch=lambda job, *rest: starts.append(job.step_range.start_step) or launch_here(job, *rest),
    )
    assert starts == [6]
    with pytest.raises(HeadraceError, match=r"predict\.top was 5"):
        predicted(model, path, *typed, "predict.top=1")
    with pytest.raises(HeadraceError, match="never overwritten"):
        predicted(model, path, out=path)


@pytest.mark.parametrize(
    "typed", ["predict.min_score=0.1", "data.max_bad_rows=3", "data.keep=[prediction]", "task=detect", "run.dir=x"]
)
def test_a_setting_that_cannot_act_on_predictions_is_refused(classifier, typed):
    with pytest.raises(HeadraceError, match=typed.partition("=")[0]):
        predicted(classifier[0] / "run/model.pt", classifier[1], typed)


@pytest.mark.parametrize(
    "planted",
    [
        {"_target_": "pathlib.Path.touch"},
        {"_target_": "headrace.Letterbox", "size": {"_target_": "logging.FileHandler", "filename": "ran"}},
    ],
)
def test_a_file_does_not_choose_the_code_that_runs(classifier, planted):
    torch.save(torch.load(classifier[0] / "run/model.pt") | {"validation_transforms": [planted]}, "model.pt")
    with pytest.raises(HeadraceError, match="Give it again"):
        headrace.load_model("model.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(("images", "cause"), [([], "an empty list"), ([b"<html>"], "that image")])
def test_what_cannot_be_preprocessed_is_named(classifier, images, cause):
    with pytest.raises(HeadraceError, match=f"Cannot preprocess {cause}"):
        headrace.load_model(classifier[0] / "run/model.pt").preprocess(images)


def test_a_model_loads_in_a_script_that_is_itself_called_train(classifier):
    script = f"import headrace; print(len(headrace.load_model({str(classifier[0] / 'run/model.pt')!r})[1].classes))"
    Path("train.py").write_text(script)
    assert subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, check=True).stdout == "7\n"


def test_boxes_are_predicted_in_the_stored_images_pixels(tmp_path):
    path = write(tmp_path / "t.parquet", plain() | {"image": [scene()] * 8})
    typed = ["task=detect", "augment=[{_target_: headrace.Letterbox, size: 64}]", "loader.batch_size=4"]
    train_here(tmp_path / "run", f"data.path={path}", *typed, "train.epochs=25", "optimizer.lr=0.003")
    large = write(
        tmp_path / "new.parquet", {"image": [encode(Image.open(io.BytesIO(scene())).resize((360, 240)), "PNG")]}
    )
    best = {box["label"]: box["box"] for box in reversed(predicted(tmp_path / "run/model.pt", large)["prediction"][0])}
    for label, (x, y, w, h) in zip(("blue", "red"), COCO, strict=True):
        np.testing.assert_allclose(best[label], 3 * np.array([x, y, x + w, y + h]), atol=18)


def test_a_text_classifier_predicts_and_loads(text_settings, tmp_path):
    columns = sentences(120)
    train_here(tmp_path / "run", *text_settings(columns), "train.epochs=3", "model.args.width=16")
    rows = predicted(tmp_path / "run/model.pt", write(Path("new.parquet"), {"text": [*columns["text"], None]}))
    model, preprocess = headrace.load_model(tmp_path / "run/model.pt")
    expected = [preprocess.classes[n] for n in model(**preprocess.texts(columns["text"])).argmax(dim=1)]
    assert (rows["prediction"], rows["error"][-1]) == ([*expected, None], "it has no text")


def test_the_average_is_what_is_saved_and_it_resumes_exactly(table, tmp_path):
    typed = [
        f"data.path={table}",
        *SMALL,
        "train.epochs=2",
        "train.ema_decay=0.25",
        "task.objective.label_smoothing=0.1",
    ]
    typed += ["train.decay_norms_and_biases=false", "batch_mix.cutmix=1"]
    train_here(tmp_path / "whole", *typed)
    train_here(tmp_path / "parts", *typed, "train.max_steps=13")
    before = weights(tmp_path / "parts")
    train_here(tmp_path / "parts", *typed)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    state = torch.load(tmp_path / "whole/checkpoints/step-000000014.pt")
    torch.testing.assert_close(
        weights(tmp_path / "whole")["0.weight"], before["0.weight"].lerp(state["model"]["0.weight"], 0.75)
    )
    assert [(len(group["params"]), group["weight_decay"]) for group in state["optimizer"]["param_groups"]] == [
        (4, 0.05),
        (7, 0),
    ]


def test_smoothed_and_mixed_losses_are_torchs():
    from train.objectives.classify import Classifier

    logits, labels, weight = torch.randn(4, 3), torch.tensor([0, 1, 2, 2]), torch.tensor([0, 0.3, 1, 0.5])
    batch = {"label": labels, "mix_label": labels.flip(0), "mix_weight": weight, "valid": torch.ones(4, dtype=bool)}
    facts = {"counters": [], "mean": [0] * 3, "std": [1] * 3}
    objective = Classifier(load_settings().model, facts, label_smoothing=0.2)
    each = torch.nn.CrossEntropyLoss(reduction="none", label_smoothing=0.2)
    expected = ((1 - weight) * each(logits, labels) + weight * each(logits, labels.flip(0))).sum()
    torch.testing.assert_close(
        objective.loss(lambda _: logits, batch | {"image": torch.zeros(4, 1, 1, 3)})[0], expected
    )


@pytest.mark.release
def test_a_compiled_model_trains_alike_and_is_saved_plainly(table, tmp_path):
    typed = [f"data.path={table}", *SMALL, "train.epochs=1", "model.args.dropout=0", "optimizer=sgd"]
    train_here(tmp_path / "eager", *typed)
    train_here(tmp_path / "compiled", *typed, "train.compile=true")
    torch.testing.assert_close(weights(tmp_path / "compiled"), weights(tmp_path / "eager"), rtol=1e-2, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("engine", [pytest.param("ray", marks=pytest.mark.xdist_group("ray")), "local"])
def test_two_ranks_predict_what_one_does(classifier, engine, request):
    if engine == "ray":
        request.getfixturevalue("cluster")
    from train.workflows.fit import on_engine

    model, typed = classifier[0] / "run/model.pt", ["data.keep=[id]", "loader.batch_size=16", "predict.file_rows=64"]
    alone = predicted(model, classifier[1], *typed, out="alone")
    together = predicted(model, classifier[1], *typed, f"engine={engine}", "scale.workers=2", launch=on_engine)
    assert (together["id"], together["prediction"]) == (list(range(210)), alone["prediction"])
    assert json.loads(Path("out/_predict.json").read_text())["version"] == 1
