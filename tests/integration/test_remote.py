"""Tables on a real S3 server, and on one other scheme."""

import os
import pickle
import time
import uuid

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from app import pack
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.lake import folder_lock
from tests.support.s3 import KEY, MINIO, SECRET
from tests.support.tables import assert_same, column, encode, epoch, photos, pixels, raw, write

NO_DISK = "cache.disk_bytes=0"


@pytest.fixture
def blobs(tmp_path):
    """40 row groups of 100 kB that are needed, beside as much that is not."""
    for part in range(4):
        columns = {name: [os.urandom(10_000) for _ in range(100)] for name in ("blob", "unused")}
        write(tmp_path / "t" / f"part={part}" / "0.parquet", {"id": range(100 * part, 100 * part + 100), **columns}, 10)
    return tmp_path / "t"


def test_s3_and_another_scheme_give_the_batches_of_the_disk(table, s3, upload):
    memory = fsspec.filesystem("memory")
    memory.pipe({f"/t/{path.relative_to(table)}": path.read_bytes() for path in table.rglob("*.parquet")})
    settings = ["shuffle.window_rows=40", "data.val_fraction=0.2", "data.filter=id != 7"]
    expected = epoch(photos(table, *settings))
    url = upload(table)
    for location in (url, f"{url}/label=*/*.parquet", url.replace("s3:", "s3a:")):
        assert_same(epoch(photos(location, *settings, *s3.overrides)), expected)
    assert_same(epoch(photos("memory://t", *settings)), expected)


