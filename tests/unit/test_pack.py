import json

import pyarrow.parquet as pq
import pytest
from PIL import Image

from app import pack as pack_command
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from tests.support.tables import REAL_FILES, column, encode, epoch, needs_real_files, photos, pixels

CSV = 'id,text,price\n007,"Café, s\'il ""vous""\nplaît",1.5\n8,NA,2\n9,,\n'
ROWS = [
    {"id": "007", "text": 'Café, s\'il "vous"\nplaît', "price": 1.5},
    {"id": "8", "text": "NA", "price": 2},
    {"id": "9", "text": None, "price": None},
]


def pack(source, *overrides, out="out"):
    pack_command.main(load_settings([f"pack.source={source}", f"pack.out={out}", *overrides]))
    return out


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / next(iter(files))


def test_a_folder_of_images_trains_in_mixed_row_groups(tmp_path, capsys):
    images = {
        f"{split}/{name}/{n}.JPG": encode(pixels(n))
        for split in ("train", "val")
        for name in ("cat", "dog")
        for n in range(20)
    }
    save(
        tmp_path, images | dict.fromkeys(["train/.DS_Store", "train/cat/Thumbs.db", "__MACOSX/train/cat/._0.JPG"], "x")
    )
    pipe = photos(
        pack(tmp_path, "pack.row_group_bytes=10kB", "pack.file_bytes=25kB"),
        "data.filter=split = 'train'",
        "data.keep=[path]",
    )
    rows = epoch(pipe)
    assert [pipe.classes[label] for label in rows["label"]] == [path.split("/")[1] for path in rows["path"]]
    assert len(pipe.split.index.files) > 1
    assert set(pq.ParquetFile(pipe.locate(0)[0]).read_row_group(0)["label"].to_pylist()) == {"cat", "dog"}
    assert {row["path"]: row["image"] for row in pq.read_table("out").to_pylist()} == images
    assert "Left out 3 file(s)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "overrides"),
    [
        (CSV, []),
        ("\ufeff" + CSV.replace("\n", "\r\n"), []),
        (CSV.replace("\n", "\r"), []),
        ("\n" + CSV.replace("\n8", "\n\n,,\n8") + "\n\n", []),
        (CSV.replace(",", ";").replace("é;", "é,"), []),
        ("sep=|\n" + CSV.replace(",", "|").replace("é|", "é,"), []),
        (CSV.replace("id,text,price", " id , text,price,,"), []),
        (CSV.replace("\n9", "\nid,text,price\n9"), []),
        (CSV.replace(",", "\t").replace("é\t", "é,").encode("utf-16"), ["pack.encoding=utf-16"]),
        (CSV.encode("cp1252"), ["pack.encoding=cp1252"]),
        ("Prices,,\n\n" + CSV, ["pack.skip_lines=1"]),
        ("Prices\n" + CSV, []),
        ("Prices,,\n" + CSV, []),
        (CSV.replace("9,,", "9,,N/A"), ["pack.types.price=float"]),
    ],
)
def test_csv_as_people_save_it_gives_the_same_rows(tmp_path, content, overrides):
    assert pq.read_table(pack(save(tmp_path, {"t.csv": content}), *overrides)).to_pylist() == ROWS


