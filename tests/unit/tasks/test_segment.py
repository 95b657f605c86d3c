"""Masks follow their images exactly, in every way that they are stored."""

import re
from pathlib import Path

import albumentations as A
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torchvision import transforms
from torchvision.transforms import v2

import headrace
from headrace.config.compose import load_settings
from headrace.convert.masks import mask_field
from headrace.errors import HeadraceError
from headrace.images.mask_classes import MaskSurvey
from tests.support.scenes import plain, scene
from tests.support.tables import assert_same, encode, epoch, joined, write
from train.models.segmentation import segmenter

MASK = np.kron([[0, 7, 3], [3, 255, 0]], np.ones((20, 20))).astype(np.uint8)
LEVELS = (np.arange(256) * 20 + 50).astype(np.uint8)  # one for each class, and 30 for 255. Padding is black
IMAGE = np.dstack([LEVELS[MASK]] * 3)
AS_IT_IS = [v2.Identity()]


def load(masks, augment=AS_IT_IS, *overrides, image=IMAGE):
    columns = {"image": [encode(image, "PNG")] * len(masks), "mask": masks}
    path = write(Path("t.parquet"), columns)
    return headrace.load(
        f"data.path={path}", "task=segment", f"loader.batch_size={len(masks)}", *overrides, augment=augment
    )


def with_palette(values):
    image = Image.fromarray(values)
    image.putpalette(np.random.default_rng(0).bytes(768))
    return image


@pytest.mark.parametrize(
    "stored",
    [
        encode(MASK, "PNG"),
        encode(with_palette(MASK), "PNG"),
        encode(with_palette(MASK), "PNG", transparency=0),
        encode(MASK.astype(np.uint16), "PNG"),
        encode(MASK.astype(np.int32), "TIFF"),
        encode(np.dstack([MASK] * 3), "PNG"),
        {"bytes": encode(MASK, "BMP"), "path": None},
        MASK.tolist(),
    ],
    ids=range(8),
)
def test_a_mask_gives_its_class_numbers(stored):
    pipe = load([stored] * 2)
    assert pipe.batch(0)["mask"].dtype == np.int64
    np.testing.assert_array_equal(pipe.batch(0)["mask"][1], MASK)
    assert (pipe.split.samples.facts()["classes"], pipe.split.samples.facts()["ignore"]) == (list(range(8)), 255)


def test_with_hundreds_of_classes_255_is_one_of_them():
    wide = MASK.astype(np.uint16) + 300 * (MASK == 7).astype(np.uint16)
    pipe = load([encode(wide, "PNG")], [v2.Pad(1)])
    np.testing.assert_array_equal(pipe.batch(0)["mask"][0], np.pad(wide, 1, constant_values=65535))


@pytest.mark.parametrize(
    "stored", [encode((MASK == 7).astype(np.uint8) * 255, "PNG"), encode(MASK == 7, "PNG")], ids=range(2)
)
def test_black_and_white_masks_have_two_classes(stored):
    np.testing.assert_array_equal(load([stored]).batch(0)["mask"][0], MASK == 7)


