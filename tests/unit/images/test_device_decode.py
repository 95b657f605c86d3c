"""What `loader.decode=device` leaves to the device, and how that resizes. tests/gpu has nvJPEG's own pixels."""

import albumentations
import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import headrace
from headrace.kernel import library
from tests.support.jpegs import with_short_scan, with_stray_marker, without_segments
from tests.support.tables import encode, pixels, write

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")


def test_the_workers_decode_the_jpegs_that_nvjpeg_misreads(tmp_path):
    grey = (colour := Image.fromarray(pixels(0))).convert("L")
    usual = [*(encode(colour, subsampling=n) for n in range(3)), encode(grey), encode(colour, progressive=True)]
    unusual = [encode(colour, keep_rgb=True), encode(grey, subsampling=2), encode(colour, qtables=[[300] * 64] * 2)]
    unusual += [without_segments(encode(colour), 0xC4)]
    path = write(tmp_path / "t.parquet", {"image": usual + unusual, "label": [0] * 9})
    batch = headrace.load(f"data.path={path}", "loader.batch_size=9", "loader.decode=device").batch(0)
    sources = batch["image_source"][np.argsort(batch["row_id"])]
    assert list(map(type, sources)) == [bytes] * 5 + [np.ndarray] * 4


@pytest.mark.parametrize("has_kernel", [True, False])
def test_the_workers_decode_damaged_jpegs_in_every_epoch(tmp_path, monkeypatch, has_kernel):
    if not has_kernel:
        monkeypatch.setattr(library, "find", lambda: None)
    noise = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)  # large enough for entry points
    whole = [encode(noise), encode(noise, progressive=True), encode(noise, restart_marker_rows=1)]
    damaged = [damage(data) for data in whole for damage in (with_short_scan, with_stray_marker)]
    path = write(tmp_path / "t.parquet", {"image": whole + damaged, "label": [0] * 9})
    typed = [f"data.path={path}", "loader.batch_size=9", "data.max_bad_rows=6"]
    on_device, on_workers = (headrace.load(*typed, f"loader.decode={where}") for where in ("device", "actors"))
    first = on_device.batch(0)
    assert [isinstance(own, bytes) for own in first["image_source"]] == (first["row_id"] < 3).tolist()
    loader = on_device.loader(normalize=False, workers=1)
    for epoch in range(3):
        (batch,), expected = loader, on_workers.batch(epoch)
        assert batch["valid"].tolist() == expected["valid"].tolist()
        patched = expected["valid"] & (expected["row_id"] >= 3)
        assert patched.any() and np.array_equal(batch["image"].numpy()[patched], expected["image"][patched])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("interpolation", [v2.InterpolationMode.BILINEAR, v2.InterpolationMode.BICUBIC])
def test_a_resize_of_torchvisions_keeps_its_filter(tmp_path, device, interpolation):
    noise = np.random.default_rng(0).integers(0, 256, (4, 60, 72, 3), np.uint8)
    path = write(tmp_path / "t.parquet", {"image": [encode(own, subsampling=0) for own in noise], "label": [0] * 4})
    steps = [v2.Resize(40, interpolation), v2.CenterCrop(32), v2.RandomHorizontalFlip()]

    def images(decode):
        pipe = headrace.load(f"data.path={path}", "loader.batch_size=4", f"loader.decode={decode}", augment=steps)
        return next(iter(pipe.loader(device, normalize=False, workers=1)))["image"].float()

    assert torch.dist(images("device"), images("actors"), 1) / (4 * 32 * 32 * 3) < 1


@pytest.mark.parametrize(
    "resize",
    [
        v2.Resize((32, 32), v2.InterpolationMode.NEAREST),
        albumentations.Resize(32, 32, interpolation=cv2.INTER_CUBIC),
        albumentations.RandomResizedCrop((32, 32), interpolation=cv2.INTER_LANCZOS4),
    ],
)
def test_the_workers_resize_with_a_filter_that_the_device_lacks(table, resize):
    def images(decode):
        steps = [resize, albumentations.HorizontalFlip()]
        pipe = headrace.load(f"data.path={table}", "loader.batch_size=8", f"loader.decode={decode}", augment=steps)
        return next(iter(pipe.loader(normalize=False, workers=1)))["image"]

    assert torch.equal(images("device"), images("actors"))
