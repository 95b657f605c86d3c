import random
from contextlib import redirect_stdout

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image

from headrace.errors import HeadraceError
from tests.support.distributions import assert_same_distribution
from tests.support.scenes import COCO, COLOURS, HEIGHT, WIDTH, plain, scene
from tests.support.tables import assert_same, encode, photos, write
from train.objectives.detect import Detector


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


CENTRES = [[x + w / 2, y + h / 2, w, h] for x, y, w, h in COCO]


def fractions(boxes):
    return (np.array(boxes) / [WIDTH, HEIGHT, WIDTH, HEIGHT]).tolist()


def named(names, boxes):
    """The fields are stored in alphabetical order."""
    return plain() | {"boxes": [[dict(sorted(zip(names.split(), box, strict=True))) for box in boxes]] * 8}


@pytest.mark.parametrize(
    "columns",
    [
        named("xmin ymin xmax ymax", VOC),
        named("XMin YMin XMax YMax", fractions(VOC)),
        named("x0 y0 x1 y1", VOC),
        named("x1 y1 x2 y2 width height", [[*box, WIDTH, HEIGHT] for box in VOC]),
        named("left top right bottom", VOC),
        named("bbox_left bbox_top bbox_width bbox_height", fractions(COCO)),
        named("cx cy w h", CENTRES),
        named("x_center y_center width height", YOLO),
        named("x y w h", fractions(COCO)),
        named("x y w h", YOLO),
    ],
    ids=lambda columns: " ".join(columns["boxes"][0][0]),
)
def test_boxes_follow_their_fields_names(tmp_path, columns):
    boxes = detect(tmp_path, columns, "augment=whole", f"image_size=[{HEIGHT},{WIDTH}]").batch(0)["boxes"]
    np.testing.assert_allclose(boxes[0], VOC, atol=1e-4)


def test_a_snapshot_keeps_what_the_names_said(tmp_path, jobs_here):
    snapshot = ["snapshot.enabled=true", "snapshot.size=40", "snapshot.format=raw"]
    assert_boxes_cover_their_patches(detect(tmp_path, named("cx cy w h", CENTRES), *snapshot).batch(0))


def test_names_that_contradict_the_format_or_leave_it_open_stop(tmp_path):
    with pytest.raises(HeadraceError, match=r"data\.box_format=coco means .* xmin, ymin, xmax, ymax"):
        detect(tmp_path, named("xmin ymin xmax ymax", VOC), "data.box_format=coco")
    with pytest.raises(HeadraceError, match=r"data\.box_format=yolo for the centre"):
        detect(tmp_path, named("x y w h", [[0.4, 0.4, 0.2, 0.2]] * 2))


def test_lists_of_corners_stop_even_if_they_would_fit_as_sizes(tmp_path):
    starts, sizes = np.random.default_rng(0).uniform(0, [[[[30]]], [[[12]]]], (2, 16, 2, 2))
    as_sizes, as_corners = ({"boxes": np.dstack([starts, last]).tolist()} for last in (sizes + 31, starts + sizes + 3))
    assert detect(tmp_path, plain(16) | as_sizes, rows=16).batch(0)["valid"].all()
    with pytest.raises(HeadraceError, match=r"Set data\.box_format=voc"):
        detect(tmp_path, plain(16) | as_corners, rows=16)


@pytest.mark.parametrize(
    ("columns", "overrides", "trained"),
    [
        (plain() | {"iscrowd": [[True, False]] * 8}, [], [1]),
        (plain() | {"difficult": [[True, False]] * 8}, ["loader.fast_path=false"], [0, 1]),
        ({"objects": [{"bbox": COCO, "name": list(COLOURS), "iscrowd": [1, 0]}] * 8}, NESTED, [1]),
        (named("x y w h is_crowd", [[*COCO[0], 1], [*COCO[1], None]]), ["snapshot.enabled=true"], [1]),
    ],
)
def test_crowds_and_difficult_objects_are_set_aside(tmp_path, jobs_here, columns, overrides, trained):
    other = write(tmp_path / "v.parquet", {"image": [scene()] * 8} | columns)
    pipe = detect(tmp_path, columns, f"data.val_path={other}", f"image_size=[{HEIGHT},{WIDTH}]", *overrides)
    assert pipe.batch(0)["box_labels"].tolist() == [trained] * 8
    batch = pipe.validation.batch(0)
    assert (batch["ignored_labels"].tolist(), batch["box_labels"].tolist()) == ([[0]] * 8, [[1]] * 8)
    np.testing.assert_allclose([batch["ignored_boxes"][0, 0], batch["boxes"][0, 0]], VOC, atol=1e-3)


