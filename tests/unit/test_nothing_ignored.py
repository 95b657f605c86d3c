"""A setting acts or draws a message, and a user's draws follow the step."""

import logging

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import headrace
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.pipeline.describe import describe
from tests.support.tables import IDS, assert_same, column, encode, labelled, photos, pixels, raw, snapshot, write


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["+data.columns.imgae=id"], r"reads no data\.columns\.imgae\. Did you mean image"),
        (["task=raw", "augment=cifar"], "augment transforms images, which task=raw does not decode"),
        (["task=raw", "val_augment=[{_target_: albumentations.Blur}]"], "val_augment transforms images"),
        (["lr=0.1"], r"Did you mean optimizer\.lr"),
        (["+learning_rate=0.1"], r"Did you mean optimizer\.lr"),
    ],
)
def test_a_setting_that_asks_for_what_would_not_happen_is_refused(table, settings, message):
    with pytest.raises(HeadraceError, match=message):
        photos(table, *settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["text.max_length=9"], "text.max_length has no effect with task=classify."),
        (["data.columns.text=id"], "data.columns.text has no effect with task=classify."),
        (["task=raw"], "image_size has no effect with task=raw."),
        (["snapshot.size=64"], "snapshot.size has no effect with snapshot.enabled=false."),
        (["augment=flip_cutout"], "image_size=16 has no effect, since augment gives 48×40 pixels."),
    ],
)
def test_an_idle_setting_is_warned_of(table, caplog, settings, message):
    photos(table)
    photos(table, *settings)
    assert caplog.messages == [message]


def test_a_snapshot_smaller_than_the_training_size_is_warned_of(table, caplog, jobs_here):
    snapshot(table, "snapshot.size=8")
    assert "set snapshot.size=16 or more" in caplog.text


def test_a_values_type_does_not_depend_on_how_its_key_ends():
    typed = ["model.args.dropout=0.2", "model.args.drop_path=0.1", "model.args.class_weight=[1,2]", "run.dir=/007"]
    settings = load_settings([*typed, "sampling.weight=1e3"])
    assert settings.model.args == {"dropout": 0.2, "drop_path": 0.1, "class_weight": [1, 2]}
    assert settings.sampling.weight == "1e3"


class OwnFlip(v2.RandomHorizontalFlip):
    pass


@pytest.mark.parametrize("flip", [OwnFlip(1), torch.nn.Sequential(v2.RandomHorizontalFlip(1)), v2.functional.hflip])
def test_torchvision_acts_in_any_wrapping(tmp_path, flip):
    path = write(tmp_path / "t.parquet", {"image": [encode(pixels(0), "PNG")], "label": [0]})
    pipe = headrace.load(f"data.path={path}", "loader.batch_size=1", augment=[flip])
    assert np.array_equal(pipe.batch(0)["image"][0], pixels(0)[:, ::-1])


@pytest.mark.parametrize(
    ("condition", "ids"),
    [
        ("id BETWEEN SYMMETRIC 2 AND 1", [1, 2]),
        ("id NOT BETWEEN SYMMETRIC 2 AND 1", [0, 3]),
        ("6 / id > 2", [1, 2]),
        ("6 % id IS NULL", [0]),
        ("NOT 6.5 % (id - 1) > 0.6", [0, 2, 3]),
    ],
)
def test_a_filter_means_what_it_does_in_sql(tmp_path, condition, ids):
    assert column(write(tmp_path / "t.parquet", {"id": range(4)}, 2), "id", f"data.filter={condition}") == ids


@pytest.mark.parametrize("condition", ["CAST(id AS VARCHAR(1)) = '1'", "CAST('1' AS DATE FORMAT 'YY') IS NULL"])
def test_sql_with_a_part_that_would_be_ignored_is_refused(tmp_path, condition):
    with pytest.raises(HeadraceError, match="not supported"):
        raw(write(tmp_path / "t.parquet", {"id": [12]}), "[id]", f"data.filter={condition}")


NOISE = A.Compose([A.GaussNoise(p=1), A.OneOf([A.HorizontalFlip(p=1), A.VerticalFlip(p=1)], p=1)])


@pytest.mark.parametrize("step", [lambda image: NOISE(image=image), lambda image: A.GaussNoise(p=1)(image=image)])
def test_albumentations_inside_a_users_step_draws_from_the_samples_key(table, step):
    settings = {"data": {"path": table}, "shuffle": {"enabled": False}, "loader": {"batch_size": 120}}
    pipe = headrace.load(**settings, augment=[step])
    assert_same(pipe.batch(0), pipe.batch(0))
    assert np.array_equal(pipe.batch(0)["image"][60:], pipe.batch(0, 1, 2)["image"])
    assert not np.array_equal(pipe.batch(0)["image"], pipe.batch(1)["image"])
    assert NOISE.random_generator is vars(NOISE)["random_generator"]


def drawing_collate(samples):
    return {"x": [np.random.rand(), torch.rand(()).item()]}


def test_a_users_collate_draws_from_the_step(table):
    pipe = raw(table, "[id]", f"task.samples.collate={{_target_: {__name__}.drawing_collate}}")
    assert_same(pipe.batch(1), pipe.batch(1))
    assert not set(pipe.batch(0)["x"]) & set(pipe.batch(1)["x"])


def test_a_state_does_not_load_under_another_image_root(table):
    state = photos(table, "data.image_root=/one").loader().state_dict()
    with pytest.raises(HeadraceError, match=r'data\.image_root was "/one"'):
        photos(table, "data.image_root=/other").restored(state)


@pytest.mark.parametrize(
    "setting",
    [
        "data.path=ftp://me:a/HUSH@host/t",
        "data.val_path=ftp://me:a@HUSH@host/t",
        "run.dir=https://HUSH@host/t",
        "data.path=https://host/t.parquet?X-Amz-Date=1&X-Amz-Signature=HUSH",
        "logging.wandb_args.settings.api_key=HUSH",
        "logging.wandb_args.key=HUSH",
        "model.args.accessToken=HUSH",
    ],
)
def test_a_secret_is_neither_printed_nor_saved(setting):
    assert "HUSH" not in load_settings([setting]).as_yaml() + str(HeadraceError(setting if "://" in setting else ""))


@pytest.mark.parametrize("url", ["http://host:9000/a@b", "abfs://box@account/t", "https://host/t?download=true"])
def test_a_url_without_a_secret_is_shown_whole(url):
    assert url in load_settings([f"data.path={url}"]).as_yaml()


def test_control_characters_do_not_reach_the_terminal(tmp_path, caplog):
    labelled(tmp_path / "\x1b[2J.parquet", ["a\x1b[31m", "b\nforged", "\u202ec", "d"])
    lines = list(describe(load_settings([f"data.path={tmp_path}", *IDS])))
    assert r"  b\nforged: 1" in lines
    logging.getLogger("headrace").warning("%s", "\x07")
    assert all(line.isprintable() for line in [*lines, *caplog.messages, str(HeadraceError("\x1b"))])
