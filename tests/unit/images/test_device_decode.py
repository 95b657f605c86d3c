"""What `loader.decode=device` leaves to the device, and how that resizes. tests/gpu has nvJPEG's own pixels."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import headrace
from tests.support.jpegs import without_segments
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
