"""Every annotation in a folder is used, or stops `pack`."""

import json
import unicodedata

import pyarrow.parquet as pq
import pytest

from headrace.errors import HeadraceError
from tests.support.tables import encode, pixels
from tests.unit.test_pack_streaming import pack_in_process, save_all

IMAGE = encode(pixels(0)[:20, :40], "PNG")
MASK = encode(pixels(0)[:20, :40, 0] % 2, "PNG")
BOX, NAMES = "0 0.5 0.5 0.5 0.5\n", "names: [cat]\n"
CORNERS = "<bndbox><xmin>10</xmin><ymin>5</ymin><xmax>30</xmax><ymax>15</ymax></bndbox>"
CAT = f"<object><name>cat</name>{CORNERS}</object>"
XML = f"<annotation>{CAT}</annotation>"
DECOMPOSED = unicodedata.normalize("NFD", "é")


def yolo(*names, top=""):
    return {f"{top}images/{name}.png": IMAGE for name in names} | {f"{top}labels/{name}.txt": BOX for name in names}


def voc(*names):
    return {f"JPEGImages/{name}.png": IMAGE for name in names} | {f"Annotations/{name}.xml": XML for name in names}


def packed(tmp_path, files, column, source="", **settings):
    """A column's values, in the order of the images' paths."""
    pack_in_process(save_all(tmp_path / "set", files) / source, tmp_path / "out", **settings)
    return pq.read_table(tmp_path / "out").sort_by("path")[column].to_pylist()


@pytest.mark.parametrize(
    "files",
    [
        yolo("a", top="unzipped/") | {"unzipped/data.yaml": NAMES},
        yolo("a") | {"data.yaml": NAMES, "copy.yml": NAMES, "runs/args.yaml": "val: true\n", "classes.txt": "old"},
        yolo("a") | {"data.yaml": NAMES, "images/a.txt": "A cat on a mat.", "results.png": IMAGE},
        {"train/a.png": IMAGE, "train/a.txt": BOX, "data.yaml": NAMES},
        {"images/a.PNG": IMAGE, "labels/a.TXT": BOX, "classes.txt": "cat"},
        {"images/a.png": IMAGE, "labels/a.png.txt": BOX, "classes.txt": "cat"},
        {"JPEGImages/a.png": IMAGE, "labels/a.txt": BOX, "classes.txt": "cat"},
        {f"images/{DECOMPOSED}.png": IMAGE, "labels/é.txt": BOX, "classes.txt": "cat"},
        yolo("classes") | {"data.yaml": NAMES},
        {"a.png": IMAGE, "a.xml": XML},
        {f"images/{DECOMPOSED}.png": IMAGE, "xmls/é.XML": XML},
        voc("a") | {"Annotations/a.xml": f"<annotation><objects>{CAT}</objects></annotation>"},
    ],
)
def test_annotations_are_found(tmp_path, files):
    assert packed(tmp_path, files, "label") == [["cat"]]
    assert pq.read_table(tmp_path / "out")["boxes"].to_pylist() == [[[10, 5, 20, 10]]]


def test_yolo_finds_labels_both_beside_images_and_in_their_folder(tmp_path):
    files = yolo("a") | {"images/b.png": IMAGE, "images/b.txt": BOX, "images/c.png": IMAGE}
    assert packed(tmp_path, files, "label") == [[0], [0], []]


@pytest.mark.parametrize(
    ("yaml", "lists", "splits"),
    [
        ("train: images/p\nval: images/q", {}, "train val other"),
        ("train: [images/p, images/r]\nval: ./images/q/\ntest:", {}, "train val train"),
        ("path: ../datasets/x\ntrain: images\nval: images/q\ntest: images/absent", {}, "train val train"),
        ("path: images\ntrain: p\nval: q\ntest: r", {}, "train val test"),
        ("train: ../images/p\nval: C:\\sets\\x\\images\\q", {}, "train val other"),
        ("train: images\nval: images", {}, "train train train"),
        (
            "train: lists/one.txt\nval: [two.txt]",
            {"lists/one.txt": "../images/p/a.png\n/mnt/x/images/r/a.png\n", "two.txt": "./images/q/a.png\r\n"},
            "train val train",
        ),
        ("", {"autosplit_train.txt": "./images/p/a.png", "autosplit_val.txt": "./images/r/a.png"}, "train other val"),
    ],
)
def test_yolos_yaml_decides_the_splits(tmp_path, yaml, lists, splits):
    files = yolo("p/a", "q/a", "r/a") | lists | {"data.yaml": NAMES + yaml}
    assert packed(tmp_path, files, "split") == splits.split()


@pytest.mark.parametrize("start", ["../sets/one", "{folder}/sets/one"])
def test_a_yaml_finds_its_own_data_set_from_elsewhere(tmp_path, start):
    start = start.format(folder=tmp_path / "set")
    files = yolo("train/a", "val/b", top="sets/one/") | yolo("train/c", top="sets/two/")
    files["conf/mine.yaml"] = f"{NAMES}train: {start}/images/train\nval: {start}/images/val"
    assert packed(tmp_path, files, "split", "conf/mine.yaml") == ["train", "val"]


