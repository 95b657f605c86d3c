"""`pack` reads WebDataset's shards, and folders of sounds or videos."""

import io
import json
import tarfile
import tracemalloc

import pyarrow.parquet as pq
import pytest

from headrace.convert import rows, webdataset
from headrace.errors import HeadraceError
from tests.unit.test_pack_streaming import pack_in_process, save_all


def shard(files, mode="w"):
    """`files` is a dict, or a list of pairs. None makes a link."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            member, content = tarfile.TarInfo(name), content.encode() if isinstance(content, str) else content
            member.size, member.type = len(content or b""), tarfile.SYMTYPE if content is None else tarfile.REGTYPE
            archive.addfile(member, io.BytesIO(content or b""))
    return file.getvalue()


def packed(tmp_path, files, source="", **changes):
    summary = pack_in_process(save_all(tmp_path / "in", files) / source, tmp_path / "out", **changes).summary
    return pq.read_table(tmp_path / "out").to_pydict(), "\n".join(summary)


def test_each_sample_is_a_row_and_the_last_shard_can_add_a_column_or_widen_a_type(tmp_path):
    first = {"./d.1/a.JPG": b"A", "./d.1/._a.JPG": b"", "./d.1/a.cls": "3\n", "./d.1/a.json": '{"score": 1}'}
    second = {"b.png": b"B", "b.cls": "12", "b.txt": "é", "b.json": '{"score": 0.5, "tags": ["x"]}', "b.seg.png": b"S"}
    files = {"00.tar": shard(first), "01.tar.gz": shard(second | {"b.pth": b"P", "README": ""}, "w:gz"), "00.json": ""}
    table, summary = packed(tmp_path, files)
    assert table == {
        "image": [b"A", b"B"],
        "label": [3, 12],
        "json": [{"score": 1.0, "tags": None}, {"score": 0.5, "tags": ["x"]}],
        "text": [None, "é"],
        "seg": [None, b"S"],
        "pth": [None, b"P"],
        "key": ["d.1/a", "b"],
        "shard": ["00.tar", "01.tar.gz"],
    }
    assert "1 of 2 samples have no .txt" in summary and "Left out 1 file(s)" in summary


def test_files_of_one_kind_in_a_sample_get_a_column_each(tmp_path):
    sample = {"a.jpg": b"J", "a.png": b"P", "a.flac": b"F", "a.mp4": b"M", "a.cls": "007", "a.key.txt": "k"}
    table, _ = packed(tmp_path, {"0.tar": shard(sample)}, "0.tar")
    assert {name: cells[0] for name, cells in table.items()} == {
        "jpg": b"J", "png": b"P", "audio": b"F", "video": b"M", "label": "007", "key_": "k",
        "key": "a", "shard": "0.tar",
    }  # fmt: skip


@pytest.mark.parametrize("values", [[{"a": 1}, {"a": "x"}], [{"a": {}}, {}], [{f"{n}": n for n in range(300)}, {}]])
def test_json_that_fits_no_struct_stays_text(tmp_path, values):
    texts = list(map(json.dumps, values))
    table, summary = packed(tmp_path, {f"{n}.tar": shard({"a.json": text}) for n, text in enumerate(texts)})
    assert table["json"] == texts and "fit no one struct" in summary


def test_ranges_choose_shards_and_their_names_keep_splits_apart(tmp_path):
    files = {f"x-{split}-{n:02d}.tar": shard({f"{n}.txt": split}) for split in ("train", "val") for n in (8, 9, 10)}
    table, _ = packed(tmp_path / "some", files, "x-train-{09..10}.tar")
    assert table["key"] == ["9", "10"] and "split" not in table
    table, _ = packed(tmp_path / "all", files)
    assert table["split"] == table["text"] == ["train"] * 3 + ["val"] * 3
    with pytest.raises(HeadraceError, match=r"x-val-11\.tar does not exist"):
        packed(tmp_path / "more", files, "x-val-{09..11}.tar")


def test_keys_may_have_dots_and_an_empty_label_leaves_the_others_numbers(tmp_path):
    files = {"0.tar": shard({"d.1/22.05.png": b"A", "d.1/22.05.cls": "10", "d.1/22.06.png": b"B", "d.1/22.06.cls": ""})}
    table, _ = packed(tmp_path, files, key_ends="last_dot")
    assert (table["key"], table["image"], table["label"]) == (["d.1/22.05", "d.1/22.06"], [b"A", b"B"], [10, None])


WHOLE = shard({"a.jpg": b"A" * 600, "b.jpg": b"B"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[:700], "damaged or cut short"),
        (WHOLE[:1536], "damaged or cut short"),
        (WHOLE[:1536] + b"?" + WHOLE[1537:], "damaged or cut short"),
        (shard({"a.jpg": b"A"}, "w:gz")[:-4], "damaged or cut short"),
        (b"<html>", "damaged or cut short"),
        (shard({}), "no samples"),
        (shard({"a.jpg": None}), "is a link"),
        (shard([("a.jpg", b"1"), ("a.jpg", b"2")]), "twice"),
        (shard({"a.jpg": b"", "b.jpg": b"", "a.cls": "1"}), "do not follow each other"),
        (shard({"a.mp3": b"", "Track 2.0.mp3": b""}), r"Track 2\.0\.mp3 would go .* pack\.key_ends=last_dot"),
        (shard({"a.json": "{"}), r"a\.json cannot be read"),
        (shard({"a.txt": b"\xff"}), r"pack\.encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_shard_that_would_lose_rows_or_values_stops_it(tmp_path, content, message):
    with pytest.raises(HeadraceError, match=message):
        packed(tmp_path, {"0.tar": content})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("column", "suffix"), [("audio", "WAV"), ("video", "mkv")])
def test_class_folders_of_sounds_or_videos_are_stored_as_they_are(tmp_path, column, suffix):
    names = [f"{split}/{label}/0.{suffix}" for split in ("train", "val") for label in ("cat", "dog")]
    table, summary = packed(tmp_path, {name: name for name in [*names, "train/cat/cover.jpg"]})
    assert sorted(zip(table["path"], table[column], table["split"], table["label"], strict=True)) == [
        (name, name.encode(), *name.split("/")[:2]) for name in names
    ]
    assert "cover.jpg" in summary


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/0.mp4": "", "a/1.avi": ""}, r"1\.avi is in a format that cannot be read"),
        ({"x.wav": "", "metadata.csv": "file_name,label\nx.wav,1\n"}, r"metadata\.csv, which would go unread"),
        ({"x.wav": "", "a/y.wav": ""}, "no class folder, though other sounds are"),
        ({"x.mp4": "a" * 100}, "a cell may hold"),
    ],
)
def test_a_folder_that_would_lose_files_or_labels_stops_it(tmp_path, files, message, monkeypatch):
    monkeypatch.setattr(rows, "_MOST_CELL_BYTES", 99)
    with pytest.raises(HeadraceError, match=message):
        packed(tmp_path, files)


@pytest.mark.slow
@pytest.mark.parametrize("in_a_shard", [False, True])
def test_memory_does_not_grow_with_the_source(tmp_path, in_a_shard, monkeypatch):
    monkeypatch.setattr(webdataset, "_CHUNK_BYTES", 2**18)

    def peak(count):
        files = {f"{number}.mp4": bytes([number]) * 2**17 for number in range(count)}
        source = save_all(tmp_path / f"in{count}", {"0.tar": shard(files)} if in_a_shard else files)
        tracemalloc.start()
        try:
            pack_in_process(source, tmp_path / f"out{count}", row_group_bytes=2**18, file_bytes=2**19)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # which imports and caches
    assert peak(120) < 1.5 * peak(12)
