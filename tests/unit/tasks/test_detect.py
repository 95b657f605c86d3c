import random

import albumentations as A
import numpy as np
import pytest
from PIL import Image

from headrace.errors import HeadraceError
from tests.support.distributions import assert_same_distribution
from tests.support.scenes import COCO, COLOURS, HEIGHT, WIDTH, plain, scene
from tests.support.tables import assert_same, photos, write


def detect(folder, columns, *overrides, rows=8):
    columns = {"image": [scene()] * rows} | columns
    return photos(
        write(folder / "t.parquet", columns), "task=detect", "image_size=64", "shuffle.enabled=false", *overrides
    )


def assert_boxes_cover_their_patches(batch, tolerance=1.6):
    for image, boxes, labels in zip(batch["image"], batch["boxes"], batch["box_labels"], strict=True):
        for label, channel in enumerate(COLOURS.values()):
            y, x = np.nonzero(image[:, :, channel] > 127)
            found = boxes[labels == label]
            if len(y) and len(found):
                np.testing.assert_allclose(found[0], [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=tolerance)
            else:  # at most a sliver, on one side or the other
                assert min(len(set(x)), len(set(y))) <= 1
                assert not len(found) or (found[0, 2:] - found[0, :2]).min() < tolerance


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    "augment",
    [
        "coco",
        "imagenet",
        "none",
        "[{_target_: albumentations.Pad, padding: [3, 5, 7, 9]}, {_target_: albumentations.VerticalFlip}, "
        "{_target_: albumentations.RandomCrop, height: 40, width: 50}]",
        "[{_target_: albumentations.Resize, height: 64, width: 64}, {_target_: albumentations.RandomRotate90}]",
    ],
)
def test_boxes_and_labels_follow_the_image(tmp_path, augment, fast):
    pipe = detect(
        tmp_path, plain(48), f"augment={augment}", f"loader.fast_path={fast}", "loader.batch_size=48", rows=48
    )
    batch = pipe.batch(0)
    assert_boxes_cover_their_patches(batch, 2.5 if augment == "imagenet" else 1.6)
    assert augment != "coco" or (batch["box_labels"] == [0, 1]).all()
    own = pipe.batch(0, 47, 48)
    np.testing.assert_array_equal(own["boxes"][0], batch["boxes"][47][batch["box_labels"][47] >= 0])


def test_the_box_safe_crop_is_distributed_as_in_albumentations(tmp_path):
    boxes = detect(tmp_path, plain(1500), "loader.batch_size=1500", rows=1500).batch(0)["boxes"]
    reference = A.Compose([A.RandomSizedBBoxSafeCrop(64, 64), A.HorizontalFlip()], A.BboxParams("coco", ["labels"]))
    reference.set_random_state(np.random.default_rng(0), random.Random(0))
    expected = [
        reference(image=np.zeros((HEIGHT, WIDTH, 3), np.uint8), bboxes=COCO, labels=[0, 1])["bboxes"] for _ in boxes
    ]
    corners = [[x, y, x + w, y + h] for (x, y, w, h), _ in expected]
    assert_same_distribution(boxes[:, 0].round(1), np.float32(corners).round(1))


VOC = [[x, y, x + w, y + h] for x, y, w, h in COCO]
YOLO = [[(x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT] for x, y, w, h in COCO]
NESTED = ["data.columns.boxes=objects.bbox", "data.columns.label=objects.name"]


@pytest.mark.parametrize(
    ("columns", "overrides"),
    [
        (plain() | {"boxes": [VOC] * 8}, ["data.box_format=voc"]),
        (plain() | {"boxes": [YOLO] * 8}, ["data.box_format=yolo"]),
        (plain() | {"boxes": [[dict(zip("xywh", box, strict=True)) for box in COCO]] * 8}, []),
        ({"objects": [{"bbox": COCO, "name": list(COLOURS)}] * 8}, NESTED),
        (
            {
                "objects": [[{"bbox": box, "name": name, "area": 1} for box, name in zip(COCO, COLOURS, strict=True)]]
                * 8
            },
            NESTED,
        ),
    ],
)
def test_formats_and_layouts_give_the_same_boxes(tmp_path, columns, overrides):
    batch, expected = (detect(tmp_path, *args, "augment=none").batch(0) for args in [(columns, *overrides), (plain(),)])
    np.testing.assert_allclose(batch.pop("boxes"), expected.pop("boxes"), atol=1e-4)
    assert_same(batch, expected)


@pytest.mark.parametrize("fast", [True, False])
def test_stray_boxes_are_clipped_or_dropped_with_counts_and_labels_in_step(tmp_path, fast):
    boxes = [[[100, 0, 20.4, 10]], [[5, 5, 9, 0], COCO[1]], [], None, *[COCO] * 4]
    labels = [["blue"], ["blue", "red"], [], None, *[list(COLOURS)] * 4]
    pipe = detect(
        tmp_path,
        {"boxes": boxes, "label": labels},
        "augment=[{_target_: albumentations.NoOp}]",
        f"loader.fast_path={fast}",
    )
    batch = pipe.batch(0)
    assert batch["box_labels"][:4].tolist() == [[0, -1], [1, -1], [-1, -1], [-1, -1]]
    np.testing.assert_allclose(batch["boxes"][:2, 0], [[100, 0, 120, 10], VOC[1]], atol=1e-3)
    assert (batch["clipped_boxes"].sum(), batch["dropped_boxes"].sum()) == (1, 1)
    assert pipe.batch(0, 1, 4)["boxes"].shape == (2, 0, 4)


@pytest.mark.parametrize(("boxes", "fits"), [(YOLO, "yolo"), (VOC, "voc")])
def test_boxes_in_another_format_are_refused(tmp_path, boxes, fits):
    with pytest.raises(HeadraceError, match=f"data.box_format=coco: .* They fit data.box_format={fits}"):
        detect(tmp_path, plain() | {"boxes": [boxes] * 8})


@pytest.mark.parametrize(
    ("boxes", "labels", "reason"),
    [
        (COCO, ["red"], "differ in number"),
        ([[1, 2, 3]], ["red"], "not four numbers"),
        (COCO, ["red", None], "has no label"),
    ],
)
def test_a_row_with_broken_boxes_is_bad(tmp_path, boxes, labels, reason):
    with pytest.raises(HeadraceError, match=f"Bad row 7 .*{reason}"):
        detect(tmp_path, {"boxes": [*[COCO] * 7, boxes], "label": [*[list(COLOURS)] * 7, labels]}).batch(0)


def test_boxes_refer_to_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = [[HEIGHT - y - h, x, h, w] for x, y, w, h in COCO]
    columns = plain() | {"image": [scene(kind="JPEG", exif=exif, subsampling=0)] * 8, "boxes": [upright] * 8}
    assert_boxes_cover_their_patches(detect(tmp_path, columns).batch(0))


def test_a_snapshot_scales_the_boxes_with_their_images(tmp_path, jobs_here):
    batch = detect(tmp_path, plain(), "snapshot.enabled=true", "snapshot.size=40", "snapshot.format=raw").batch(0)
    assert_boxes_cover_their_patches(batch)
