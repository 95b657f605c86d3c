import os
import pickle
import stat
from pathlib import Path

import pytest

import headrace
from headrace.lake import folder_lock
from headrace.lake.privacy import keep_private
from headrace.tables.files_read import files_read
from tests.support.tables import encode, photo_table, pixels, raw, write


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def storage():
    write(Path("above/table/a.parquet"), {"x": [1, 2]})
    return raw("above/table", "x").storage


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def modes_of_copy(storage, *sources):
    """The modes of a new folder and of a file in it, written by another process's copy of the storage."""
    out = str(Path("copies/out").absolute())
    keep_private(storage, out, sources or ["above/table/a.parquet"])
    pickle.loads(pickle.dumps(storage)).write(f"{out}/deep/file", b"rows")
    assert mode("copies") == 0o755
    return mode(out), mode(f"{out}/deep/file")


@pytest.mark.parametrize(
    ("path", "given", "expected"),
    [
        ("above", 0o711, (0o755, 0o644)),
        (".", 0o700, (0o755, 0o644)),  # it guards the copy as well
        ("above", 0o700, (0o700, 0o600)),
        ("above", 0o705, (0o700, 0o600)),
        ("above/table", 0o750, (0o750, 0o640)),
        ("above/table/a.parquet", 0o640, (0o750, 0o640)),
        ("above/table/a.parquet", 0o600, (0o700, 0o600)),
    ],
)
def test_a_copy_admits_only_those_who_may_read_the_source(storage, path, given, expected):
    Path(path).chmod(given)
    assert modes_of_copy(storage) == expected


def test_the_sources_group_is_not_exchanged_for_another(storage, monkeypatch):
    Path("above").chmod(0o750)
    monkeypatch.setattr(os, "getegid", lambda: Path("above").stat().st_gid + 1)
    assert modes_of_copy(storage) == (0o700, 0o600)


def test_a_link_is_as_private_as_what_it_leads_to(storage):
    Path("above").chmod(0o700)
    Path("link.parquet").symlink_to("above/table/a.parquet")
    assert modes_of_copy(storage, "link.parquet") == (0o700, 0o600)


@pytest.mark.parametrize(
    ("url", "options", "expected"),
    [
        ("s3://lake/a.parquet", [], 0o700),
        ("s3://lake/a.parquet", ["storage.options.anon=true"], 0o755),
        ("https://127.0.0.1/a.parquet", [], 0o755),
        ("https://127.0.0.1/a.parquet?sig=abc", [], 0o700),
    ],
)
def test_what_takes_credentials_is_private(storage, url, options, expected):
    assert modes_of_copy(raw("above/table", "x", *options).storage, url)[0] == expected


def test_a_folder_with_other_things_keeps_its_mode_and_gets_private_files(storage):
    Path("above").chmod(0o700)
    Path("copies/out").mkdir(parents=True)
    Path("copies/out/notes.txt").touch()
    assert modes_of_copy(storage) == (0o755, 0o600)
    assert mode("copies/out/notes.txt") == 0o644


def test_a_folder_that_was_made_for_its_lock_is_closed(storage):
    Path("above").chmod(0o700)
    with folder_lock.locked(storage, "copies/out/_work", "it"):
        assert modes_of_copy(storage) == (0o700, 0o600)


def test_the_files_read_include_every_source_and_split_and_the_images_that_cells_name():
    for name in ("first", "held_out"):
        photo_table(Path(name), rows=4, classes=2)
    write(Path("second/a.parquet"), {"image": ["0.jpg", "1.jpg"], "label": [0, 1]})
    Path("photos").mkdir()
    for name in ("0.jpg", "1.jpg"):
        Path("photos", name).write_bytes(encode(pixels(0)))
    sources = "{a:{path:first,val_path:held_out},b:{path:second,image_root:photos}}"
    pipe = headrace.load(f"+data.sources={sources}", "loader.batch_size=2")
    read = set(map(Path, files_read(pipe.storage, pipe.settings, pipe.tables.indexes)))
    assert read == {*Path.cwd().rglob("*.parquet"), *Path.cwd().rglob("*.jpg")}
