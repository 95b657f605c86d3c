"""The compiled kernel against libjpeg-turbo and OpenCV. Wherever it does not decline, it must give their pixels."""

import os

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import headrace
from headrace.errors import HeadraceError
from headrace.images import adjustments
from headrace.images.codecs.decode import StoredImage
from headrace.kernel import build, jpeg, library, pixels, resampling
from headrace.loader.images import Normalizer
from tests.support.jpegs import KINDS, PLAIN, damaged, exif, random_jpeg, random_view, released_view
from tests.support.pngs import random_png, random_webp
from tests.support.tables import REAL_FILES, assert_same, encode, epoch, needs_real_files, photos, write

CASES = int(os.environ.get("HEADRACE_TEST_CASES", "1500"))


@pytest.fixture(params=list(build.VARIANTS))
def variant(request, monkeypatch):
    loaded = library.load(request.param) or pytest.skip(f"the {request.param} kernel is not built, or cannot run here")
    monkeypatch.setattr(library, "find", lambda: loaded)


def check_view(rng, data, entry_points=None):
    """Returns whether the kernel took a random view of the file."""
    files = jpeg.Files.of([memoryview(data)])
    if entry_points is not None:
        files.entry_points[0] = entry_points.ctypes.data
    height, width = jpeg.read_sizes(files)[0].tolist()
    if not 0 < height * width <= 10**7:
        return False
    stored = StoredImage(memoryview(data), max_pixels=10**7, fast=True)
    assert (stored.height, stored.width) == (height, width)
    view, box, size = random_view(rng, height, width)
    if not jpeg.resizes_as_opencv():
        view, size = [*view[:5], *view[2:4], 0, 0, *view[9:]], tuple(view[2:4])
    out = np.empty((1, *size, 3), np.uint8)
    if is_taken := jpeg.render(files, np.array([view]), out)[0]:
        assert np.array_equal(out[0], released_view(data, view, box, size)), (view, size, data.hex())
    return is_taken


def test_views_of_sound_files_have_the_released_pixels(variant):
    rng = np.random.default_rng(0)
    taken = [check_view(rng, data) for _ in range(CASES) for data in [random_jpeg(rng)] * 3]
    assert np.mean(taken) > 0.9


def test_a_damaged_file_is_declined_or_has_the_released_pixels(variant):
    rng = np.random.default_rng(1)
    taken = [check_view(rng, damaged(rng, data)) for _ in range(CASES) for data in [random_jpeg(rng, 100)] * 4]
    assert 0.2 < np.mean(taken) < 0.8


