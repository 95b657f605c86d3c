"""What indexing does for many files and row groups: scans of several at once, shared cache entries, and turns."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from headrace.batching import ticket_size
from headrace.batching.builder import BatchBuilder
from headrace.lake import scan, threads
from headrace.lake.filters import Filter
from headrace.lake.indexing import index_table
from headrace.lake.selection import Selection
from headrace.order.group_counts import GroupCounts
from tests.support.tables import joined, raw, write


@pytest.fixture
def storage(tmp_path):
    return raw(write(tmp_path / "other.parquet", {"id": [1]}), "[id]", f"cache.dir={tmp_path}/cache").storage


def by_group(counts, names):
    entries = [(names[number], rows) for number, rows in zip(counts.classes, counts.rows.tolist(), strict=True)]
    return [entries[first:end] for first, end in pairwise(counts.starts)]


@pytest.mark.parametrize("label", ["number", "text", "list"])
def test_row_groups_that_are_scanned_together_keep_their_own_rows_and_labels(tmp_path, storage, monkeypatch, label):
    random, rows, expected = np.random.default_rng(0), 50, []
    for file in range(3):
        numbers = [None if number < 0 else number for number in random.integers(-1, 4 + file, rows).tolist()]
        lists = [None if number is None else list(range(number)) for number in numbers]
        columns = {"id": range(rows), "number": numbers, "text": [f"c{number}" for number in numbers], "list": lists}
        write(tmp_path / f"t/{file}.parquet", columns, 7)
        for first in (0, 7, 21, 28, 35, 42, 49):
            cells = [columns[label][row] for row in range(first, min(first + 7, rows)) if not 12 <= row < 24]
            values = [value for cell in cells for value in cell or ()] if label == "list" else cells
            expected.append((file, first, len(cells), list(Counter(values).items())))
    condition = Filter("id < 12 OR id >= 24", "data.filter")
    selection = Selection(path=str(tmp_path / "t"), filter=condition, required={label: "label"}, label=label)
    cold, warm = index_table(storage, selection), index_table(storage, selection)
    monkeypatch.setattr(scan, "_RUN_ROWS", 1)
    one_by_one = index_table(storage.uncached(), selection)
    for table in (cold, warm, one_by_one):
        columns = [table.index.column(name).tolist() for name in ("file", "first_row", "rows")]
        assert list(zip(*columns, by_group(table.label_counts, table.labels), strict=True)) == expected
        assert table.index.groups == cold.index.groups and table.index.schema == cold.index.schema
        assert table.index.found_rows == 3 * rows


def test_small_files_share_cache_entries_and_a_new_file_changes_only_its_own(tmp_path, storage, monkeypatch):
    for number in range(200):
        write(tmp_path / f"t/{number}.parquet", {"id": [number]})
    selection, scanned, result = Selection(path=str(tmp_path / "t"), optional=("id",)), [], scan.FileScan.result
    entries = len(storage.cache.entries())
    index_table(storage, selection)
    assert 1 < len(storage.cache.entries()) - entries < 20
    monkeypatch.setattr(scan.FileScan, "result", lambda self: scanned.append(self.name) or result(self))
    assert index_table(storage, selection).index.num_rows == 200 and not scanned
    write(tmp_path / "t/0a.parquet", {"id": [1]})
    write(tmp_path / "t/0.parquet", {"id": [1, 2]})
    assert index_table(storage, selection).index.num_rows == 202
    assert {"0.parquet", "0a.parquet"} <= set(scanned) and len(scanned) < 100


def test_flat_counts_give_what_a_list_for_each_row_group_would():
    each = [[(2, 200), (0, 200), (1, 3)], [], [(1, 100), (2, 101)], [(1, 9)], []]
    classes, rows = np.array([entry for own in each for entry in own], np.uint8).T
    counts = GroupCounts.of(list(map(len, each)), classes, rows)
    assert counts.totals().tolist() == [200, 112, 301]
    assert counts.commonest().tolist() == [2, 0, 2, 1, 0]
    assert by_group(counts.take(np.array([3, 1, 0])), range(3)) == [each[3], [], each[0]]
    assert by_group(counts.renumbered(np.array([1, -1, 0])), "ab") == [
        [("a", 200), ("b", 200)],
        [],
        [("a", 101)],
        [],
        [],
    ]
    assert counts.balanced().totals() == pytest.approx(1)


def test_threads_take_turns_at_quick_work(monkeypatch):
    monkeypatch.setattr(threads, "_QUICK_SECONDS", 10)
    turns, busy = threads.Turns(), threading.Lock()

    def work():
        assert busy.acquire(blocking=False)
        time.sleep(0.0001)
        busy.release()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(turns.run, [work] * 40))


def test_threads_do_not_wait_for_a_slow_turn():
    turns, all_at_work = threads.Turns(), threading.Barrier(4, timeout=20)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(turns.run, [all_at_work.wait] * 4)) == [0, 1, 2, 3]


def test_threads_keep_the_order_of_more_items_than_are_queued_and_raise_the_first_error(monkeypatch):
    monkeypatch.setattr(threads, "_QUICK_SECONDS", 0)
    monkeypatch.setattr(threads, "_QUEUED_ITEMS", 5)
    assert threads.in_parallel(3, str, range(100)) == list(map(str, range(100)))
    monkeypatch.setattr(threads, "_JOINED_ITEMS", 7)
    assert threads.joined_in_parallel(3, str, 30, ",".join) == ",".join(map(str, range(30)))
    with pytest.raises(ValueError, match="first"):
        threads.in_parallel(3, int, ["1"] * 20 + ["first", "second"])


def test_a_ticket_spans_few_of_very_many_tiny_row_groups(tmp_path):
    write(tmp_path / "t.parquet", pa.table({"id": range(8000)}), 2)
    pipe = raw(tmp_path / "t.parquet", "[id]", "shuffle.window_rows=16", "loader.batch_size=16")
    assert ticket_size.steps(pipe.split, pipe.settings.loader, world_size=1, actors=1, room=2**30) * 8 == 512


def test_the_first_batch_of_a_window_of_very_many_row_groups_is_built_by_itself(tmp_path, monkeypatch):
    write(tmp_path / "t.parquet", pa.table({"id": range(1200)}), 2)
    pipe, built, build = raw(tmp_path / "t.parquet", "[id]", "loader.batch_size=16"), [], BatchBuilder.build
    monkeypatch.setattr("headrace.local.stream._suits_threads", lambda *_: True)
    monkeypatch.setattr(
        BatchBuilder, "build", lambda *args, **more: built.append(args[1].steps) or build(*args, **more)
    )
    assert joined(pipe.loader(workers=1))["id"].tolist() == list(range(1200))
    assert built[:4] == [1, 4, 16, 54]