@pytest.mark.parametrize(
    ("stored", "reason"),
    [
        (encode(MASK), "is a JPEG"),
        (encode(with_palette(MASK).convert("RGB"), "PNG"), "is in colour"),
        (encode(MASK.T.copy(), "PNG"), "is 40×60, but its image is 60×40"),
        (encode(MASK + 9 * (MASK == 0).astype(np.uint8), "PNG"), "holds 9, but there are 8 classes"),
        (encode(MASK, "PNG")[:60], "mask cannot be decoded"),
        (None, "has no mask"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("augment", [AS_IT_IS, [v2.RandomRotation(5)]])
def test_a_faulty_mask_is_a_bad_row(stored, reason, augment):
    masks = pa.array([encode(MASK, "PNG"), stored], pa.binary())
    with pytest.raises(HeadraceError, match=f"Bad row 1 .*{reason}"):
        load(masks, augment, "task.samples.classes=8").batch(0)
    assert load(masks, augment, "task.samples.classes=8", "data.max_bad_rows=1").batch(0)["row_id"].tolist() == [0, 0]


@pytest.mark.parametrize(
    "augment",
    [
        [v2.RandomResizedCrop(48, (0.3, 1)), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()],
        [v2.Resize(90, "bicubic"), v2.RandomCrop(100, pad_if_needed=True)],
        [A.RandomCrop(30, 50), A.HorizontalFlip(), A.Pad(4)],
        [v2.RandomRotation(40), v2.RandomHorizontalFlip(), headrace.Letterbox(80, fill=0)],
        [A.Rotate(40, p=1), A.LongestMaxSize(90), A.PadIfNeeded(96, 96)],
        [lambda image, mask: {"image": image[::-1], "mask": mask[::-1]}, transforms.ColorJitter()],
    ],
)
@pytest.mark.parametrize("fast", ["true", "false"])
def test_a_mask_stays_on_its_pixels_and_padding_is_ignored(augment, fast):
    pipe = load([encode(MASK, "PNG")] * 16, augment, f"loader.fast_path={fast}")
    batch = pipe.batch(0)
    assert_same(batch, joined(pipe.batch(0, rank, 4) for rank in range(4)))
    assert set(np.unique(batch["mask"])) == {0, 3, 7, 255}
    levels = batch["image"][..., 0].astype(int)
    is_flat = ndimage.maximum_filter(levels, (1, 3, 3)) == ndimage.minimum_filter(levels, (1, 3, 3))  # no edge is near
    expected = np.select([levels == 0, levels == 30], [255, 255], (levels - 50) // 20)
    np.testing.assert_array_equal(batch["mask"][is_flat], expected[is_flat])
    assert is_flat.mean() > 0.6


def test_a_mask_and_an_image_that_is_not_interpolated_have_the_same_edges():
    augment = [v2.RandomResizedCrop((64, 32), interpolation="nearest-exact"), v2.RandomHorizontalFlip()]
    batch = load([encode(MASK, "PNG")] * 16, augment).batch(0)
    np.testing.assert_array_equal(batch["image"][..., 0], LEVELS[batch["mask"]])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (A.Resize(33, 33, mask_interpolation=1, area_for_downscale="image_mask"), "blended"),
        (transforms.RandomRotation(5), "would leave `mask` behind"),
        (v2.RandAugment(), "not supported by RandAugment"),
        (lambda image: image[:9], "of the image's size"),
        (lambda image: image[:, ::-1], "moved the image, so it must also take `mask`"),
    ],
)
def test_a_transform_that_would_spoil_the_mask_is_refused(step, message):
    with pytest.raises(HeadraceError, match=message):
        load([encode(MASK, "PNG")], [step])


def test_a_snapshot_shrinks_masks_without_blending(jobs_here):
    snapshot = ["snapshot.enabled=true", "snapshot.size=20", "snapshot.format=raw"]
    np.testing.assert_array_equal(load([encode(MASK, "PNG")], AS_IT_IS, *snapshot).batch(0)["mask"][0], MASK[::2, ::2])


def detection(tmp_path, augment):
    path, other = (write(tmp_path / f"{name}.parquet", plain() | {"image": [scene()] * 8}) for name in "tv")
    typed = [f"data.path={path}", f"data.val_path={other}", "task=detect", "loader.batch_size=8"]
    return headrace.load(*typed, augment=augment)


@pytest.mark.parametrize("slow", [[], [v2.RandomZoomOut(p=0.5), v2.RandomIoUCrop()]])
def test_boxes_follow_torchvisions_transforms(tmp_path, slow):
    batch = epoch(detection(tmp_path, [*slow, v2.RandomHorizontalFlip(), v2.Resize((200, 200))]))
    assert (batch["box_labels"] >= 0).sum() >= 8
    for image, boxes, labels in zip(batch["image"], batch["boxes"], batch["box_labels"], strict=True):
        for box, label in zip(boxes[labels >= 0], labels[labels >= 0], strict=True):
            rows, columns = np.nonzero(image[..., 2 - 2 * label] > 127)
            np.testing.assert_allclose(box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1.5)


@pytest.mark.parametrize(
    "letterbox",
    [
        [headrace.Letterbox(60, position="top_left")],
        [A.LongestMaxSize(60), A.PadIfNeeded(60, 60, fill=9)],
        [A.LongestMaxSize(60), A.PadIfNeeded(60, 60, position="top_left")],
        [v2.Resize(None, max_size=60), v2.CenterCrop(60)],
    ],
)
def test_validation_follows_a_letterboxed_training(tmp_path, letterbox):
    pipe = detection(tmp_path, letterbox)
    for name in ("image", "boxes"):
        np.testing.assert_allclose(pipe.validation.batch(0)[name], pipe.batch(0)[name], atol=1e-3)


def test_a_table_that_numbers_the_classes_otherwise_is_matched_by_name():
    for name, classes in {"a": ["sky", "road", "car"], "b": ["sky", "car", "road"]}.items():
        schema = pa.schema([pa.field("image", pa.binary()), mask_field(classes)])
        pq.write_table(pa.table([[encode(IMAGE, "PNG")], [encode(MASK % 3, "PNG")]], schema), f"{name}.parquet")
    common = ["task=segment", "loader.batch_size=1"]
    lists = {"augment": AS_IT_IS, "val_augment": AS_IT_IS}
    for pipe in (
        headrace.load("data.path=a.parquet", "data.val_path=b.parquet", *common, **lists).validation,
        headrace.load("data.path=b.parquet", "data.classes=[sky,road,car]", *common, augment=AS_IT_IS),
    ):
        assert pipe.split.samples.facts()["classes"] == ["sky", "road", "car"]
        np.testing.assert_array_equal(pipe.batch(0)["mask"][0], np.array([0, 2, 1])[MASK % 3])


def stripes(*values):
    return np.array(values, np.uint8)[np.arange(60) * len(values) // 60][None].repeat(40, axis=0)


DISC = cv2.circle(np.zeros((40, 60), np.uint8), (30, 20), 13, 1, -1)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (encode(cv2.GaussianBlur(DISC * 255, (5, 5), 0), "PNG"), DISC),
        (encode(DISC * 255), DISC),
        (encode(cv2.imdecode(np.frombuffer(encode(DISC * 255), np.uint8), 0), "PNG"), DISC),
        (encode(stripes(0, 85, 170, 255), "PNG"), stripes(0, 1, 2, 3)),
        (encode(stripes(0, 128, 255), "PNG"), stripes(0, 1, 2)),
        (encode(cv2.blur(stripes(0, 85, 170, 255), (3, 1)), "PNG"), stripes(0, 1, 2, 3)),
        (encode(DISC.astype(np.uint16) * 65535, "PNG"), DISC),
        (encode(stripes(0, 38, 75), "PNG"), stripes(0, 1, 2)),
        (encode(stripes(0, 29, 76, 170, 179, 255), "PNG"), stripes(0, 1, 2, 3, 4, 5)),
    ],
    ids=["blurred", "JPEG", "once a JPEG", "four greys", "three greys", "blurred greys", "16 bits", "dark", "close"],
)
def test_pictures_of_classes_stop_and_the_way_out_works(stored, expected):
    with pytest.raises(HeadraceError, match=r"soft edges|grey levels") as raised:
        load([stored])
    pipe = load([stored], AS_IT_IS, re.search(r"data\.classes=\S+]", str(raised.value))[0])
    facts, mask = pipe.split.samples.facts(), pipe.batch(0)["mask"][0]
    counted = mask != facts["ignore"]
    assert len(facts["classes"]) == expected.max() + 1
    assert counted.mean() >= 0.9 and (mask == expected)[counted].mean() > 0.99


def test_names_count_from_dark_to_light_and_a_saved_model_keeps_their_levels():
    facts = load([encode(stripes(0, 128, 255), "PNG")], AS_IT_IS, "data.classes=[sky,road,car]").split.samples.facts()
    as_saved = [f"++task.samples.{name}={value}" for name, value in facts["task_arguments"].items()]
    mask = load([encode(stripes(255, 0), "PNG")], AS_IT_IS, *as_saved).batch(0)["mask"][0]
    np.testing.assert_array_equal(mask, stripes(2, 0))


@pytest.mark.parametrize(
    "mask",
    [
        np.where(cv2.dilate(DISC, np.ones((3, 3))) > DISC, 255, 15 * DISC),
        stripes(0, 7, 8, 11, 26, 33),
        stripes(0, 1, 12, 93, 150, 255),
        stripes(10, 20, 50, 100),
        np.arange(2400).reshape(40, 60) % 151,
        np.random.default_rng(0).integers(0, 151, (40, 60)),
        cv2.line(np.zeros((40, 60), np.uint8), (0, 0), (59, 39), 40),
    ],
    ids=["VOC", "Cityscapes", "ADE20K", "sparse", "ramp", "noise", "thin"],
)
def test_class_numbers_are_not_taken_for_pictures(mask):
    survey = MaskSurvey([mask.astype(np.uint8)])
    assert not survey.has_soft_edges and not survey.has_grey_levels


def test_masks_that_mark_objects_with_1_or_else_255_stop():
    stored = [encode(DISC * white, "PNG") for white in (1, 255)]
    with pytest.raises(HeadraceError, match="white_is_one=true"):
        load(stored)
    np.testing.assert_array_equal(
        load(stored, AS_IT_IS, "+task.samples.white_is_one=true").batch(0)["mask"], [DISC] * 2
    )


@pytest.mark.parametrize("colour", [[0], [0, 0, 0], [255, 255, 255]])
def test_a_mask_may_be_drawn_in_its_alpha_channel(colour):
    shapes = [DISC, 0 * DISC]
    stored = [
        encode(np.dstack([np.full((40, 60, len(colour)), colour), 255 * own]).astype("u1"), "PNG") for own in shapes
    ]
    np.testing.assert_array_equal(load(stored, AS_IT_IS, "shuffle.enabled=false").batch(0)["mask"], shapes)


def test_masks_that_each_have_a_palette_of_their_own_stop():
    colours = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0]], np.uint8)
    stored = [encode(Image.fromarray(colours[own]).quantize(), "PNG") for own in (stripes(0, 1), stripes(0, 1, 2))]
    with pytest.raises(HeadraceError, match=r"different palettes.*task\.samples\.ignore=255"):
        load(stored)
    assert len(load(stored, AS_IT_IS, "task.samples.ignore=255").classes) == 3


