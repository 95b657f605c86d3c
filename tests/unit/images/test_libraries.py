"""The transforms of torchvision and timm on the fast path, against those libraries themselves."""

import random
import subprocess
import sys

import albumentations as A
import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from timm.data import auto_augment
from torchvision import transforms
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

import headrace
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.images import adjustments
from headrace.images.fast_path import fast_ops
from headrace.images.live import as_targets
from headrace.images.normalize import split_off_normalize
from headrace.order.draws import derive
from headrace.pipeline.describe import describe
from tests.support.distributions import assert_same_distribution
from tests.support.tables import assert_same, difference, encode, epoch, joined, photos, pixels, write

V2 = "torchvision.transforms.v2"
IMAGE = (pixels(3, 45, 62) * 0.7 + 30).astype(np.uint8)


@pytest.fixture
def load(tmp_path):
    path = write(tmp_path / "t.parquet", {"image": [encode(IMAGE, "PNG")] * 64, "label": [0] * 64})
    return lambda *overrides, **settings: headrace.load(f"data.path={path}", *overrides, **settings)


def is_fast(pipe):
    return not pipe.split.samples.images.augmenter.per_image_transforms


def drawn(transform, count=1500):
    """Many results of a transform: on the fast path, and from its own library."""
    ours = np.repeat(IMAGE[None], count, axis=0)
    for number, op in enumerate(fast_ops(*as_targets(transform, "augment"))):
        ours = op.apply(ours, derive(number, np.arange(count)))
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    if isinstance(transform, v2.RandomErasing):
        return ours, np.stack([transform(torch.tensor(IMAGE).permute(2, 0, 1)).permute(1, 2, 0) for _ in ours])
    return ours, np.stack([transform(Image.fromarray(IMAGE)) for _ in ours])


@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize((20, 33))],
        [v2.Resize(21, "bicubic"), v2.CenterCrop(18)],
        [transforms.Resize(70, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop((61, 64))],
        [v2.Resize(None, max_size=40), v2.CenterCrop(40)],
        [v2.Resize(40, max_size=50), v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1)],
        [v2.Pad([1, 2, 3, 4], fill=(9, 8, 7)), v2.Pad([2, 5], padding_mode="reflect")],
        [v2.RandomCrop((51, 66), padding=[1, 2, 3, 4], padding_mode="edge")],
        [transforms.RandomCrop((51, 66), padding=[1, 2, 3, 4])],
        [v2.RandomSolarize(100, p=1), v2.Resize(30)],
    ],
)
def test_fixed_transforms_give_the_pixels_of_torchvision_on_pillow(load, steps):
    pipe = load(augment=steps)
    assert is_fast(pipe)
    expected = np.asarray(v2.Compose(steps)(Image.fromarray(IMAGE)), int)
    np.testing.assert_allclose(
        pipe.batch(0)["image"][0], expected, atol=1
    )  # Pillow may round its passes in either order


@pytest.mark.parametrize(
    ("name", "theirs", "amounts", "most"),
    [
        ("brightness", functional.adjust_brightness, [0.3, 1.7], 0.5),
        ("contrast", functional.adjust_contrast, [0.3, 1.7], 0.5),
        ("saturation", functional.adjust_saturation, [0, 1.7], 0.5),
        ("sharpness", functional.adjust_sharpness, [0.1, 1.9], 0.5),
        ("hue", functional.adjust_hue, [-0.4, 0.1], 2),
        ("posterize", functional.posterize, [1, 5, 8], 0),
        ("solarize", auto_augment.solarize, [0, 99.5, 128, 256], 0),
        ("solarize_add", auto_augment.solarize_add, [110], 0),
        ("autocontrast", lambda image, _: functional.autocontrast(image), [0], 0.02),
        ("equalize", lambda image, _: functional.equalize(image), [0], 0),
        ("invert", lambda image, _: functional.invert(image), [0], 0),
    ],
)
def test_each_adjustment_of_colours_matches(name, theirs, amounts, most):
    for amount in amounts:
        getattr(adjustments, name)(ours := IMAGE.copy(), amount)
        assert difference(ours, np.asarray(theirs(Image.fromarray(IMAGE), amount))) <= most


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_a_factor_too_large_for_the_fast_path_is_left_to_torchvision(load, name):
    pipe = load(augment=[jitter := v2.ColorJitter(**{name: (64, 64)})])
    assert not is_fast(pipe)
    expected = jitter(torch.from_numpy(IMAGE).permute(2, 0, 1)).permute(1, 2, 0)
    np.testing.assert_array_equal(pipe.batch(0)["image"][0], expected)


