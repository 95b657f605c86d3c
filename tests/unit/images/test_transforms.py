"""Lists of transforms in the config."""

import random

import numpy as np
import pytest

from headrace.errors import HeadraceError
from tests.support.tables import assert_same, encode, epoch, joined, photos, pixels, write

RESIZE = "{_target_: albumentations.Resize, height: 12, width: 20}"


def listed(*steps):
    return f"augment=[{', '.join(steps)}]"


@pytest.fixture
def copies(tmp_path):
    return write(tmp_path / "t.parquet", {"image": [encode(pixels(0))] * 64, "label": [0] * 64})


@pytest.mark.parametrize(
    "augment",
    [
        "augment=imagenet",
        listed(
            "{_target_: albumentations.OneOf, p: 1, transforms: "
            "[{_target_: albumentations.GaussNoise}, {_target_: albumentations.Rotate}]}"
        ),
        listed(RESIZE, "{_target_: tests.support.user_code.noise}"),
        listed("{_target_: tests.support.user_code.GlobalNoise}"),
    ],
)
def test_draws_depend_on_seed_epoch_and_row_alone(copies, augment):
    pipe = photos(copies, augment, "shuffle.enabled=false")
    first, second, other_seed = (
        epoch(pipe),
        epoch(pipe, 1),
        epoch(photos(copies, augment, "shuffle.enabled=false", "seed=1")),
    )
    assert len({image.tobytes() for image in first["image"]}) > 50
    for other in (second, other_seed):
        assert sum(np.array_equal(a, b) for a, b in zip(first["image"], other["image"], strict=True)) < 4
    assert_same(
        pipe.batch(3), joined(photos(copies, augment, "shuffle.enabled=false").batch(3, rank, 4) for rank in range(4))
    )
    shuffled = epoch(photos(copies, augment, "loader.batch_size=32"))
    np.testing.assert_array_equal(shuffled["image"], first["image"][shuffled["row_id"]])


def test_two_flips_on_the_general_path_are_independent(copies):
    flips = listed("{_target_: albumentations.HorizontalFlip}", "{_target_: albumentations.VerticalFlip}")
    assert len({image.tobytes() for image in epoch(photos(copies, flips, "loader.fast_path=false"))["image"]}) == 4


def test_asking_for_a_batch_leaves_global_generators_alone(copies):
    pipe = photos(copies, listed("{_target_: tests.support.user_code.GlobalNoise}"))
    before = random.getstate(), np.random.get_state()[1].tolist()
    pipe.batch(0)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_function_gets_its_arguments_and_validation_gets_the_same_size(table):
    plain = photos(table, listed(RESIZE), "data.val_filter=id < 8").batch(0)["image"]
    pipe = photos(
        table, listed(RESIZE, "{_target_: tests.support.user_code.brighten, by: 10}"), "data.val_filter=id < 8"
    )
    np.testing.assert_array_equal(pipe.batch(0)["image"], np.minimum(plain.astype(int) + 10, 255))
    assert pipe.validation.batch(0)["image"].shape == (8, 12, 20, 3)


def test_a_closing_normalize_configures_the_device_step(table):
    closing = (
        "{_target_: albumentations.Normalize, mean: 0.5, std: [0.1, 0.2, 0.3]}",
        "{_target_: albumentations.pytorch.ToTensorV2}",
    )
    pipe = photos(table, listed(RESIZE, *closing))
    assert pipe.batch(0)["image"].dtype == np.uint8
    facts = pipe.split.samples.facts()
    assert (facts["image_size"], facts["mean"], facts["std"]) == ([12, 20], [0.5] * 3, [0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["{_target_: albumentations.HorizontalFlop}"], "Did you mean HorizontalFlip"),
        (["{_target_: albumentations.Blur, blur_limt: 3}"], "blur_limt"),
        (["{_target_: albumentations.Resize, height: 0, width: 3}"], "cannot build albumentations.Resize"),
        (["{_target_: nowhere.step}"], "cannot import nowhere.step"),
        (["{p: 1}"], "needs a `_target_`"),
        (["{_target_: albumentations.Normalize}", RESIZE], "Normalize must close the list"),
        (["{_target_: albumentations.ToFloat}"], "gave float32"),
        (["{_target_: tests.support.user_code.explode}"], r"row 0 of .*label=0/0.parquet: .*explode raised KeyError"),
    ],
)
def test_a_faulty_list_fails_before_anything_starts(table, steps, message):
    with pytest.raises(HeadraceError, match=f"augment.*{message}"):
        photos(table, listed(*steps))


@pytest.mark.parametrize(
    ("step", "message"),
    [("HorizontalFlip", "comes out 30×20 pixels"), ("CenterCrop, height: 25, width: 25", "does not fit in 30×20")],
)
def test_an_image_that_does_not_fit_is_named(tmp_path, step, message):
    images = [encode(pixels(0))] * 7 + [encode(pixels(0, 20, 30))]
    path = write(tmp_path / "t.parquet", {"image": images, "label": [0] * 8})
    with pytest.raises(HeadraceError, match=f"augment failed on row 7 of {path}: .*{message}"):
        photos(path, listed(f"{{_target_: albumentations.{step}}}")).batch(0)
