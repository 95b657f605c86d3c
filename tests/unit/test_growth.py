"""Memory and work stay in proportion as a table grows. These tests count bytes and calls, and time nothing."""

import os
import resource
import tracemalloc
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.batching import ticket_size
from headrace.lake import footers
from headrace.lake.parquet import ParquetFile
from headrace.lake.source import Source
from pipelines.cluster import session
from tests.support.loaders import assert_are_steps
from tests.support.tables import encode, epoch, photos, pixels, raw, write


@pytest.mark.parametrize("wrap", [bytes, lambda blob: {"bytes": blob, "path": None}, lambda blob: [blob, None]])
def test_values_that_repeat_are_cached_once(tmp_path, wrap):
    values = [None if n % 50 == 7 else wrap(bytes([n % 3]) * 20_000) for n in range(600)]
    pipe = raw(write(tmp_path / "t.parquet", {"x": values, "id": range(600)}, 300), "[x]", "data.filter=id > 0")
    assert Source(pipe.split.index, pipe.storage).read_compact(0).nbytes < 100_000
    assert epoch(pipe)["x"].tolist() == values[1:]


def test_repeated_photos_give_the_same_batches_from_the_loader(tmp_path):
    images = [encode(pixels(n % 2, 200, 200)) for n in range(200)]
    pipe, plain = (
        photos(write(tmp_path / f"{on}.parquet", {"image": images, "label": [0] * 200}, use_dictionary=on))
        for on in (True, False)
    )
    assert_are_steps(pipe.loader(normalize=False), plain, range(25))


def test_a_window_that_outgrows_the_cache_once_decoded_is_warned_of(tmp_path, caplog):
    path = write(tmp_path / "t.parquet", {"x": np.zeros(100_000, np.int64)}, 10_000)
    raw(path, "[x]", "shuffle.enabled=true", "cache.memory_bytes=100kB").batch(0)
    assert "in memory, more than the cache's 97.7KiB" in caplog.text


def test_indexing_holds_few_footers_however_many_files_there_are(tmp_path, monkeypatch):
    first, held = write(tmp_path / "0.parquet", {f"c{n}": [1] for n in range(50)}), []
    for number in range(1, 40):
        os.link(first, tmp_path / f"{number}.parquet")
    read_footer, alive = ParquetFile._read_footer, []

    def counting(*arguments):
        alive.append(weakref.ref(footer := read_footer(*arguments)))
        held.append(sum(reference() is not None for reference in list(alive)))
        return footer

    monkeypatch.setattr(footers, "FOOTER_BUDGET_BYTES", 3 * pq.read_metadata(first).serialized_size)
    monkeypatch.setattr(ParquetFile, "_read_footer", counting)
    assert raw(tmp_path, "[c1]").num_rows == 40
    assert max(held) < 12


def test_balancing_takes_few_bytes_a_row(tmp_path):
    rows = 2_000_000
    write(tmp_path / "t.parquet", {"label": (np.arange(rows) % 7 // 4).astype(np.int8)}, rows // 20)
    raw(tmp_path, "[label]")
    tracemalloc.start()
    try:
        weights = raw(tmp_path, "[label]", "sampling.balance=true").split.index.weights
        assert tracemalloc.get_traced_memory()[1] < 10 * rows
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(weights[:7], [0.75] * 4 + [1] * 3, rtol=1e-4)


def test_a_run_of_bad_rows_is_searched_once(tmp_path, monkeypatch):
    images = pa.array([None] * 80 + [encode(pixels(0))] * 16, pa.binary())
    path = write(tmp_path / "t.parquet", {"image": images, "label": [0] * 96})
    pipe, calls = photos(path, "shuffle.enabled=false", "data.max_bad_rows=80"), []
    make = pipe.split.samples.make
    monkeypatch.setattr(pipe.split.samples, "make", lambda *rows: calls.append(1) or make(*rows))
    assert epoch(pipe)["row_id"].tolist() == [80] * 81 + list(range(81, 96))
    assert (len(calls), len(pipe.bad_row_log.bad_rows)) == (80 + 12, 80)


def test_more_row_groups_than_there_may_be_files_are_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.local.stream._suits_threads", lambda *_: False)
    monkeypatch.setattr("headrace.local.row_store._MOST_GROUPS", 10)
    path = write(tmp_path / "t.parquet", {"x": range(400)}, 4)
    pipe = raw(path, "[x]", "engine=local", "shuffle.enabled=true", "loader.batch_size=40", "train.epochs=2")
    assert_are_steps((feed := pipe.feed()).batches(), pipe, range(20))
    assert feed.store_counts()["loaded_bytes"] < 1.1 * 400 * 8


def test_a_very_long_row_group_is_warned_of(tmp_path, caplog):
    raw(write(tmp_path / "t.parquet", {"x": np.zeros(5_000_000, np.int8)}, 5_000_000), "[x]")
    assert "longest row group has 5,000,000 rows" in caplog.text


def widen_row(sample):
    return {"x": np.zeros(2**18, np.uint8)}


def widen_batch(batch):
    return {"x": np.zeros((len(batch["valid"]), 2**18), np.uint8)}


@pytest.mark.parametrize(
    "setting", ["task.samples.steps=[{_target_: %s.widen_row}]", "batch_steps=[{_target_: %s.widen_batch}]"]
)
def test_a_ticket_keeps_to_its_size_whatever_a_step_makes(tmp_path, setting):
    pipe = raw(write(tmp_path / "t.parquet", {"x": range(9000)}), "[x]", "loader.batch_size=16", setting % __name__)
    assert ticket_size.steps(pipe.split, pipe.settings.loader, world_size=1, actors=1, room=2**40) == 48 // 4


def test_too_few_open_files_says_so(table):
    pipe, limits = headrace.load(f"data.path={table}"), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(headrace.HeadraceError, match=r"Too many open files.*ulimit -n"):
            pipe.batch(0)
        with pytest.raises(headrace.HeadraceError, match=r"only 3 files.*ulimit -n"):
            session.check_open_files()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
