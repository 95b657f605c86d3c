"""Tables on the Hugging Face Hub, Azure, GCS and storage without versions, through each one's real client."""

import uuid
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest
from deltalake import write_deltalake
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import constants

from headrace.errors import HeadraceError
from headrace.lake import file_stats, folder_lock
from tests.support.clouds import Azure, Gcs, Hub
from tests.support.tables import column, epoch, raw, write

REPO = "hf://datasets/me/set"


def parquet(*ids):
    """Files with as many ids have the same size."""
    write(Path("made.parquet"), {"id": ids}, compression="none")
    return Path("made.parquet").read_bytes()


def state_of(pipe):
    return pipe.pins() | {"step": 0}


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with Hub().running() as hub:
        hub.files = {"main/data/a-0.parquet": parquet(0, 1), "main/data/more/b-0.parquet": parquet(2)}
        hub.files |= {"v1/data/a-0.parquet": parquet(3), "refs%2Fconvert%2Fparquet/default/0.parquet": parquet(4)}
        yield hub


@pytest.fixture
def azure():
    with Azure().running() as azure:
        yield azure


@pytest.fixture
def gcs(monkeypatch):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # or gcsfs asks Google for the bucket's kind
    with Gcs().running() as gcs:
        gcs.files = {"t/0.parquet": parquet(0, 1)}
        yield gcs


@pytest.mark.parametrize(
    ("path", "ids"),
    [
        ("", [0, 1, 2]),
        ("/data/more", [2]),
        ("/data/a-0.parquet", [0, 1]),
        ("/data/a-*.parquet", [0, 1]),
        ("/**/b-*", [2]),
        ("@v1/data", [3]),
        ("@refs/convert/parquet", [4]),
    ],
)
def test_the_hub_is_read_by_folder_file_glob_and_revision(hub, path, ids):
    assert column(REPO + path, "id", *hub.overrides) == ids


def test_a_missing_repository_may_be_a_private_one(hub):
    with pytest.raises(HeadraceError, match=r"does not exist.*HF_TOKEN"):
        raw("hf://datasets/me/other", "[id]", *hub.overrides)


def test_files_of_the_hub_are_cached_until_a_commit_changes_them(hub):
    assert column(REPO, "id", *hub.overrides) == [0, 1, 2]
    hub.bytes_read = 0
    assert column(REPO, "id", *hub.overrides) == [0, 1, 2]
    assert hub.bytes_read == 0
    uncached = raw(REPO, "[id]", *hub.overrides, "cache.disk_bytes=0")
    hub.files["main/data/a-0.parquet"] = parquet(5, 6)
    with pytest.raises(HeadraceError, match=r"a-0\.parquet was rewritten"):
        uncached.batch(0)
    assert column(REPO, "id", *hub.overrides) == [5, 6, 2]


def test_the_hub_is_asked_for_just_a_range_and_checked_without_a_listing(hub):
    storage, url = raw(REPO, "[id]", *hub.overrides).storage, f"{REPO}/data/a-0.parquet"
    stat, hub.bytes_read, hub.listings = storage.stat(url), 0, 0
    assert storage.read(url, 0, 4) == b"PAR1"
    assert storage.is_unchanged(url, stat)
    assert (hub.bytes_read, hub.listings) == (4, 0)
    assert storage.read(url) == hub.files["main/data/a-0.parquet"]
    hub.files["main/data/a-0.parquet"] = parquet(5, 6)
    assert not storage.is_unchanged(url, stat)


def test_a_change_of_metadata_on_gcs_is_no_rewrite(gcs):
    pipe = raw("gs://lake/t", "[id]", *gcs.overrides, "cache.disk_bytes=0")
    gcs.metageneration += 1
    assert epoch(pipe)["id"].tolist() == [0, 1]
    gcs.files["t/0.parquet"] = parquet(5, 6)
    with pytest.raises(HeadraceError, match="rewritten"):
        raw("gs://lake/t", "[id]", *gcs.overrides).restored(state_of(pipe))


@pytest.mark.parametrize(("cloud", "url"), [("gcs", "gs://lake/t"), ("hub", f"{REPO}/data/a-0.parquet")])
def test_a_state_with_an_etag_or_no_version_resumes(request, monkeypatch, cloud, url):
    settings = [*request.getfixturevalue(cloud).overrides, "cache.disk_bytes=0"]
    with monkeypatch.context() as patch:
        patch.setattr(file_stats, "_VERSION_FIELDS", ["etag"])
        patch.setattr("headrace.lake.storage.Storage.hashed_version", lambda *_: "")
        before = raw(url, "[id]", *settings)
    now = raw(url, "[id]", *settings)
    assert now.split.index.files != before.split.index.files
    assert epoch(now.restored(state_of(before)))["id"].tolist() == [0, 1]


@pytest.mark.parametrize("granted", ["team/t", "team/t/"])
def test_credentials_for_one_folder_read_lock_and_write_there(azure, granted):
    azure.files, azure.granted = {f"team/t/part-0-{uuid.uuid4()}.parquet": parquet(0, 1)}, (granted,)
    for path in ("team/t", "team/t/*.parquet", *azure.files):
        assert column(f"abfs://lake/{path}", "id", *azure.overrides) == [0, 1]
    storage = raw("abfs://lake/team/t", "[id]", *azure.overrides).storage
    with folder_lock.locked(storage, "abfs://lake/team/t/run", "run.dir"):
        storage.write("abfs://lake/team/t/run/result.json", b"{}")
    assert [name for name in azure.files if "/run/" in name] == ["team/t/run/result.json"]
    with pytest.raises(HeadraceError, match="Access to abfs://lake/other was denied"):
        raw("abfs://lake/other", "[id]", *azure.overrides)


def test_a_partition_whose_log_may_be_out_of_sight_stops(azure, tmp_path):
    for ids in ([1], [2]):
        write_deltalake(tmp_path, pa.table({"id": ids, "day": [1]}), partition_by="day", mode="overwrite")
    azure.upload(tmp_path, "t")
    azure.files["plain/day=1/0.parquet"] = parquet(3)
    azure.granted, url = ("t/day=1/", "plain/day=1/"), "abfs://lake/t/day=1"
    with pytest.raises(HeadraceError, match=r"Access to abfs://lake/t is denied.*storage\.assume_no_log=true"):
        raw(url, "[id]", *azure.overrides)
    assert sorted(column(url, "id", *azure.overrides, "storage.assume_no_log=true")) == [1, 2]
    assert column("abfs://lake/plain/day=1", "id", *azure.overrides) == [3]


class Timeless(MemoryFileSystem):
    """Storage that tells only a file's size."""

    protocol = "timeless"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("timeless://"))

    def info(self, path, **options):
        return super().info(path, **options) | {"created": None}

    def ls(self, path, **options):
        return [entry | {"created": None} for entry in super().ls(path, **options)]


@pytest.mark.parametrize("path", ["", "/0.parquet", "/*.parquet"])
def test_a_rewrite_of_the_same_size_is_seen_where_files_have_no_version(path):
    fsspec.register_implementation("timeless", Timeless, clobber=True)
    folder = f"timeless://{uuid.uuid4().hex}"
    Timeless().pipe_file(f"{folder}/0.parquet", parquet(0, 1))
    before = raw(folder + path, "[id]")
    assert epoch(before)["id"].tolist() == [0, 1]
    Timeless().pipe_file(f"{folder}/0.parquet", parquet(5, 6))
    after = raw(folder + path, "[id]")
    assert epoch(after)["id"].tolist() == [5, 6]
    with pytest.raises(HeadraceError, match="rewritten"):
        after.restored(state_of(before))