@pytest.mark.parametrize("layout", ["{}\n{}\n{}\n", "\ufeff{}\r\n\r\n{}\r\n{}", "[\n{},\n{},\n{}\n]"])
@pytest.mark.parametrize("name", ["t.jsonl", "t.json"])
def test_json_lines_and_arrays_give_the_same_rows(tmp_path, layout, name):
    lines = [json.dumps({key: value for key, value in row.items() if value}, ensure_ascii=False) for row in ROWS]
    assert pq.read_table(pack(save(tmp_path, {name: layout.format(*lines)}))).to_pylist() == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", CSV.encode("cp1252"), "pack.encoding"),
        ("t.csv", CSV.encode("utf-16-le"), "pack.encoding"),
        ("t.csv", "text\nhello, world\nfoo, bar\n", "Quote text"),
        ("t.csv", "Prices, by shop\n" + CSV, "pack.skip_lines"),
        ("t.csv", "a;b\n1,5;x\n", "line 2 has `1,5`.*pack.types.a"),
        ("t.csv", "a,b\n1,x\nNA,y\n", "line 3 has `NA`"),
        ("t.csv", "a,b;c\n1,x;y\n", "pack.delimiter"),
        ("t.csv", "a,b\n1,one, two\n", "Line 2 .* 3 fields"),
        ("t.csv", 'a,b\n1,"open\n2,x\n', "Line 2 .* quote"),
        ("t.csv", "a,b\n1,x\n2,x\n3,x\n#DIV/0!,y\n", "line 5 has `#DIV/0!`"),
        ("t.csv", "a,b\n9007199254740993,x\n1.5,y\n", "line 2 has `9007199254740993`"),
        ("t.jsonl", '{"a": 1}\n{"a": 99999999999999999999}\n', "a on line 2 does not fit"),
        ("t.csv", "a,a\n1,2\n", "twice"),
        ("t.csv", "a.jpg,cat\nb.jpg,cat\n", "looks like data"),
        ("t.csv", "", "no rows"),
        ("t.csv", "image,label\nabsent.jpg,a\n", "line 2 names absent.jpg"),
        ("t.jsonl", '{"a": 1}\n{"a": "1"}\n', "a is '1' .int. on line 1 but '1' .str. on line 2"),
        ("t.jsonl", '{"a": 1}\n{"a": \n', "Line 2 .* not JSON"),
        ("t.xlsx", "PK", "pack.format"),
    ],
)
def test_what_is_ambiguous_is_named_and_nothing_is_written(tmp_path, name, content, message):
    with pytest.raises(HeadraceError, match=message):
        pack(save(tmp_path, {name: content}), out=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_list_of_paths_embeds_its_images_and_partitions_read_back(tmp_path):
    image = encode(pixels(0))
    source = save(tmp_path, {"t.csv": "image,label\nimg\\a.jpg,../a=b\nimg/a.jpg,\n", "img/a.jpg": image})
    assert column(pack(source, "pack.partition_by=label"), "label") == ["../a=b", None]
    assert column("out", "image") == [image] * 2


def coco(**changes):
    images = [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}]
    note = {"id": 5, "image_id": "2", "category_id": 7, "bbox": [1, 2, "3.5", 4]} | changes
    return json.dumps({"images": images, "annotations": [note], "categories": [{"id": 7, "name": "cat"}]}, indent=1)


def test_coco_keeps_images_without_boxes_and_names_broken_annotations(tmp_path):
    source = save(tmp_path, {"annotations/instances_val.json": coco(), "val/a.jpg": b"a", "val/b.jpg": b"b"})
    rows = pq.read_table(pack(source)).select(["image", "boxes", "label"]).to_pylist()
    assert rows == [
        {"image": b"a", "boxes": [], "label": []},
        {"image": b"b", "boxes": [[1, 2, 3.5, 4]], "label": ["cat"]},
    ]
    with pytest.raises(HeadraceError, match=r"holds annotations/instances_val\.json"):
        pack(tmp_path, out="other")
    for change, message in [
        ({"image_id": 3}, "for image 3"),
        ({"category_id": 1}, "category 1"),
        ({"bbox": []}, "bbox"),
    ]:
        source.write_text(coco(**change))
        with pytest.raises(HeadraceError, match=f"Annotation 5 .*{message}"):
            pack(source, out="other")


@needs_real_files
def test_real_files_pack_whole():
    boxes = [
        column(pack(REAL_FILES / f"coco/annotations/instances_{name}2017.json", out=name), "boxes")
        for name in ("train", "val")
    ]
    assert (sum(map(len, boxes)), sum(len(found) for rows in boxes for found in rows)) == (100, 852)
    assert pq.read_table(pack(REAL_FILES / "text/banking77_train.csv", out="bank")).num_rows == 10_003
    assert pq.read_table(pack(REAL_FILES / "text/nsmc.jsonl", out="films")).num_rows == 31_233


def test_it_never_overwrites(tmp_path):
    source = save(tmp_path, {"t.csv": CSV})
    assert column(pack(source), "id") == ["007", "8", "9"]
    with pytest.raises(HeadraceError, match="never overwritten"):
        pack(source)


