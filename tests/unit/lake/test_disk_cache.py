import copy
import os
import signal
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

from headrace.lake.disk_cache import DiskCache, Entry


def used(cache):
    return sum(path.stat().st_size for path in cache.folder.glob("*.entry"))


def fill(cache, prefix, count):
    for number in range(count):
        cache.put(f"{prefix}{number}", bytes([number]) * 996)
    return [number for number in range(count) if cache.get(f"{prefix}{number}") == bytes([number]) * 996]


def test_a_full_cache_keeps_what_this_job_stored(tmp_path):
    cache = DiskCache(tmp_path, 10_000)
    assert fill(cache, "a", 20) == fill(cache, "a", 20) == list(range(10))


def test_a_later_job_evicts_only_the_entries_it_has_not_used(tmp_path):
    first = DiskCache(tmp_path, 10_000)
    fill(first, "old", 10)
    bystanders = [tmp_path / "data.parquet", first.folder / "notes.entry"]
    for path in bystanders:
        path.write_text("")
        os.utime(path, (0, 0))
    second = DiskCache(tmp_path, 10_000)
    assert second.get("old3")
    assert fill(second, "new", 20) == list(range(9))
    assert second.get("old3")
    assert all(path.exists() for path in bystanders)


def test_processes_share_one_limit(tmp_path):
    cache = DiskCache(tmp_path, 50_000)
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        kept = list(pool.map(fill, [cache] * 3, "abc", [40] * 3))
    assert sum(map(len, kept)) == 50
    assert used(cache) == 50_000


def test_a_torn_entry_is_a_miss_and_is_stored_again(tmp_path):
    cache = DiskCache(tmp_path, 10_000)
    cache.put("key", b"0123456789")
    (entry,) = cache.folder.glob("*.entry")
    entry.write_bytes(entry.read_bytes()[1:])
    assert cache.get("key") is None
    cache.put("key", b"0123456789")
    assert cache.get("key") == b"0123456789"


def test_an_entry_above_the_limit_is_passed_by(tmp_path):
    cache = DiskCache(tmp_path, 100)
    cache.put("large", bytes(500))
    assert cache.get("large") is None


def test_a_full_disk_is_one_warning(tmp_path, caplog, monkeypatch):
    cache = DiskCache(tmp_path, 10_000)
    cache.folder.mkdir()
    monkeypatch.setattr("uuid.uuid4", lambda: uuid.UUID(int=0))
    for key in "ab":
        cache._path(key).with_suffix(f".{0:032}.draft").symlink_to("/dev/full")
        cache.put(key, b"content")
        assert cache.get(key) is None
    assert caplog.text.count("going on without it") == 1


def test_entries_are_private_even_in_a_folder_that_is_not(tmp_path):
    cache = DiskCache(tmp_path, 10_000)
    cache.folder.mkdir(0o777)
    fill(cache, "a", 1)
    assert [stat.st_mode & 0o077 for _, stat in cache.entries()] == [0]


def test_threads_wait_for_each_other_without_polling_the_file_lock(tmp_path, monkeypatch):
    cache, polls = DiskCache(tmp_path, 50_000), []
    monkeypatch.setattr("time.sleep", polls.append)
    with ThreadPoolExecutor(8) as pool:
        kept = list(pool.map(fill, [cache] * 8, "abcdefgh", [20] * 8))
    assert sum(map(len, kept)) == 50 and used(cache) == 50_000
    assert not polls


def test_a_child_that_is_forked_during_a_write_can_write_once_that_has_ended(tmp_path):
    cache, (wait, go) = DiskCache(tmp_path, 10_000), os.pipe()
    with cache._locked():
        if not (child := os.fork()):
            try:
                os.read(wait, 1)
                cache.put("key", b"content")
            finally:
                os._exit(0)
    os.write(go, b"!")
    os.waitpid(child, 0)
    assert cache.get("key") == b"content"


def test_a_writer_that_is_killed_with_the_lock_holds_up_nobody(tmp_path):
    cache = DiskCache(tmp_path, 10_000)
    if not (child := os.fork()):
        with cache._locked():
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert fill(cache, "a", 20) == list(range(10))


def test_a_full_cache_is_recounted_once_for_all_workers_and_again_for_a_later_job(tmp_path, monkeypatch):
    cache, recounts, entries = DiskCache(tmp_path, 350), [], DiskCache.entries
    cache.put_all([Entry("0", [bytes(96)])])
    monkeypatch.setattr(DiskCache, "entries", lambda self: recounts.append(self) or entries(self))
    for worker in range(4):
        copy.copy(cache).put_all([Entry(f"{worker} {number}", [bytes(90), bytes(6)]) for number in range(3)])
    assert len(recounts) == 1
    assert [cache.has(key) for key in ("0", "0 0", "0 1", "0 2", "1 0")] == [True, True, True, False, False]
    (later := DiskCache(tmp_path, 350)).put("new", bytes(96))
    assert later.get("new") == later.get("new", with_arrow=False) == bytes(96)
