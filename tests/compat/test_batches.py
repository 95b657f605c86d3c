"""A seed gives the batches that it gave in the release."""

import json

import pytest

from headrace import load
from headrace.images.codecs import jpeg
from headrace.kernel import jpeg as kernel
from tests.compat import cases
from tests.support.tables import REAL_FILES, needs_real_files

DIGESTS = json.loads((cases.PINNED / "batches.json").read_text())


@pytest.mark.parametrize("name", cases.BATCH_CASES)
def test_batches_are_those_of_the_release(name):
    cases.copy_lake()
    assert cases.batch_digests(cases.BATCH_CASES[name]) == DIGESTS[name]


@needs_real_files
@pytest.mark.parametrize("name", cases.COCO_CASES)
def test_crops_of_coco_photos_are_those_of_the_release(name):
    cases.write_coco(REAL_FILES / "coco")
    assert cases.batch_digests(cases.COCO_CASES[name]) == DIGESTS[name]


def test_the_pinned_crops_are_decoded_at_every_scale(monkeypatch):
    cases.copy_lake()
    decode, render, shrinks = jpeg.decode, kernel.render, []

    def noting_the_scale(data, header, rows, shrink, out):
        shrinks.append(shrink)
        return decode(data, header, rows, shrink, out)

    def noting_the_kernels_scales(files, views, out):
        done = render(files, views, out)
        shrinks.extend(views[done, 4].tolist())
        return done

    monkeypatch.setattr(jpeg, "decode", noting_the_scale)
    monkeypatch.setattr(kernel, "render", noting_the_kernels_scales)
    for size in cases.CROP_SIZES:
        load(*cases.BATCH_CASES[f"crops to {size}"]).batch(0)
    assert set(shrinks) == {1, 2, 4, 8}