def test_settings_from_the_environment_travel_with_the_pipeline(table, s3, upload, monkeypatch):
    with monkeypatch.context() as patch:
        for name, value in {"ENDPOINT_URL": s3.url, "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}.items():
            patch.setenv(f"AWS_{name}", value)
        sent = pickle.dumps(photos(upload(table)))
    pipe = pickle.loads(sent)
    assert pipe.storage.filesystem("s3://lake")[0].endpoint_url == s3.url
    assert_same(pipe.batch(0), photos(table).batch(0))


def test_only_the_needed_columns_are_fetched_and_only_once(blobs, s3, upload, tmp_path):
    url, settings = upload(blobs), [*s3.overrides, "loader.batch_size=20", "shuffle.window_rows=20"]
    pipe = raw(url, "[blob]", *settings, NO_DISK)
    epoch(pipe)
    assert 4_000_000 < s3.bytes_read() < 1.1 * 4_000_000
    s3.reset()
    epoch(pipe, 1)
    assert s3.requests == []

    settings += ["cache.memory_bytes=500kB", f"cache.dir={tmp_path}/cache", "data.filter=id != 3"]
    expected = epoch(raw(url, "[blob]", *settings))
    s3.reset()
    assert_same(epoch(raw(url, "[blob]", *settings)), expected)
    assert s3.reads() == []  # a later job: no footer, filter column or row group


@pytest.mark.parametrize(
    "caches", [["cache.memory_bytes=2MB", NO_DISK], ["cache.memory_bytes=410kB", "cache.disk_bytes=2MB"]]
)
def test_a_cache_of_half_the_table_serves_over_a_third_of_the_second_epoch(blobs, s3, upload, tmp_path, caches):
    settings = ["loader.batch_size=10", "shuffle.enabled=true", "shuffle.window_rows=20", f"cache.dir={tmp_path}/cache"]
    pipe = raw(upload(blobs), "[blob]", *s3.overrides, *settings, *caches)
    epoch(pipe)
    s3.reset()
    epoch(pipe, 1)
    assert s3.bytes_read() < 0.65 * 4_000_000


def test_a_filter_opens_no_other_partition_and_skips_row_groups_by_statistics(blobs, s3, upload):
    pipe = raw(upload(blobs), "[blob]", *s3.overrides, NO_DISK, "data.filter=part IN (1, 2) AND id BETWEEN 195 AND 204")
    assert pipe.num_rows == 10
    assert {request.path.split("/")[-2][-1] for request in s3.reads()} == {"1", "2"}
    assert len(s3.reads()) == 2 * 2 + 2  # two footers in two reads each, and the ids of two row groups
    assert s3.bytes_read() < 10_000


def test_passing_failures_are_retried_visibly(table, s3, upload, caplog):
    pipe = photos(
        upload(table / "label=0"),
        *s3.overrides,
        NO_DISK,
        "task=raw",
        "data.keep=[id]",
        "storage.timeout_seconds=1",
        "shuffle.enabled=false",
    )
    s3.fail_reads("throttle", "throttle", "cut", None, "stall", None, "expire")
    assert epoch(pipe)["id"].tolist() == list(range(30))
    assert caplog.text.count("Retry ") == 5
    assert SECRET not in caplog.text


def test_lasting_failures_end_with_the_path(table, s3, upload):
    url = upload(table)
    s3.fault = lambda request: "throttle"
    with pytest.raises(HeadraceError, match=f"Cannot reach {url}.*storage.retries"):
        photos(url, *s3.overrides, "storage.retries=1")
    s3.reset()
    pipe = photos(url, *s3.overrides, NO_DISK)
    s3.fault = lambda request: "deny"
    with pytest.raises(HeadraceError, match=f"Access to {url}/label=./0.parquet was denied"):
        pipe.batch(0)
    s3.requests.clear()
    with pytest.raises(HeadraceError, match=f"Access to {url} was denied"):
        photos(url, *s3.overrides)
    assert sum(request.path.endswith(url[4:]) for request in s3.requests) == 2


@pytest.mark.skipif(not MINIO, reason="moto accepts any credentials")
def test_a_wrong_secret_is_denied_and_not_shown(table, s3, upload):
    with pytest.raises(HeadraceError, match="was denied") as raised:
        photos(upload(table), *s3.overrides, "storage.options.secret=mistyped-secret")
    assert "mistyped" not in str(raised.value)


def test_missing_credentials_buckets_and_schemes_are_named(s3):
    with pytest.raises(HeadraceError, match=r"s3://lake/t was denied: Unable to locate credentials"):
        photos("s3://lake/t", s3.overrides[0])
    with pytest.raises(HeadraceError, match=r"data\.path=s3://absent/t does not exist"):
        photos("s3://absent/t", *s3.overrides)
    with pytest.raises(HeadraceError, match="Cannot open nothing://me@host/t"):
        photos("nothing://me:password@host/t")


@pytest.mark.parametrize("rows", [[2, 1], list(range(5000)), []])
def test_an_object_that_changes_is_noticed_and_the_next_run_sees_it(tmp_path, s3, upload, rows):
    path = write(tmp_path / "t.parquet", {"id": [1, 2]})
    url = upload(tmp_path)
    pipe = raw(url, "[id]", *s3.overrides)
    s3.fs.pipe(f"{url}/t.parquet", write(path, {"id": rows}).read_bytes() if rows else b"?")
    with pytest.raises(HeadraceError, match=r"t\.parquet was rewritten after"):
        pipe.batch(0)
    if rows:
        assert column(url, "id", *s3.overrides) == rows


def test_image_paths_and_urls_are_fetched_from_the_same_storage(tmp_path, s3, upload):
    images = [pixels(seed, 16, 16) for seed in range(8)]
    for number, image in enumerate(images):
        (tmp_path / f"{number}.png").write_bytes(encode(image, "PNG"))
    url = upload(tmp_path)
    paths = [f"{number}.png" if number % 2 else f"{url}/{number}.png" for number in range(8)]
    for name, cells in {"good": paths, "local": [str(tmp_path / "0.png")] * 8}.items():
        pq.write_table(pa.table({"image": cells, "label": [0] * 8}), f"{url[5:]}/{name}.parquet", filesystem=s3.fs)
    settings = [*s3.overrides, "augment=none", "shuffle.enabled=false"]
    np.testing.assert_array_equal(photos(f"{url}/good.parquet", *settings).batch(0)["image"], images)
    with pytest.raises(HeadraceError, match="is not on the storage of"):
        photos(f"{url}/local.parquet", *settings).batch(0)


def test_a_delta_log_is_honoured_on_s3(tmp_path, s3, upload):
    write_deltalake(tmp_path, pa.table({"id": range(4), "part": [0, 0, 1, 1]}), partition_by=["part"])
    DeltaTable(tmp_path).delete("id = 2")
    url = upload(tmp_path)
    assert column(url, "id", *s3.overrides) == [0, 1, 3]
    assert column(f"{url}/part=1", "id", *s3.overrides) == [3]


def test_a_log_is_found_behind_an_empty_page_of_a_listing(tmp_path, s3, upload):
    for ids in ([1], [2]):
        write_deltalake(tmp_path, pa.table({"id": ids, "day": [1]}), partition_by="day", mode="overwrite")
    s3.fault = lambda request: "empty page" if "max-keys=1&" in f"{request.path}&" else None
    assert column(f"{upload(tmp_path)}/day=1", "id", *s3.overrides) == [2]


def test_a_job_that_loses_the_race_for_a_folder_is_told_that_it_is_in_use(table, s3, monkeypatch):
    monkeypatch.setattr(folder_lock, "RENEW_SECONDS", 0.05)
    folder = f"lake/{uuid.uuid4().hex}"

    def rival_writes_first(request):
        if request.command == "PUT" or s3.fs.exists(f"{folder}/.lock/0"):
            s3.fs.pipe_file(f"{folder}/.lock/0", f'{{"renewed": {time.time()}}}'.encode())
        return "precondition" if request.command == "PUT" else None

    storage, s3.fault = photos(table, *s3.overrides).storage, rival_writes_first
    with pytest.raises(HeadraceError, match="in use"), folder_lock.locked(storage, f"s3://{folder}", "run.dir"):
        pass


def test_packing_to_s3_never_overwrites(tmp_path, s3):
    (tmp_path / "t.csv").write_text("id,price\n007,1.5\n8,2\n9,\n")
    out = f"s3://lake/{tmp_path.name}"
    settings = load_settings([f"pack.source={tmp_path}/t.csv", f"pack.out={out}", *s3.overrides])
    pack.main(settings)
    assert column(out, "id", *s3.overrides) == ["007", "8", "9"]
    with pytest.raises(HeadraceError, match="never overwritten"):
        pack.main(settings)