def test_the_yaml_that_is_given_decides(tmp_path):
    files = yolo("a", top="data/") | {"conf/mine.yaml": f"{NAMES}path: ../data", "data/coco.yaml": "names: [person]"}
    assert packed(tmp_path, files, "label", "conf/mine.yaml") == [["cat"]]


@pytest.mark.parametrize(
    ("shape", "numbers", "points"),
    [("[2, 2]", "0.25 0.5 1 1", [[10, 10], [40, 20]]), ("[1, 3]", "0.25 0.5 2", [[10, 10, 2]])],
)
def test_key_points_are_kept_and_are_no_polygon(tmp_path, shape, numbers, points):
    files = yolo("a") | {"labels/a.txt": f"{BOX.strip()} {numbers}", "data.yaml": f"{NAMES}kpt_shape: {shape}"}
    assert packed(tmp_path, files, "keypoints") == [[points]]
    assert pq.read_table(tmp_path / "out")["boxes"].to_pylist() == [[[10, 5, 20, 10]]]


def test_vocs_lists_may_have_suffixes_and_name_background_images(tmp_path):
    files = voc("a", "é") | {"JPEGImages/b.png": IMAGE, "JPEGImages/never_annotated.png": IMAGE}
    files |= {"ImageSets/Main/train.txt": "# by hand\na.png\nb", "ImageSets/Main/val.txt": DECOMPOSED}
    assert packed(tmp_path, files, "split") == ["train", "train", "val"]
    assert pq.read_table(tmp_path / "out").sort_by("path")["label"].to_pylist() == [["cat"], [], ["cat"]]


@pytest.mark.parametrize(
    ("declared", "saved_in", "setting"),
    [("GB2312", "gb2312", "cp1252"), ("Shift_JIS", "shift_jis", "utf-8"), ("", "gbk", "gbk"), ("", "utf-16", "utf-8")],
)
def test_xml_is_read_in_its_own_encoding_or_else_in_the_setting(tmp_path, declared, saved_in, setting):
    text = (declared and f'<?xml version="1.0" encoding="{declared}"?>') + XML.replace("cat", "猫")
    files = voc("a") | {"Annotations/a.xml": text.encode(saved_in)}
    assert packed(tmp_path, files, "label", encoding=setting) == [["猫"]]


@pytest.mark.parametrize(
    "files",
    [
        {"a.png": IMAGE, "a_mask.png": MASK},
        {f"images/{DECOMPOSED}.png": IMAGE, "masks/é.PNG": MASK},
        {"train/a.png": IMAGE, "train/masks/a.png": MASK},
        {"train/image/a.png": IMAGE, "train/label/a.png": MASK},
        {"img/a.png": IMAGE, "gt/a.png": MASK},
    ],
)
def test_masks_are_found(tmp_path, files):
    assert packed(tmp_path, files, "mask") == [MASK]


def test_a_test_splits_folder_of_images_is_no_class(tmp_path):
    files = {"train/cat/images/a.png": IMAGE, "train/dog/images/b.png": IMAGE, "test/images/c.png": IMAGE}
    assert packed(tmp_path, files | {"sample_submission.csv": "c.png,cat"}, "label") == [None, "cat", "dog"]


def test_splits_below_the_top_folders_stop(tmp_path):
    files = {f"{top}/{split}/{top}.png": IMAGE for top in ("cat", "dog") for split in ("train", "val")}
    with pytest.raises(HeadraceError, match="has splits below its top folders"):
        packed(tmp_path, files, "label")
    assert packed(tmp_path, files, "label", format="folder") == ["cat", "cat", "dog", "dog"]


