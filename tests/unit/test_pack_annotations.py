"""Packing boxes and masks from VOC, YOLO, folders of masks and COCO's polygons."""

import json

import numpy as np
import pytest
from torchvision.transforms import v2

import headrace
from headrace.errors import HeadraceError
from tests.support.scenes import HEIGHT, WIDTH, scene
from tests.support.tables import REAL_FILES, column, encode, epoch, needs_real_files
from tests.unit.test_pack import pack, save

CORNERS = [[10, 20, 40, 44], [70, 40, 110, 72]]
MASK = np.kron([[0, 1], [2, 255]], np.ones((HEIGHT // 2, WIDTH // 2))).astype(np.uint8)
THINGS = "".join(
    f"<object><name> {name} </name><part><bndbox/></part><bndbox><xmin>{a}</xmin><ymin>{b}.0</ymin><xmax>{c}</xmax>"
    f"<ymax>{d}</ymax></bndbox></object>"
    for name, (a, b, c, d) in zip(("blé", "no"), CORNERS, strict=True)
)
XML = f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>{THINGS}</annotation>"
YOLO = "0 0.208333333 0.4 0.25 0.3\r\n\r\n1 0.58333333 0.5 0.91666667 0.5 0.75 0.9\r\n"


def rows(table, task, *overrides):
    pipe = headrace.load(f"data.path={table}", "loader.batch_size=1", *overrides, task=task, augment=[v2.Identity()])
    return epoch(pipe), pipe.split.samples.facts().get("classes", pipe.classes)


@pytest.mark.parametrize(
    "files",
    [
        {"V/JPEGImages/a.png": scene(), "V/Annotations/a.xml": XML, "V/ImageSets/Main/val.txt": "\ufeffa\r\n"},
        {
            "JPEGImages/a.png": scene(),
            "Annotations/a.xml": f'<?xml version="1.0" encoding="UTF-16"?>{XML}'.encode("utf-16"),
            "ImageSets/Main/trainval.txt": "a",
            "ImageSets/Main/val.txt": "a",
        },
        {"val/images/a.png": scene(), "val/annotations/a.xml": XML},
        {"d/a.png": scene(), "d/a.txt": YOLO, "obj.names": "blé\nno", "val.txt": "data\\d\\a.png\r\n"},
        {"images/a.png": scene(), "labels/a.txt": YOLO, "classes.txt": "blé\nno", "val.txt": "./images/a.png"},
        {"images/val/a.b.png": scene(), "labels/val/a.b.txt": YOLO, "data.yaml": "names: [blé, no]"},
        {"val/images/a.png": scene(), "val/labels/a.txt": "\ufeff" + YOLO, "data.yaml": "names:\n  0: blé\n  1: no"},
        {"val/images/a.png": scene(), "val/labels/a.txt": YOLO, "val/labels/classes.txt": "blé\r\nno\r\n"},
    ],
)
def test_voc_and_yolo_train_as_they_are_packed(tmp_path, files):
    save(tmp_path, files)
    batch, classes = rows(pack(tmp_path), "detect")
    np.testing.assert_allclose(batch["boxes"][0], CORNERS, atol=1e-3)
    assert ([classes[n] for n in batch["box_labels"][0]], column("out", "split")) == (["blé", "no"], ["val"])


def test_a_yolo_image_without_a_file_has_no_box(tmp_path, capsys):
    save(tmp_path, {"images/a.png": scene(), "images/b.png": scene(), "labels/a.txt": YOLO, "labels/c.txt": ""})
    assert sorted(column(pack(tmp_path), "label")) == [[], [0, 1]]
    assert "and so no box" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("image", "mask", "overrides"),
    [
        ("images/a.png", "masks/a.png", []),
        ("images/training/a.png", "annotations/training/a_mask.png", []),
        ("V/JPEGImages/a.png", "V/SegmentationClass/a.png", []),
        ("left/x/a.png", "right/x/a.png", ["pack.images={}/left", "pack.masks={}/right"]),
    ],
)
def test_folders_of_masks(tmp_path, image, mask, overrides):
    save(tmp_path, {image: scene(), mask: encode(MASK, "PNG"), "classes.txt": "sky\nroad\ncar\n"})
    batch, classes = rows(pack(tmp_path, *(override.format(tmp_path) for override in overrides)), "segment")
    np.testing.assert_array_equal(batch["mask"][0], MASK)
    assert classes == ["sky", "road", "car"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels/a.txt": "0 0,5 0,5 0,1 0,1"}, r"Line 1 of .*a.txt is not a class number"),
        ({"labels/a.txt": "\n0 50 50 10 10"}, "Line 2 .* outside 0 to 1"),
        ({"labels/a.txt": "2 .5 .5 .1 .1", "classes.txt": "a\nb"}, "class 2, but only 2"),
        ({"masks/a.png": encode(MASK[:9], "PNG")}, "is 120×9, but its image, upright, is 120×80"),
        ({"masks/a.jpg": encode(MASK)}, "is a JPEG"),
        ({"masks/b.png": encode(MASK, "PNG")}, "no image with a mask of its name"),
        ({"JPEGImages/a.png": scene(), "Annotations/a.xml": XML.replace(">10<", ">1O<")}, "xmin is '1O'"),
        (
            {"JPEGImages/a.png": scene(), "Annotations/a.xml": XML.replace(">120<", ">60<")},
            "is 60×80, but it is 120×80",
        ),
    ],
)
def test_a_faulty_annotation_is_named(tmp_path, files, message):
    save(tmp_path, {"images/a.png": scene()} | files)
    with pytest.raises(HeadraceError, match=message):
        pack(tmp_path)


def test_cocos_polygons_become_masks_with_small_objects_on_top_and_crowds_ignored(tmp_path):
    def square(start, end):
        return {"segmentation": [[start, start, end, start, end, end, start, end]]}

    crowd = {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [HEIGHT * (WIDTH - 1), HEIGHT]}, "iscrowd": 1}
    things = [square(20, 30) | {"category_id": 9}, square(10, 50), crowd]
    document = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "annotations": [{"image_id": 1, "category_id": 4, "bbox": [0, 0, 1, 1]} | thing for thing in things],
        "categories": [{"id": 4, "name": "table"}, {"id": 9, "name": "cup"}],
    }
    source = save(tmp_path, {"a.json": json.dumps(document), "a.png": scene()})
    batch, classes = rows(pack(source, "pack.format=coco_masks"), "segment")
    expected = np.zeros((HEIGHT, WIDTH))
    expected[10:50, 10:50], expected[20:30, 20:30], expected[:, -1] = 1, 2, 255
    np.testing.assert_array_equal(batch["mask"][0], expected)
    assert classes == ["background", "table", "cup"]


@needs_real_files
def test_real_polygons_lie_inside_their_boxes():
    table = pack(REAL_FILES / "coco/annotations/instances_val2017.json", "pack.format=coco_masks")
    typed = [f"data.path={table}", "task=segment", "loader.batch_size=1", "data.keep=[boxes,label]"]
    pipe = headrace.load(
        *typed,
        augment=[v2.Pad((0, 0, 640, 640)), lambda image, mask: {"image": image[:640, :640], "mask": mask[:640, :640]}],
    )
    classes = pipe.split.samples.facts()["classes"]
    for batch in map(pipe.batch, range(10)):
        covered = np.isin(batch["mask"][0], [0, 255])
        for (x, y, w, h), label in zip(np.array(batch["boxes"][0], int), batch["label"][0], strict=True):
            window = np.s_[max(0, y - 1) : y + h + 2, max(0, x - 1) : x + w + 2]
            covered[window] |= batch["mask"][0][window] == classes.index(label)
        assert covered.all()