def test_the_score_is_that_of_pycocotools_on_the_stored_annotations(tmp_path):
    from pycocotools import coco, cocoeval

    rng, rows = np.random.default_rng(0), 16
    boxes = np.dstack([rng.uniform(0, 40, (rows, 5, 2)), rng.uniform(8, 38, (rows, 5, 2))])
    labels, crowds = rng.integers(0, 3, (rows, 5)), rng.random((rows, 5)) < 0.3
    found = np.abs(boxes.repeat(2, axis=1) + rng.normal(0, 2, (rows, 10, 4)))
    found[:, 1::2, 2:] /= 2  # a part of a box, which only a crowd forgives
    found_labels, scores = labels.repeat(2, axis=1), rng.random((rows, 10))
    columns = {"boxes": boxes.tolist(), "label": labels.tolist(), "iscrowd": crowds.tolist()}
    other = write(tmp_path / "v.parquet", columns | {"image": [encode(np.zeros((HEIGHT, WIDTH, 3), np.uint8))] * rows})
    pipe = detect(tmp_path, columns, f"data.val_path={other}", f"loader.batch_size={rows}", rows=rows)
    corners = np.dstack([found[..., :2], found[..., :2] + found[..., 2:]]) * 64 / [WIDTH, HEIGHT, WIDTH, HEIGHT]
    predicted = [
        {"boxes": own, "labels": numbers + 1, "scores": sure}
        for own, numbers, sure in zip(*map(torch.tensor, (corners, found_labels, scores)), strict=True)
    ]
    objective = Detector(pipe.settings.model, {"classes": [0, 1, 2], "counters": []} | pipe.split.samples.facts())
    batch = {name: torch.tensor(array) for name, array in pipe.validation.batch(0).items()}
    ours = objective.metrics(objective.evaluate(lambda images: predicted, batch))

    def records(boxes, labels, name, values):
        return [
            {"id": number, "image_id": place[0], "category_id": labels[place], "bbox": boxes[place].tolist()}
            | {"area": boxes[place][2:].prod(), name: values[place]}
            for number, place in enumerate(np.ndindex(labels.shape), 1)
        ]

    with redirect_stdout(None):
        truth = coco.COCO()
        truth.dataset = {"images": [{"id": n} for n in range(rows)], "categories": [{"id": n} for n in range(3)]}
        truth.dataset |= {"info": {}, "annotations": records(boxes, labels, "iscrowd", crowds)}
        truth.createIndex()
        scoring = cocoeval.COCOeval(truth, truth.loadRes(records(found, found_labels, "score", scores)), "bbox")
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    assert 0.1 < scoring.stats[0] < 0.9
    assert [ours["map"], ours["map_50"]] == pytest.approx(scoring.stats[:2], abs=1e-6)


def test_boxes_that_were_drawn_before_exif_turned_their_images_stop(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    columns = {"image": [encode(np.zeros((40, 80, 3), np.uint8), exif=exif)] * 8, "label": [["a"]] * 8}
    with pytest.raises(HeadraceError, match="before their EXIF orientation"):
        detect(tmp_path, columns | {"boxes": [[[30, 5, 20, 10]]] * 8})
    upright = detect(tmp_path, columns | {"boxes": [[[5, 30, 10, 20]]] * 8}, "augment=none")
    assert (upright.batch(0)["box_labels"] == 0).all()