def test_captions_and_lists_of_files_leave_class_folders_alone(tmp_path):
    files = {"cat/a.png": IMAGE, "cat/a.txt": "A cat", "dog/b": IMAGE, "files.csv": "path\ncat/a.png", "LICENSE": "x"}
    assert packed(tmp_path, files | {"dog/c.png": IMAGE}, "label") == ["cat", "dog", "dog"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (yolo("a") | {"labels/b.txt": BOX}, "b.txt holds objects, but no image"),
        (yolo("a") | {"images/a.txt": BOX.replace("0 ", "1 ")}, "differ, but are of one image"),
        (yolo("a") | {"images/a.jpg": IMAGE}, "could belong to images/a.jpg or to images/a.png"),
        (yolo("a") | {"images/b.png": IMAGE, "images/b.xml": XML}, "b.xml holds objects"),
        (yolo("train/a") | {"images/val/b.png": IMAGE}, "no image of the split val"),
        (yolo("a") | {"data.yaml": NAMES, "coco.yaml": "names: [person]"}, "Give the right one as pack.source"),
        (yolo("a") | {"classes.txt": "cat", "coco.yaml": "names: [person]"}, "name the classes differently"),
        (yolo("a") | {"data.yaml": "names:\n  0:cat\n  1:dog"}, "space after the colon"),
        (yolo("a") | {"data.yaml": f"{NAMES}nc: 2"}, "`nc` is 2"),
        (yolo("a") | {"data.yaml": f"{NAMES}kpt_shape: [2, 3]"}, r"Line 1 .*kpt_shape: \[2, 3\]"),
        (yolo("a") | {"data.yaml": f"{NAMES}train: images\nval: ../valid/images"}, "val: ../valid/images"),
        (yolo("p/a", "q/a") | {"val.txt": "a.png"}, "could be images/p/a.png or images/q/a.png"),
        (yolo("train/a") | {"val.txt": "/x/images/val/a.png"}, "no such image"),
        (voc("a") | {"Annotations/b.xml": XML}, "b.xml holds objects, but no image"),
        (voc("a") | {"ImageSets/Main/val.txt": "a\nb"}, "Line 2 .* names b"),
        (voc("a") | {"ImageSets/Main/test.txt": "b"}, "Line 1 .* names b"),
        (voc("a") | {"Annotations/a.xml": XML.replace("object", "item")}, "<bndbox>, which is in no <object>"),
        (
            voc("a")
            | {"Annotations/a.xml": XML.replace(CAT, f"<size><width>20</width><height>40</height></size>{CAT}")},
            "but it is 40×20, so",
        ),
        ({"images/a.png": IMAGE, "masks/a.png": MASK, "masks/b.png": MASK}, "b.png has no image"),
        ({"images/a.png": IMAGE, "masks/a.png": MASK, "images/b.png": IMAGE, "masks/b.npy": "x"}, "b.npy is not an"),
        ({"images/a.png": IMAGE, "masks/a.png": MASK, "images/b.png": IMAGE, "val.txt": "b"}, "but has no mask"),
        ({"cat/a.png": IMAGE, "cat/a.xml": XML, "dog/b.png": IMAGE}, "pack.format=voc for the boxes"),
        ({"train/a.png": IMAGE, "train/_all.json": json.dumps({"annotations": []})}, "holds train/_all.json"),
        ({"a.png": IMAGE, "metadata.csv": "file_name,label\na.png,cat"}, "holds metadata.csv"),
        ({"pets/cat/a.png": IMAGE, "pets/dog/a.png": IMAGE}, "would have the label pets"),
        (yolo("a") | {"labels/a.txt": f"{BOX}1 .1 .1 .1 .1", "classes.txt": "crane\ncrane"}, "both named crane"),
        (yolo("a") | {"labels/a.txt": "1 .1 .1 .1 .1", "classes.txt": "cat\n\ndog"}, "class 1 has no name"),
        ({"images/a.png": IMAGE, "labelTxt/a.txt": "0 0 0 2 2 2 2 0 cat 0"}, "as in YOLO"),
        ({"images/a.png": IMAGE, "truth/a.png": MASK}, "truth has a picture for each in images"),
        ({"images/a.png": IMAGE, "all.txt": "images/a.png 3"}, "holds all.txt"),
        ({"train/cat/a.png": IMAGE, "val/images/b.png": IMAGE, "val/all.txt": "b.png\tcat"}, "holds val/all.txt"),
        ({"cat/a.png": IMAGE, "dog/a.HEIC": "x"}, "a.HEIC is in a format"),
    ],
)
def test_what_would_be_lost_or_guessed_stops(tmp_path, files, message):
    with pytest.raises(HeadraceError, match=message):
        packed(tmp_path, files, "path")


def test_a_coco_annotation_with_a_caption_keeps_its_box(tmp_path):
    box = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "caption": "A cat"}
    document = {"images": [{"id": 1, "file_name": "a"}], "annotations": [box], "categories": [{"id": 1, "name": "cat"}]}
    pack_in_process(save_all(tmp_path, {"a.json": json.dumps(document), "a": IMAGE}) / "a.json", tmp_path / "out")
    assert pq.read_table(tmp_path / "out", columns=["label", "text"]).to_pylist() == [
        {"label": ["cat"], "text": "A cat"}
    ]


@pytest.mark.parametrize(
    ("files", "private"),
    [
        (yolo("a"), "set/images/a.png"),
        (yolo("a"), "set/labels"),
        (voc("a"), "set/Annotations/a.xml"),
        ({"images/a.png": IMAGE, "masks/a.png": MASK}, "set/masks/a.png"),
        (yolo("a"), "out"),
    ],
)
def test_the_table_is_as_private_as_any_of_its_parts(tmp_path, files, private):
    save_all(tmp_path / "set", files)
    (tmp_path / "out").mkdir()
    (tmp_path / private).chmod(0o700)
    pack_in_process(tmp_path / "set", tmp_path / "out")
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "out", *tmp_path.glob("out/**/*")])
