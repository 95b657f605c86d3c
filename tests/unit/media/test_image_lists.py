"""Tries `fields.Image` on a column that has a list of images in each row."""

from contextlib import closing

import numpy as np
import pytest
from torchvision.transforms import v2

from headrace import HeadraceError, fields, load
from headrace.pipeline.pictures import picture
from tests.support.media import in_order, reasons
from tests.support.tables import assert_same, encode, pixels

IMAGES = np.stack([pixels(number, 8, 8) for number in range(6)])
FILES = [encode(image, "PNG") for image in IMAGES]
LISTS = [[], FILES[:2], None, FILES[2:3], FILES[3:], []]
OFFSETS = [0, 0, 2, 2, 3, 6, 6]
WHOLE = {"images": fields.Image([v2.CenterCrop(8)])}


def test_images_lie_end_to_end_however_they_are_stored(tmp_path):
    paths = {content: f"_{number}.png" for number, content in enumerate(FILES)}
    for content, name in paths.items():
        (tmp_path / name).write_bytes(content)
    columns = {
        "embedded": LISTS,
        "named": [own and [paths[file] for file in own] for own in LISTS],
        "structs": [own and [{"bytes": file, "path": None} for file in own] for own in LISTS],
    }
    pipe = in_order(tmp_path, columns, dict.fromkeys(columns, fields.Image([lambda image: image])))
    batch = pipe.batch(0)
    for name in columns:
        np.testing.assert_array_equal(batch[name], IMAGES)
        assert batch[f"{name}_offsets"].tolist() == OFFSETS
    assert pipe.batch(0, 0, 6)["named"].shape == (0, 8, 8, 3)
    assert picture(pipe, batch).width > 3 * 96


@pytest.mark.slow
def test_each_image_has_draws_of_its_own_at_any_world_size(tmp_path):
    pipe = in_order(tmp_path, {"images": [[FILES[0]] * 3] * 2}, {"images": fields.Image([v2.RandomResizedCrop(6)])})
    images = pipe.batch(0)["images"]
    assert len({image.tobytes() for image in images}) > 4
    np.testing.assert_array_equal(images, np.concatenate([pipe.batch(0, rank, 2)["images"] for rank in range(2)]))


def test_a_bad_image_makes_its_row_bad(tmp_path):
    lists = [FILES[:1], [FILES[1], b"junk"], FILES[2:4], [None]]
    pipe = in_order(tmp_path, {"images": lists}, WHOLE, "data.max_bad_rows=4", validates=True)
    bad = reasons(pipe)
    assert (sorted(bad), bad[1].startswith("at item 1 of its list, its bytes are not an image")) == ([1, 3], True)
    np.testing.assert_array_equal(pipe.batch(0)["images"], IMAGES[[0, 2, 3, 2, 3, 0]])
    assert pipe.validation.batch(0)["images_offsets"].tolist() == [0, 1, 1, 3, 3]


@pytest.mark.slow
def test_map_gets_a_rows_own_images_and_the_loader_normalises_them(tmp_path):
    counted = lambda sample: sample | {"count": len(sample["images"])}  # noqa: E731
    pipe = in_order(tmp_path, {"images": LISTS}, WHOLE, "train.epochs=1", map=counted)
    batch = pipe.batch(0)
    assert (batch["count"].tolist(), batch["images_offsets"].tolist()) == ([0, 2, 0, 1, 3, 0], OFFSETS)
    np.testing.assert_array_equal(batch["images"], IMAGES)
    for functions in ({}, {"map": counted}):
        typed = f"data.path={tmp_path}", "shuffle.enabled=false", "loader.batch_size=5", "train.epochs=1"
        with closing(load(*typed, fields=WHOLE, **functions).loader(workers=1)) as loader:
            first, last = loader
        assert (first["images"].shape, last["images"].shape) == ((6, 3, 8, 8), (0, 3, 8, 8))
        assert (first["images_offsets"].tolist(), last["images_offsets"].tolist()) == (OFFSETS[:-1], [0, 0])


@pytest.mark.slow
def test_a_snapshot_stores_the_lists(tmp_path, jobs_here):
    plain = in_order(tmp_path / "table", {"images": LISTS}, WHOLE).batch(0)
    stored = in_order(tmp_path / "table", {"images": LISTS}, WHOLE, "snapshot.enabled=true", "snapshot.format=raw")
    assert_same(stored.batch(0), plain)


@pytest.mark.slow
def test_a_task_whose_model_takes_one_image_refuses_lists(tmp_path):
    with pytest.raises(HeadraceError, match=r"a list for each row.*fields\.Image\(column='image'\)"):
        in_order(tmp_path, {"image": LISTS, "label": [0, 1] * 3}, {}, "task=classify")
