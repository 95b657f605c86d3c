import threading

import pytest

from headrace.lake.group_cache import GroupCache
from headrace.order.access_order import AccessOrder
from tests.support.orders import make_batcher


def walk(limit_bytes, epochs=2):
    """Visits 200 groups of 1,000 bytes in 20 windows, and returns the cache and the loads of each epoch."""
    access_order, loads, by_epoch = AccessOrder([make_batcher([10] * 200, window_rows=100)]), [], []
    cache = GroupCache(
        access_order, lambda key: (loads.append(key) or key, 1000), limit_bytes=limit_bytes, threads=1, read_ahead=0
    )
    for epoch in range(epochs):
        for visit in range(20 * epoch, 20 * epoch + 20):
            assert cache.get(access_order.groups(visit), visit=visit) == access_order.groups(visit)
        by_epoch.append(len(loads) - sum(by_epoch))
    return cache, by_epoch


def test_a_table_that_fits_is_read_once():
    assert walk(200_000, epochs=3)[1] == [200, 0, 0]


def test_half_a_table_gives_nearly_half_hits_within_its_limit():
    cache, loads = walk(100_000, epochs=3)
    assert loads[0] == 200
    assert max(loads[1:]) <= 110
    assert cache.counts()["peak_bytes"] == 100_000


def test_the_next_window_is_read_ahead_and_no_further():
    access_order, loaded = AccessOrder([make_batcher([10] * 20, window_rows=50)]), []
    done = threading.Semaphore(0)
    cache = GroupCache(
        access_order,
        lambda key: (loaded.append(key) or done.release(), 1000),
        limit_bytes=25_000,
        threads=2,
        read_ahead=1,
    )
    cache.get([], visit=0)
    assert all(done.acquire(timeout=30) for _ in range(10))
    assert set(loaded) == {*access_order.groups(0), *access_order.groups(1)}


def test_a_table_that_fits_with_ease_is_read_whole_in_order_of_need():
    access_order, loaded = AccessOrder([make_batcher([10] * 20, window_rows=50)]), []
    cache = GroupCache(
        access_order, lambda key: (loaded.append(key), 1000), limit_bytes=40_000, threads=1, read_ahead="auto"
    )
    cache.get([], visit=0)
    cache.get(access_order.groups(3), visit=3)
    assert loaded == [key for visit in range(4) for key in access_order.groups(visit)]


@pytest.mark.parametrize(("read_ahead", "windows"), [("auto", 4), (2, 3), (0, 0)])
def test_a_held_cache_reads_one_window_until_it_may_go_ahead(read_ahead, windows):
    access_order, finish = AccessOrder([make_batcher([10] * 20, window_rows=50)]), threading.Event()
    cache = GroupCache(
        access_order, lambda key: (finish.wait(), 1000), limit_bytes=40_000, threads=1, read_ahead=read_ahead
    )
    cache.assign(lambda key: True, clients=1, throttled=True)
    cache.get([], visit=0)
    throttled = cache.counts()["reading"]
    cache.lift_throttle()
    free = cache.counts()["reading"]
    finish.set()
    assert (throttled, free) == (5 * bool(windows), 5 * windows)


def test_a_failed_read_is_raised_and_then_tried_again():
    answers = iter([OSError("down"), "rows"])

    def load(key):
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer, 1

    cache = GroupCache(AccessOrder([make_batcher([10])]), load, limit_bytes=10, threads=1, read_ahead=0)
    with pytest.raises(OSError, match="down"):
        cache.get([(0, 0)], visit=0)
    assert cache.get([(0, 0)], visit=0) == ["rows"]


def test_what_is_read_ahead_is_not_missed_before_it_is_needed():
    access_order = AccessOrder([make_batcher([10] * 20, window_rows=50)])
    cache = GroupCache(access_order, lambda key: (key, 1000), limit_bytes=40_000, threads=1, read_ahead="auto")
    cache.get([key for visit in range(4) for key in access_order.groups(visit)], visit=0)
    assert cache.counts().items() >= {"loaded_bytes": 20_000, "needed_bytes": 5_000, "missed_bytes": 5_000}.items()
    for visit in range(1, 8):
        cache.get(access_order.groups(visit), visit=visit)
    assert cache.counts().items() >= {"needed_bytes": 40_000, "missed_bytes": 20_000}.items()
