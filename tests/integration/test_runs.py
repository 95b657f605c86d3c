"""Run folders, checkpoints and the loop. Ray is left out here; test_ray.py and tests/system put it in."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch

from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.loader.device import without_blank_rows
from headrace.loader.images import Normalizer
from tests.support.runs import result, same_weights, train_here
from tests.support.s3 import KEY, SECRET
from tests.support.tables import photo_table
from train.models.vision import small_cnn
from train.schedules import cosine
from train.state.run_dir import RunDir


@pytest.fixture
def train(table):
    small = ["image_size=16", "loader.batch_size=16", "train.epochs=2", "model.args.width=4", "data.val_fraction=0.2"]
    return lambda folder, *overrides: train_here(folder, f"data.path={table}", *small, *overrides)


def test_stopping_and_resuming_anywhere_ends_on_the_same_weights(train, tmp_path):
    whole = train(tmp_path / "whole")
    for stop in (1, whole["steps"] // 2, whole["steps"] - 1):
        assert train(tmp_path / "parts", f"train.max_steps={stop}", "loader.actors=3")["steps"] == stop
        assert not same_weights(tmp_path / "whole", tmp_path / "parts")
    assert train(tmp_path / "parts") == whole | {"resumed_from_step": stop}
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    assert train(tmp_path / "parts") == whole | {"resumed_from_step": whole["steps"]}
    assert train(tmp_path / "parts", "train.epochs=4")["steps"] == 2 * whole["steps"]


def test_every_row_is_accounted_for_and_the_model_loads_with_plain_torch(train, tmp_path):
    found = train(tmp_path, "data.val_fraction=0", "data.filter=id >= 20", "data.val_filter=id < 13")
    assert found == result(tmp_path)
    assert (found["steps"], found["resumed_from_step"], found["val_rows"]) == (12, 0, 13)
    assert [found["rows"][key] for key in ("found", "filtered", "in_each_epoch", "dropped_at_tail")] == [120, 20, 96, 4]
    saved = torch.load(tmp_path / "model.pt")
    assert (saved["classes"], saved["model_name"], saved["image_size"]) == ([0, 1, 2, 3], "cnn", 16)
    assert (saved["mean"], saved["std"]) == ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    small_cnn(4, image_size=16, **saved["model_args"]).load_state_dict(saved["model"])


def test_a_run_without_validation_reports_none(train, tmp_path):
    found = train(tmp_path, "data.val_fraction=0", "train.max_steps=1")
    assert (found["val_rows"], found["val_accuracy"]) == (0, None)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("seed=1", "seed was 0, and is now 1"),
        ("loader.batch_size=8", "loader.batch_size was 16"),
        ("loader.drop_last=false", "loader.drop_last"),
        ("loader.fast_path=false", "loader.fast_path"),
        ("augment=cifar", "augment was"),
        ("image_size=20", "image_size"),
        ("data.filter=label < 3", "data.filter"),
        ("data.val_fraction=0.3", "data.val_fraction"),
        ("shuffle.window_rows=30", "shuffle.window_rows"),
        ("data.columns.label=id", "data.columns.label"),
        ("snapshot.enabled=true", "snapshot.enabled"),
        ("model=resnet18", "model was"),
    ],
)
def test_another_recipe_is_refused_by_name_and_loses_nothing(train, tmp_path, override, named):
    train(tmp_path, "train.max_steps=1")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(HeadraceError, match=named):
        train(tmp_path, override)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_an_edited_step_is_refused_unless_accepted(train, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    augment = "augment=[{_target_: edited.step}]"
    (tmp_path / "edited.py").write_text("def step(image):\n    return image\n")
    train(tmp_path / "run", augment, "train.max_steps=1")
    (tmp_path / "edited.py").write_text("def step(image):\n    return image // 2\n")
    monkeypatch.delitem(sys.modules, "edited")
    with pytest.raises(HeadraceError, match=r"the code of edited\.step changed"):
        train(tmp_path / "run", augment)
    assert train(tmp_path / "run", augment, "run.accept_changed_code=true")["resumed_from_step"] == 1


def test_a_resume_ignores_new_files_and_refuses_changed_ones(train, tmp_path, caplog):
    lake, run = photo_table(tmp_path / "lake"), tmp_path / "run"
    train(tmp_path / "whole", f"data.path={lake}")
    train(run, f"data.path={lake}", "train.max_steps=3")
    moved = shutil.move(lake, tmp_path / "moved")
    shutil.copytree(moved / "label=0", moved / "label=9")
    assert train(run, f"data.path={moved}")["resumed_from_step"] == 3
    assert "Ignoring 1 new file(s) in data.path, such as label=9/0.parquet" in caplog.text
    assert same_weights(tmp_path / "whole", run)
    os.utime(moved / "label=2/0.parquet", (1, 1))
    with pytest.raises(HeadraceError, match=r"label=2/0\.parquet has been rewritten"):
        train(run, f"data.path={moved}")
    (moved / "label=1/0.parquet").unlink()
    with pytest.raises(HeadraceError, match=r"label=1/0\.parquet is missing"):
        train(run, f"data.path={moved}")


def test_checkpoints_are_few_versioned_and_never_half_written(train, tmp_path, monkeypatch):
    train(tmp_path, "train.max_steps=4", "train.checkpoint_every=1")
    folder = tmp_path / "checkpoints"
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        with pytest.raises(HeadraceError, match="No space left"):
            train(tmp_path)
    assert sorted(path.name for path in folder.iterdir()) == ["step-000000003.pt", "step-000000004.pt"]
    newest = folder / "step-000000004.pt"
    torch.save(torch.load(newest) | {"version": 2}, newest)
    with pytest.raises(HeadraceError, match="format version 2; upgrade"):
        train(tmp_path)
    newest.write_bytes(newest.read_bytes()[:100])
    before = (older := folder / "step-000000003.pt").read_bytes()
    older.write_bytes(b"")
    with pytest.raises(HeadraceError, match=r"000004\.pt is damaged.*\n.*000003\.pt is damaged \(it does not begin"):
        train(tmp_path)
    older.write_bytes(before)
    assert train(tmp_path)["resumed_from_step"] == 3


def test_a_folder_in_other_use_is_left_alone(train, tmp_path):
    with (
        RunDir(load_settings([f"run.dir={tmp_path}"])).locked(),
        pytest.raises(HeadraceError, match="in use by another"),
    ):
        train(tmp_path)
    (tmp_path / "model.pt").write_text("precious")
    with pytest.raises(HeadraceError, match="another program's model"):
        train(tmp_path)


def test_a_run_on_s3_resumes_and_saves_no_secret(train, table, tmp_path, s3, upload):
    url = upload(table)
    remote = [f"{url}-run", f"data.path={url}", *s3.overrides]
    train(*remote, "train.max_steps=2")
    assert train(*remote)["resumed_from_step"] == 2
    s3.fs.get(f"{url}-run", str(tmp_path / "fetched"), recursive=True)
    train(tmp_path / "local")
    assert same_weights(tmp_path / "local", tmp_path / "fetched")
    for path in (tmp_path / "fetched").rglob("*.*"):
        content = b"".join(np.load(path).values()) if path.suffix == ".npz" else path.read_bytes()
        assert SECRET.encode() not in content
        assert KEY.encode() not in content


@pytest.mark.parametrize(("model", "size"), [("resnet10t", 32), ("test_vit", 32)])
def test_timm_models_train_at_the_configured_size(table, tmp_path, model, size):
    typed = [f"data.path={table}", f"model={model}", f"image_size={size}", "loader.batch_size=4", "train.max_steps=1"]
    assert train_here(tmp_path, *typed)["steps"] == 1


def test_an_unknown_model_or_a_foreign_record_is_named(train, tmp_path):
    with pytest.raises(HeadraceError, match=r"model=resnett18 is neither.*Did you mean resnet18"):
        train(tmp_path, "model=resnett18")
    (tmp_path / "run.json").write_text(json.dumps({"version": 9}))
    with pytest.raises(HeadraceError, match="format version 9"):
        train(tmp_path)


def test_the_device_step_matches_albumentations():
    import albumentations as A

    images = np.random.default_rng(0).integers(0, 256, (2, 5, 6, 3), np.uint8)
    normalize = A.Normalize()
    expected = np.stack([normalize(image=image)["image"] for image in images]).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(Normalizer(normalize.mean, normalize.std)(torch.from_numpy(images)), expected, atol=1e-5)


def test_padding_rows_are_filled_with_real_ones_for_the_model():
    batch = without_blank_rows(
        {"valid": np.array([True, True, False, False, False]), "image": np.array([7, 8, 0, 0, 0])}
    )
    assert (batch["image"].tolist(), batch["valid"].sum()) == ([7, 8, 7, 8, 7], 2)


def test_the_rate_warms_up_and_then_follows_a_cosine():
    assert [round(cosine(step, 10, 0.2), 3) for step in (0, 1, 2, 6, 9)] == [0.5, 1, 1, 0.5, 0.038]
