"""`pack` reads text in chunks, and can be killed."""

import functools
import json
import signal
import subprocess
import sys
import tracemalloc

import fsspec
import pyarrow.parquet as pq
import pytest

from headrace.config.compose import load_settings
from headrace.convert import lines
from headrace.convert.pack import pack
from headrace.errors import HeadraceError
from headrace.lake import folder_lock
from headrace.lake.storage import Storage

default_settings = functools.cache(lambda: load_settings([]))  # composing takes longer than packing


def pack_in_process(source, out, **changes):
    settings = default_settings()
    config = settings.pack.model_copy(update={"source": str(source), "out": str(out), **changes})
    return pack(config, Storage(settings.storage, settings.cache), image_column="image")


def save_all(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.fixture
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(lines, "_CHUNK_ROWS", 2)


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        (
            "t.csv",
            "a,b,c\n1,1,\n2,2,\n0.5,007,3\n",
            {"a": [1.0, 2.0, 0.5], "b": ["1", "2", "007"], "c": [None, None, 3]},
        ),
        (
            "t.jsonl",
            '{"a": [], "b": {"x": 1}}\n{"a": [1]}\n{"a": [0.5], "b": {"y": "s"}, "c": true}\n',
            {"a": [[], [1.0], [0.5]], "b": [{"x": 1, "y": None}, None, {"x": None, "y": "s"}], "c": [None, None, True]},
        ),
    ],
)
def test_the_last_chunk_can_decide_a_type(tmp_path, tiny_chunks, name, text, columns):
    pack_in_process(save_all(tmp_path, {name: text}) / name, tmp_path / "out")
    assert repr(pq.read_table(tmp_path / "out").to_pydict()) == repr(columns)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", 'a,b\n1,"x\ny"\n2,x\n3,x\nNA,x\n', "line 6 has `NA`"),
        ("t.jsonl", '{"a": 1}\n{}\n\n{"a": "x"}\n', "on line 1 but 'x' .str. on line 4"),
        ("t.jsonl", '{"a": [1]}\n{}\n{"a": ["x"]}\n', "a on line 3 does not fit"),
        ("t.jsonl", '{"a": 9007199254740993}\n{}\n{"a": 0.5}\n', "a on line 1 does not fit"),
    ],
)
def test_a_conflict_between_chunks_names_its_line(tmp_path, tiny_chunks, name, text, message):
    with pytest.raises(HeadraceError, match=message):
        pack_in_process(save_all(tmp_path, {name: text}) / name, tmp_path / "out")


def test_chunks_leave_no_mark_on_partitions_row_groups_or_images(tmp_path, monkeypatch):
    files = {f"{n}.jpg": b"%d" % n * 30 for n in range(23)}
    files["t.csv"] = "image,split\n" + "".join(f"{n}.jpg,s{n % 3}\n" for n in range(23))
    for out, chunk_rows in (("whole", 100), ("chunked", 2)):
        monkeypatch.setattr(lines, "_CHUNK_ROWS", chunk_rows)
        pack_in_process(save_all(tmp_path, files) / "t.csv", tmp_path / out, row_group_bytes=70)
    whole, chunked = (
        [path.read_bytes() for path in sorted(tmp_path.glob(f"{out}/*/*"))] for out in ("whole", "chunked")
    )
    assert whole == chunked
    rows = pq.read_table(tmp_path / "chunked").to_pylist()
    assert len(rows) == 23 and all(row["image"] == files[row["image_path"]] for row in rows)


@pytest.mark.parametrize(("name", "header", "line"), [("t.csv", "a,b\n", "1,{}\n"), ("t.jsonl", "", '{{"a": "{}"}}\n')])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name, header, line):
    monkeypatch.setattr(lines, "_CHUNK_CHARACTERS", 2**15)
    save_all(tmp_path, {name: header + line.format("x" * 2000) * 2000, "warm.csv": "a\n1"})
    pack_in_process(tmp_path / "warm.csv", tmp_path / "warm")
    tracemalloc.start()
    try:
        assert pack_in_process(tmp_path / name, tmp_path / "out", row_group_bytes=2**16).rows == 2000
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / name).stat().st_size / 3
    finally:
        tracemalloc.stop()


def test_a_remote_source_is_read(tmp_path):
    fsspec.filesystem("memory").pipe_file(f"/{tmp_path.name}/t.jsonl", json.dumps({"a": 1}).encode())
    assert pack_in_process(f"memory://{tmp_path.name}/t.jsonl", tmp_path / "out").rows == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_pack_leaves_nothing_once_it_has_run_again(tmp_path, number):
    source, out = save_all(tmp_path, {"t.csv": "a\n1\n", "lake/other": ""}) / "t.csv", tmp_path / "lake/t"
    script = (
        "import os, runpy; from headrace.lake.storage import Storage; write = Storage.write\n"
        f"Storage.write = lambda *given: (write(*given), os.kill(os.getpid(), {int(number)}))\n"
        "runpy.run_module('app.pack', run_name='__main__')"
    )
    assert subprocess.run([sys.executable, "-c", script, f"pack.source={source}", f"pack.out={out}"]).returncode
    left = {path.name for path in out.parent.iterdir()} - {"other"}
    assert left == (set() if number == signal.SIGTERM else {"_t.partial"})
    assert pack_in_process(source, out).rows == 1
    assert sorted(path.name for path in out.parent.rglob("*")) == ["_SUCCESS", "other", "part-00000.parquet", "t"]


def test_the_draft_of_a_running_pack_is_left_alone(tmp_path):
    save_all(tmp_path, {"t.csv": "a\n1\n", "_out.partial/part-00000.parquet": "x"})
    storage = Storage(default_settings().storage, default_settings().cache)
    with folder_lock.locked(storage, f"{tmp_path}/_out.partial", ""), pytest.raises(HeadraceError, match="in use"):
        pack_in_process(tmp_path / "t.csv", tmp_path / "out")
    assert (tmp_path / "_out.partial/part-00000.parquet").exists()


@pytest.mark.parametrize(
    ("left", "kept"),
    [
        (["_partial/part-00007.parquet"], None),
        (["_partial/k=1/part-00007.parquet", "_partial/_SUCCESS", "k=1/part-00007.parquet"], None),
        (["_partial/part-00007.parquet", "part-00007.parquet", "_SUCCESS"], ["_SUCCESS", "part-00007.parquet"]),
        (["_partial/part-00007.parquet", "mine.parquet"], ["_partial/part-00007.parquet", "mine.parquet"]),
    ],
)
def test_on_an_object_store_only_a_dead_draft_and_its_copies_are_removed(tmp_path, left, kept):
    store, folder = fsspec.filesystem("memory"), f"/{tmp_path.name}/t/"
    store.pipe({folder + name: b"x" for name in left})
    source = save_all(tmp_path, {"t.csv": "a\n1\n"}) / "t.csv"
    if kept:
        with pytest.raises(HeadraceError, match="never overwritten"):
            pack_in_process(source, f"memory:/{folder[:-1]}")
    else:
        pack_in_process(source, f"memory:/{folder[:-1]}")
    assert [name.removeprefix(folder) for name in store.find(folder)] == (kept or ["_SUCCESS", "part-00000.parquet"])