@pytest.mark.parametrize(
    ("pose", "theirs", "amount"),
    [
        ("shear_x", auto_augment.shear_x, 0.27),
        ("shear_y", auto_augment.shear_y, -0.27),
        ("shift_x", auto_augment.translate_x_abs, 7),
        ("shift_y", auto_augment.translate_y_abs, -7),
        ("rotate", auto_augment.rotate, 25),
    ],
)
@pytest.mark.parametrize(("interpolation", "resample"), [(0, 0), (1, 2), (2, 3)])
def test_each_pose_matches_inside_the_image(pose, theirs, amount, interpolation, resample):
    adjustments.Warp(getattr(adjustments, pose), interpolation, (1, 2, 3))(ours := IMAGE.copy(), amount)
    expected = np.asarray(theirs(Image.fromarray(IMAGE), amount, resample=resample, fillcolor=(1, 2, 3)))
    assert np.percentile(np.abs(ours.astype(int) - expected), 90) <= 2


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandAugment(),
        v2.RandAugment(3, 20, interpolation="bilinear", fill=128),
        v2.TrivialAugmentWide(),
        v2.ColorJitter(0.4, (0.5, 0.9), 0.8, 0.1),
        v2.RandomApply([v2.GaussianBlur(9, (1, 3)), v2.RandomGrayscale(0.5)], p=0.7),
        v2.RandomErasing(0.8, value=(0, 9, 255)),
        v2.RandomResizedCrop(24, interpolation="bicubic"),
        v2.RandomCrop(70, pad_if_needed=True),
        timm.data.rand_augment_transform("rand-m7-mstd0.5-inc1", {}),
        timm.data.rand_augment_transform("rand-m9-n3-mstd101", {}),
        timm.data.RandomResizedCropAndInterpolation(24, interpolation="random"),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_random_transforms_have_the_libraries_distributions(transform):
    def traits(images):
        noise = np.random.default_rng(len(images) + int(images.sum())).normal(0, 2, (len(images), 4))  # hides rounding
        images, height = images.astype(float), images.shape[1]
        parts = (
            images,
            images[:, : height // 3, :, :1],
            np.abs(images - images[..., ::-1]),
            images.std(1, keepdims=True),
        )
        return np.column_stack([part.mean(axis=(1, 2, 3)) for part in parts]) + noise

    assert_same_distribution(*map(traits, drawn(transform)))


def test_a_config_and_objects_give_the_same_batches_at_any_world_size(load):
    listed = [
        f"{{_target_: {V2}.ToImage}}",
        f"{{_target_: {V2}.RandomResizedCrop, size: 16, interpolation: bicubic}}",
        "{_target_: albumentations.HorizontalFlip}",
        "{_target_: timm.data.rand_augment_transform, config_str: rand-m9}",
        f"{{_target_: {V2}.RandomPerspective}}",
        "{_target_: torchvision.transforms.RandomRotation, degrees: 9}",
        "{_target_: timm.data.auto_augment_transform, config_str: v0, hparams: {translate_const: 4}}",
        f"{{_target_: {V2}.ToDtype, dtype: float32, scale: true}}",
        f"{{_target_: {V2}.Normalize, mean: [0.5], std: [0.25]}}",
        f"{{_target_: {V2}.RandomErasing, value: random}}",
    ]
    objects = [
        v2.Compose([v2.ToImage(), v2.RandomResizedCrop(16, interpolation=v2.InterpolationMode.BICUBIC)]),
        {"_target_": "albumentations.HorizontalFlip"},
        timm.data.rand_augment_transform("rand-m9"),
        v2.RandomPerspective(),
        transforms.RandomRotation(9),
        timm.data.auto_augment_transform("v0", {"translate_const": 4}),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.5], [0.25]),
        v2.RandomErasing(value="random"),
    ]
    pipe = load(f"augment=[{', '.join(listed)}]")
    assert_same(pipe.batch(1), joined(load(augment=objects).batch(1, rank, 4) for rank in range(4)))
    assert len({image.tobytes() for image in pipe.batch(1)["image"]}) == 64
    assert pipe.split.samples.facts()["std"] == [0.25] * 3


def test_timms_own_compose_is_wholly_on_the_fast_path_and_erases_with_normal_noise(load):
    options = {"auto_augment": "rand-m9-mstd0.5", "re_prob": 1, "re_mode": "pixel", "mean": [0.5] * 3, "std": [0.1] * 3}
    assert is_fast(load(augment=timm.data.create_transform(32, is_training=True, **options)))
    black = [v2.ColorJitter((0, 0)), *timm.data.create_transform(32, is_training=True, **options).transforms[-3:]]
    images = next(iter(load(augment=black).loader()))["image"]
    noise = images[images > -4.9]
    assert (noise.mean(), noise.std(), len(noise) / images.numel()) == pytest.approx((0, 1, 0.17), abs=0.04)