@pytest.mark.parametrize(
    ("cells", "settings", "texts"),
    [
        (['"Tide" is fine', "long"], [], ['"Tide" is fine', "long"]),
        (['"Tide"', 'a 5" nail'], [], ['"Tide"', 'a 5" nail']),
        (['"""Tide"" is fine"', '"two\nlines"'], [], ['"Tide" is fine', "two\nlines"]),
        (['"a start', 'an end"'], ["pack.quoting=false"], ['"a start', 'an end"']),
        (['"a start', 'an end"'], [], None),
        (['"Tide"', '"Wave"'], [], ["Tide", "Wave"]),
        (['"Tide, high"', "Wave"], [], ["Tide, high", "Wave"]),
        (['"Tide"', "Wave"], [], None),
    ],
)
def test_a_tsv_is_read_with_or_without_quoting(tmp_path, cells, settings, texts):
    source = save(tmp_path, {"a.tsv": "text\tlabel\n" + "".join(f"{cell}\t1\n" for cell in cells)})
    if texts:
        assert pq.read_table(pack(source, *settings))["text"].to_pylist() == texts
    else:
        with pytest.raises(HeadraceError, match=r"line 2 .*pack\.quoting"):
            pack(source)


@pytest.mark.parametrize("title", ["", "Sales\n", "Sales,,\n,,\n", "Sales, first quarter\nby shop\n\n"])
def test_a_title_and_nan_give_the_table_of_a_clean_file(tmp_path, capsys, title):
    source = save(tmp_path, {"a.csv": f"{title}shop,sold,share\na,1,0.5\nb,NaN,nan\nnan,3,-inf\n"})
    assert pq.read_table(pack(source)).to_pydict() == {
        "shop": ["a", "b", "nan"],
        "sold": [1, None, 3],
        "share": [0.5, None, float("-inf")],
    }
    assert ("for a title" in capsys.readouterr().out) == bool(title)


@pytest.mark.parametrize(
    ("names", "outcome"),
    [
        (["train/cat/a.png", "test/cat/a.png", "extra/x/a.png"], "beside the folder extra"),
        (["VOC2007/JPEGImages/a.png", "VOC2007/Annotations/a.xml"], "Pascal VOC"),
        (["train/images/a.png", "train/labels/b.txt"], "YOLO"),
        (["seg_train/cat/a.png", "seg_test/dog/a.png"], {"cat", "dog"}),
        (["train/a.png", "car/a.png"], {"train", "car"}),
    ],
)
def test_folders_that_are_no_classes_do_not_become_classes(tmp_path, names, outcome):
    save(tmp_path, dict.fromkeys(names, encode(pixels(0), "PNG")))
    if isinstance(outcome, set):
        assert set(column(pack(tmp_path), "label")) == outcome
    else:
        with pytest.raises(HeadraceError, match=outcome):
            pack(tmp_path)


@pytest.mark.parametrize(("declared", "message"), [((48, 40), "once its EXIF orientation"), ((20, 24), "is 40×48,")])
def test_a_coco_size_that_contradicts_the_image_is_refused(tmp_path, declared, message):
    (exif := Image.Exif())[0x0112] = 6
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": declared[0], "height": declared[1]}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5]}],
        "categories": [{"id": 1, "name": "spot"}],
    }
    with pytest.raises(HeadraceError, match=rf"a\.jpg.*{message}"):
        pack(save(tmp_path, {"a.json": json.dumps(document), "a.jpg": encode(pixels(0), exif=exif)}))
    assert not list(tmp_path.cwd().iterdir())


def test_a_setting_of_another_format_is_refused(tmp_path):
    with pytest.raises(HeadraceError, match=r"pack\.delimiter is for CSV"):
        pack(save(tmp_path, {"a.jsonl": '{"a": 1}'}), "pack.delimiter=;")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "image\n../own.png"),
        ("t.json", '{"images": [{"id": 1, "file_name": "../own.png"}], "annotations": []}'),
    ],
)
def test_a_file_outside_the_sources_folder_is_embedded_only_on_trust(tmp_path, name, text):
    save(tmp_path, {f"download/{name}": text, "own.png": b"private"})
    with pytest.raises(HeadraceError, match="confine_paths=false"):
        pack(tmp_path / "download" / name)
    assert column(pack(tmp_path / "download" / name, "data.confine_paths=false"), "image") == [b"private"]
