"""The fast path against albumentations: in pixels, and in the distribution of its draws."""

import random

import albumentations as A
import numpy as np
import pytest

from headrace.images.augment import Augmenter
from headrace.images.codecs.decode import StoredImage
from headrace.images.fast_path import fast_ops
from headrace.order.draws import derive
from tests.support.distributions import assert_same_distribution
from tests.support.tables import REAL_FILES, difference, encode, needs_real_files, pixels

DRAWS = 3000


def step(name, **arguments):
    return {"_target_": f"albumentations.{name}", **arguments}


def theirs(steps, seed=0):
    return A.Compose(
        [getattr(A, s["_target_"][15:])(**{k: v for k, v in s.items() if k != "_target_"}) for s in steps], seed=seed
    )


def ours(steps, cells, fast=True):
    augmenter = Augmenter(steps, "augment", fast=fast, max_pixels=10**8)
    assert not fast or not augmenter.per_image_transforms
    return np.stack([image for _, image in augmenter.each(cells, derive("test", np.arange(len(cells))))])


def decoded(data):
    picture = StoredImage(memoryview(data), max_pixels=10**8, fast=False)
    return picture.crop((0, 0, picture.height, picture.width))


@pytest.mark.parametrize(
    "steps",
    [
        [step("Resize", height=50, width=70)],
        [step("Resize", height=120, width=70, interpolation=2)],
        [step("CenterCrop", height=31, width=20)],
        [step("SmallestMaxSize", max_size=48), step("CenterCrop", height=48, width=48)],
        [
            step("CenterCrop", height=41, width=60),
            step("Resize", height=30, width=33),
            step("CenterCrop", height=9, width=8),
        ],
        [step("HorizontalFlip", p=1), step("Resize", height=20, width=20), step("VerticalFlip", p=1)],
        [step("Pad", padding=4, fill=[1, 2, 3]), step("CenterCrop", height=65, width=90)],
        [step("Pad", padding=[1, 2], border_mode=4)],
        [step("Pad", padding=[1, 2, 3, 4], fill=200)],
        [step("PadIfNeeded", min_height=80, min_width=50, border_mode=2)],
        [step("CenterCrop", height=100, width=50, pad_if_needed=True, fill=9)],
        [step("RandomResizedCrop", size=[40, 40], scale=[1, 1], ratio=[0.5, 0.6])],
    ],
)
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_fixed_steps_give_the_pixels_of_albumentations(steps, kind):
    data = [encode(pixels(seed, 61, 83), kind) for seed in range(20)]
    expected = [theirs(steps)(image=decoded(item))["image"] for item in data]
    np.testing.assert_array_equal(ours(steps, [memoryview(item) for item in data]), expected)


@pytest.mark.parametrize(
    "options",
    [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"progressive": True}, {"restart_marker_rows": 1}],
)
@pytest.mark.parametrize("shrink", [1, 2, 4, 8])
def test_stopping_at_the_crop_changes_no_pixel(options, shrink):
    noise = np.random.default_rng(0).integers(0, 256, (203, 96, 3), np.uint8)
    picture = StoredImage(memoryview(encode(noise, **options)), max_pixels=10**8, fast=True)
    whole = picture.crop((0, 0, 203, 96), shrink=shrink)
    for height in range(shrink, 200, shrink):
        np.testing.assert_array_equal(picture.crop((0, 0, height, 96), shrink=shrink), whole[: height // shrink])


def check_random_resized_crops(images, size, tolerance):
    steps = [step("RandomResizedCrop", size=[size, size])]
    (op,), fast = fast_ops(steps[0]), ours(steps, [memoryview(data) for data in images])
    keys, errors, exact = derive(derive("test", np.arange(len(images))), "op", 0), [], 0
    for data, key, got in zip(images, keys, fast, strict=True):
        image = decoded(data)
        top, left, height, width = op.regions(np.array([image.shape[:2]]), key[None])[0].tolist()
        scaled = min(height, width) >= 2 * size  # scaled decoding averages, as area interpolation does
        reference = A.RandomResizedCrop((size, size), interpolation=3 if scaled else 1)
        errors.append(difference(got, reference.apply(image, (left, top, left + width, top + height))))
        assert scaled or errors[-1] == 0
        exact += not scaled
    assert 0 < exact < len(images)
    assert max(errors) < tolerance


def test_a_drawn_crop_has_the_pixels_of_the_same_crop_in_albumentations():
    check_random_resized_crops([encode(pixels(seed, 30 * seed, 35 * seed)) for seed in range(2, 40)], 64, 3)


@needs_real_files
def test_crops_of_real_photos_have_the_pixels_of_albumentations():
    check_random_resized_crops([path.read_bytes() for path in sorted((REAL_FILES / "coco").rglob("*.jpg"))], 224, 12)


@pytest.mark.parametrize("size", [(480, 640), (100, 700), (33, 31)])
def test_crop_draws_are_distributed_as_in_albumentations(size):
    reference = A.RandomResizedCrop((8, 8))
    reference.set_random_seed(0)
    corners = [reference.get_params_dependent_on_data({"shape": size}, {})["crop_coords"] for _ in range(DRAWS)]
    (op,) = fast_ops(step("RandomResizedCrop", size=[8, 8]))
    boxes = op.regions(np.tile(size, (DRAWS, 1)), derive(np.arange(DRAWS)))
    assert_same_distribution(
        [(y, x, h, w, h * w, h / w) for y, x, h, w in boxes.tolist()],
        [(y, x, b - y, r - x, (b - y) * (r - x), (b - y) / (r - x)) for x, y, r, b in corners],
    )


@pytest.mark.parametrize(
    "steps",
    [
        [step("HorizontalFlip"), step("VerticalFlip", p=0.2)],
        [step("HorizontalFlip"), step("HorizontalFlip")],
        [step("RandomCrop", height=9, width=12)],
        [step("Pad", padding=4), step("RandomCrop", height=16, width=20)],
        [step("CoarseDropout")],
        [step("CoarseDropout", num_holes_range=[1, 4], hole_height_range=[2, 9], hole_width_range=[3, 40], p=0.8)],
    ],
)
def test_random_steps_are_distributed_as_in_albumentations(steps):
    rows, columns = np.indices((16, 20), np.uint8) + 1
    image = np.dstack([rows, columns, np.full_like(rows, 255)])

    def features(out):
        y, x = np.nonzero(out[:, :, 2] == 0)
        return [*out[0, 0, :2], *out[8, 10, :2], len(y), y.sum(), x.sum(), int(out[0, 0, 0]) * out[0, 0, 1].item()]

    reference = theirs(steps)
    # Compose's own seeding makes its transforms fire together.
    reference.set_random_state(np.random.default_rng(0), random.Random(0))
    expected = [features(reference(image=image)["image"]) for _ in range(DRAWS)]
    assert_same_distribution([features(out) for out in ours(steps, [image] * DRAWS)], expected)


@pytest.mark.parametrize(
    "target",
    [
        step("HorizontalFlip", pp=1),
        step("CoarseDropout", fill="random"),
        step("Resize", height=4, width=4, p=0.5),
        step("Blur"),
        {"_target_": "mine.Resize", "height": 4, "width": 4},
    ],
)
def test_what_the_fast_path_cannot_reproduce_is_left_to_albumentations(target):
    assert fast_ops(target) is None