def test_the_loader_gives_what_timms_validation_transform_gives(load):
    transform = timm.data.create_transform(24, crop_pct=0.9, interpolation="bicubic")
    torch.testing.assert_close(
        next(iter(load(augment=transform).loader()))["image"][0], transform(Image.fromarray(IMAGE))
    )


@pytest.mark.parametrize("augment", ["imagenet", "none", "cifar", "letterbox", "simclr", "segment", "randaugment"])
def test_image_size_takes_a_height_and_a_width(table, augment):
    pipe = photos(table, f"augment={augment}", "image_size=[12,30]", "data.val_fraction=0.2")
    assert pipe.batch(0)["image"].shape == pipe.validation.batch(0)["image"].shape == (8, 12, 30, 3)


def test_validation_covers_an_oblong_size_without_zooming_further(load):
    pipe = load("image_size=[45,62]", "data.val_fraction=0.2", "loader.batch_size=4")
    np.testing.assert_array_equal(epoch(pipe.validation)["image"][0], IMAGE)


def test_describe_names_what_left_the_fast_path_and_its_cost(table):
    steps = f"[{{_target_: {V2}.Resize, size: [8, 8]}}, {{_target_: {V2}.ElasticTransform, sigma: 0.5}}, "
    steps += f"{{_target_: {V2}.RandomHorizontalFlip}}]"
    report = "\n".join(describe(load_settings([f"data.path={table}", f"augment={steps}"])))
    assert "since ElasticTransform has none" in report and "RandomHorizontalFlip would stay" in report
    assert f"    {V2}.ElasticTransform: " in report and f"{V2}.Resize" not in report
    assert "all on the fast path" in "\n".join(describe(load_settings([f"data.path={table}", "augment=simclr"])))


def test_the_shipped_lists_need_neither_albumentations_nor_torch(table):
    script = f"""
import sys, headrace
for name in "imagenet none cifar letterbox simclr segment".split():
    pipe = headrace.load("data.path={table}", "image_size=16", "data.val_fraction=0.2", "augment=" + name)
    pipe.batch(0), pipe.validation.batch(0)
assert not {{"albumentations", "torch"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([transforms.ToTensor(), transforms.Lambda(lambda x: 2 * x - 1)], "ToTensor must close .* Lambda follows"),
        ([transforms.ToTensor(), transforms.Pad(8, fill=1)], "Pad follows"),
        ([v2.ToDtype(torch.float32, True), v2.GaussianNoise(), v2.Normalize([0], [1])], "GaussianNoise follows"),
        ([v2.MixUp(num_classes=2)], "batch_mix.mixup"),
        (A.Compose([A.Resize(8, 8)], A.BboxParams("coco", min_visibility=0.9)), "min_visibility=…"),
    ],
)
def test_a_step_that_would_do_something_else_here_is_refused(load, steps, message):
    with pytest.raises(HeadraceError, match=message):
        load(augment=steps)


def test_an_older_lambda_gets_a_pillow_image(load):
    pipe = load(augment=[transforms.Lambda(lambda image: image.convert("RGB").transpose(Image.FLIP_TOP_BOTTOM))])
    np.testing.assert_array_equal(pipe.batch(0)["image"][0], IMAGE[::-1])


def test_another_normalisation_for_validation_is_refused(load):
    training, other = ([v2.Resize((8, 8)), v2.Normalize([mean], [0.5])] for mean in (0.5, 0.4))
    pipe = load("data.val_fraction=0.5", "loader.batch_size=4", augment=training, val_augment=training)
    assert pipe.validation.split.samples.facts()["mean"] == [0.5] * 3
    with pytest.raises(HeadraceError, match="a model has one normalisation"):
        load("data.val_fraction=0.5", "loader.batch_size=4", augment=training, val_augment=other)


def test_an_older_resize_to_the_nearest_pixel_is_pillows(load):
    resize = transforms.Resize((23, 29), transforms.InterpolationMode.NEAREST)
    named = {"_target_": "torchvision.transforms.Resize", "size": [23, 29], "interpolation": "nearest"}
    for step in (resize, named):
        np.testing.assert_array_equal(load(augment=[step]).batch(0)["image"][0], resize(Image.fromarray(IMAGE)))


def test_timms_erasing_of_several_rectangles_covers_as_much_as_in_timm():
    erasing = timm.data.random_erasing.RandomErasing(0.7, max_count=3, device="cpu")
    (step,), _ = split_off_normalize(tuple(as_targets(erasing, "augment")), "augment")
    ours = fast_ops(step)[0].apply(np.zeros((1000, 40, 40, 3), np.uint8), derive(0, np.arange(1000)))
    random.seed(0)
    theirs = erasing(torch.ones(1000, 1, 40, 40))
    assert_same_distribution((ours[..., 0] > 0).sum(axis=(1, 2))[:, None], (theirs == 0).sum(dim=(2, 3)).numpy())