def test_objects_that_another_table_marks_with_255_are_scored():
    white = [encode(DISC * 255, "PNG")]
    write(Path("val.parquet"), {"image": [encode(IMAGE, "PNG")], "mask": white})
    pipe = load([encode(DISC, "PNG")], AS_IT_IS, "data.val_path=val.parquet")
    np.testing.assert_array_equal(pipe.validation.batch(0)["mask"], [DISC])
    as_saved = [f"++task.samples.{name}={own}" for name, own in pipe.split.samples.facts()["task_arguments"].items()]
    np.testing.assert_array_equal(load(white, AS_IT_IS, *as_saved).batch(0)["mask"], [DISC])


def test_settings_say_which_values_are_classes_and_which_is_ignored():
    stored = [encode(stripes(0, 128, 255), "PNG")]
    for typed, expected in {
        "task.samples.ignore=255": (0, 128, 255),
        "data.classes=[255,0] task.samples.ignore=128": (1, 128, 0),
        "data.classes=[128,255] task.samples.ignore=0": (255, 0, 1),
    }.items():
        np.testing.assert_array_equal(load(stored, AS_IT_IS, *typed.split()).batch(0)["mask"][0], stripes(*expected))


def test_a_transformer_backbone_is_built_for_the_images_size():
    model = segmenter(load_settings(["model=test_vit"]).model, {"classes": [0, 1], "image_size": 32})
    assert model(torch.zeros(1, 3, 32, 32)).shape == (1, 2, 32, 32)