@pytest.mark.parametrize("is_damaged", [False, True])
def test_entry_points_from_earlier_visits_change_no_pixel(variant, is_damaged):
    rng, remembered = np.random.default_rng(2), 0
    for _ in range(CASES // 10):
        data, entry_points = random_jpeg(rng, 300), np.zeros(jpeg.ENTRY_POINT_BYTES // 8, np.uint64)
        data = damaged(rng, data) if is_damaged else data
        for _ in range(6):
            check_view(rng, data, entry_points)
        remembered += np.count_nonzero(entry_points)
    assert remembered > CASES


@needs_real_files
def test_real_photos_are_taken_and_have_the_released_pixels(variant):
    rng = np.random.default_rng(3)
    taken = [check_view(rng, path.read_bytes()) for path in sorted(REAL_FILES.glob("coco/*/*.jpg")) * 2]
    assert np.mean(taken) > 0.95
    for path in sorted(REAL_FILES.glob("images/**/*.jp*g")) * 5:
        assert check_view(rng, path.read_bytes()) or not path.name.startswith("Landscape")  # which EXIF turns
    for number, path in enumerate(sorted(REAL_FILES.glob("coco/*/*.jpg"))[::3]):
        options = {"quality": 90, "subsampling": number % 3, "exif": exif(1 + number % 8)}
        assert check_view(rng, encode(Image.open(path), progressive=True, **options))


@pytest.mark.parametrize("kind", KINDS)
def test_it_takes_only_ordinary_jpegs(variant, kind):
    data, is_ordinary = KINDS[kind]
    assert check_view(np.random.default_rng(0), data) == is_ordinary


@pytest.mark.parametrize(
    "view",
    [
        [-1, 0, 8, 8, 1, 8, 8, 0, 0, 0, 0],
        [0, 41, 8, 8, 1, 8, 8, 0, 0, 0, 0],
        [0, 0, 21, 8, 2, 8, 8, 0, 0, 0, 0],
        [0, 0, 8, 8, 3, 8, 8, 0, 0, 0, 0],
        [0, 0, 8, 8, 1, 8, 8, 1, 0, 0, 0],
        [0, 0, 0, 8, 1, 8, 8, 0, 0, 0, 0],
        [0, 0, 8, 8, 1, 8, 8, 0, 0, 0, 3],
        [0, 0, 8, 8, 1, 8, 8, 0, 0, 0, jpeg.NO_FILTER],
    ],
)
def test_a_view_that_leaves_its_image_or_has_no_filter_is_declined(variant, view):
    out = np.zeros((1, 8, 8, 3), np.uint8)
    assert not jpeg.render(jpeg.Files.of([memoryview(PLAIN)]), np.array([view]), out)[0]
    assert not out.any()


def test_views_from_one_decode_are_those_from_a_decode_each(variant):
    rng, taken = np.random.default_rng(5), []
    for _ in range(CASES // 3):
        files = jpeg.Files.of([memoryview(random_jpeg(rng))])
        if not (size := jpeg.read_sizes(files)[0]).all():
            continue
        drawn = [random_view(rng, *size) for _ in range(6)]
        drawn = [(np.array([view]), size) for view, _, size in drawn if view[4] == drawn[0][0][4]]
        together = [np.zeros((2, *size, 3), np.uint8) for _, size in drawn]
        taken.append(jpeg.render(files, np.hstack([view for view, _ in drawn]), *together, places=np.array([1]))[0])
        for (view, size), out in zip(drawn, together, strict=True):
            if taken[-1]:
                assert jpeg.render(files, view, alone := np.empty((1, *size, 3), np.uint8))[0]
                assert np.array_equal(out[1], alone[0])
            assert not out[0].any()
    assert np.mean(taken) > 0.9


def albumentations(*transforms):
    return f"augment=[{', '.join(f'{{_target_: albumentations.{transform}}}' for transform in transforms)}]"


@pytest.mark.parametrize(
    "augment",
    [
        "augment=imagenet",
        "augment=cifar",
        "augment=none",
        "augment=randaugment",
        albumentations("RandomResizedCrop, size: [16, 24], interpolation: 2", "HorizontalFlip", "VerticalFlip"),
        albumentations("HorizontalFlip", "Resize, height: 16, width: 16"),
        albumentations("ToGray", "Resize, height: 16, width: 16"),
    ],
)
def test_a_mixed_table_gives_the_same_batches_without_the_kernel(variant, augment, tmp_path, monkeypatch):
    assert_same_without_the_kernel(tmp_path, monkeypatch, augment)


@pytest.mark.parametrize(
    "views",
    [
        2,
        [
            [v2.RandomResizedCrop(8), v2.RandomHorizontalFlip()],
            [v2.Resize(14), v2.RandomCrop(12), lambda image: ~image],
        ],
        [[v2.RandomResizedCrop(8), v2.Pad(2)], [v2.RandomResizedCrop(8)]],
        [[v2.RandomResizedCrop(8, interpolation="nearest-exact")], [v2.RandomResizedCrop(8)]],
    ],
)
def test_a_mixed_table_gives_the_same_views_without_the_kernel(variant, views, tmp_path, monkeypatch):
    assert_same_without_the_kernel(tmp_path, monkeypatch, task="contrastive", views=views)


def assert_same_without_the_kernel(tmp_path, monkeypatch, *overrides, **settings):
    rng = np.random.default_rng(4)
    files = [random_jpeg(rng) for _ in range(60)]
    files += [damaged(rng, data) for data in files[:20]] + [data for data, _ in KINDS.values()] + [None]
    files += [make(np.random.default_rng(seed)) for make in (random_png, random_webp) for seed in range(4)]
    write(tmp_path / "0.parquet", {"image": files, "label": [0] * len(files)}, 16)

    small = "image_size=16", "loader.batch_size=8", "data.max_bad_rows=40"

    def run():
        pipe = headrace.load(f"data.path={tmp_path}", *small, *overrides, **settings)
        return epoch(pipe), dict(pipe.bad_row_log.bad_rows)

    batches, bad_rows = run()
    monkeypatch.setattr(library, "find", lambda: None)
    monkeypatch.setattr(library, "say_if_missing", lambda: None)
    monkeypatch.setattr(resampling, "rounds_as_pillow", lambda: False)
    released_batches, released_bad_rows = run()
    assert_same(batches, released_batches)
    assert bad_rows == released_bad_rows != {}


def test_it_says_once_that_the_kernel_is_missing(tmp_path, monkeypatch, caplog):
    write(tmp_path / "0.parquet", {"image": [PLAIN] * 8, "label": [0] * 8})
    monkeypatch.setattr(library, "find", lambda: None)
    monkeypatch.delenv("HEADRACE_KERNEL", raising=False)
    library.say_if_missing.cache_clear()
    assert photos(tmp_path).batch(0)["image"].any()
    photos(tmp_path)
    assert caplog.text.count("kernel is not built") == 1


def test_the_variable_that_chooses_a_build_is_checked(monkeypatch):
    monkeypatch.setenv("HEADRACE_KERNEL", "off")
    assert library.find.__wrapped__() is None
    monkeypatch.setenv("HEADRACE_KERNEL", "fast")
    with pytest.raises(HeadraceError, match="must be auto, portable or off"):
        library.find.__wrapped__()


@pytest.mark.parametrize("kind", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
def test_the_antialiased_resize_gives_pillows_pixels(variant, kind):
    rng = np.random.default_rng(0)
    for _ in range(CASES // 5):
        source, size = rng.integers(1, rng.choice([4, 90, 90, 700], (2, 2))).tolist()
        image = rng.choice([0, 255, 17, 130], (source[0], source[1] + 3, 3)).astype(np.uint8)[:, 2:-1]
        top, left = rng.integers(size).tolist()
        out = np.empty((*rng.integers(1, [size[0] - top + 1, size[1] - left + 1]), 3), np.uint8)
        assert resampling.resample(image, size, kind, out, (top, left))
        expected = resampling.by_pillow(image, size, kind)[top:, left:]
        np.testing.assert_array_equal(out, expected[: len(out), : out.shape[1]])


@pytest.mark.parametrize(
    ("adjustment", "amounts"),
    [
        ("brightness", [0, 0.37, 1, 40]),
        ("contrast", [0, 1.9]),
        ("saturation", [0, 0.6, 9]),
        ("hue", [-0.5, -1e-5, 0, 0.13]),
    ],
)
def test_colours_are_adjusted_as_without_the_kernel(variant, monkeypatch, adjustment, amounts):
    noise = np.random.default_rng(0).integers(0, 256, (301, 203, 3), np.uint8)
    noise[:50] &= 0xC0  # ties between channels
    results = [[noise.copy() for _ in amounts] for _ in range(2)]
    for images in results:
        for image, amount in zip(images, amounts, strict=True):
            getattr(adjustments, adjustment)(image, amount)
        monkeypatch.setattr(library, "find", lambda: None)
    np.testing.assert_array_equal(*results)


def test_many_changes_of_colour_in_one_call_are_those_made_one_by_one(variant, monkeypatch):
    rng = np.random.default_rng(0)
    images, kinds = rng.integers(0, 256, (40, 29, 37, 3), np.uint8), rng.integers(4, size=(40, 5))
    amounts, expected = rng.uniform(0.2, 1.8, kinds.shape), images.copy()
    pixels.recolour(list(images), kinds, amounts)
    monkeypatch.setattr(library, "find", lambda: None)
    for (number, step), kind in np.ndenumerate(kinds):
        adjustments.Recolour(kind)(expected[number], amounts[number, step])
    np.testing.assert_array_equal(images, expected)


def test_a_blur_is_the_same_without_the_kernel_and_within_a_level_of_opencvs(variant, monkeypatch):
    rng = np.random.default_rng(0)
    for _ in range(CASES // 5):
        image = rng.choice([0, 255, 255, 17], (*rng.integers(1, rng.choice([4, 70], 2)), 3)).astype(np.uint8)
        weights = [cv2.getGaussianKernel(2 * rng.integers(30) + 1, rng.uniform(0.1, 9)).ravel() for _ in range(2)]
        pixels.blur(in_kernel := image.copy(), *weights)
        with monkeypatch.context() as patch:
            patch.setattr(library, "find", lambda: None)
            pixels.blur(in_numpy := image.copy(), *weights)
        np.testing.assert_array_equal(in_kernel, in_numpy)
        np.testing.assert_allclose(in_kernel, cv2.sepFilter2D(image.astype(float), -1, *weights), atol=0.75)


def test_images_are_normalised_as_by_torch(variant):
    images = torch.randint(0, 256, (3, 19, 31, 3), dtype=torch.uint8)
    normalizer = Normalizer([0.1, 0.5, 0.7], [0.3, 0.2, 1.1])
    assert torch.equal(normalizer.contiguous(images), normalizer(images))
