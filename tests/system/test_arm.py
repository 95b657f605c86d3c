"""The portable kernel, compiled for 64-bit Arm and run under qemu-user."""

import io
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image, ImageOps

from headrace.kernel import build
from tests.support.jpegs import damaged, random_jpeg, random_view, released_view
from tests.support.tables import ROOT

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


@pytest.mark.skipif(not all(map(shutil.which, (COMPILER, EMULATOR))), reason=f"needs {COMPILER} and {EMULATOR}")
def test_arm_gives_the_released_pixels(tmp_path):
    sources = [ROOT / "tests/kernel/render_stream.c", *build.SOURCES.glob("*.c")]
    flags = [*build.FLAGS, "-Wall", "-Wextra", "-Werror", "-static", f"-I{build.SOURCES}"]
    subprocess.run([COMPILER, *flags, *sources, "-o", tmp_path / "render"], check=True)
    rng, cases = np.random.default_rng(0), []
    for number in range(3000):
        data = random_jpeg(rng)
        view = random_view(rng, *ImageOps.exif_transpose(Image.open(io.BytesIO(data))).size[::-1])
        cases.append((data if number % 3 else damaged(rng, data), *view))

    requests = b"".join(np.int32([*view, *size, len(data)]).tobytes() + data for data, view, _, size in cases)
    run = subprocess.run([EMULATOR, tmp_path / "render"], input=requests, capture_output=True, check=True)
    answers, taken = io.BytesIO(run.stdout), 0
    for data, view, box, size in cases:
        is_done, pixels = answers.read(1)[0], answers.read(3 * size[0] * size[1])
        if is_done:
            assert pixels == released_view(data, view, box, size).tobytes(), view
            taken += 1
    assert taken > 0.7 * len(cases)
