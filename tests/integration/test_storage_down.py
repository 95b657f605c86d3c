"""A loader that is closed while its storage is down leaves no thread for Python's exit to wait for."""

import threading

import pytest

from headrace.errors import HeadraceError
from tests.support.processes import wait_until
from tests.support.tables import encode, photos, pixels, write

pytestmark = pytest.mark.slow


@pytest.fixture(params=["hangs", "drops"])
def break_storage(request, s3):
    is_over = threading.Event()

    def fault(_):
        is_over.wait(None if request.param == "hangs" else 0)
        return "drop"

    yield lambda: setattr(s3, "fault", fault)
    is_over.set()


def give_up_a_loop(loader):
    """Returns a function that lists the threads that the loop started, and that Python's exit would wait for."""
    before = set(threading.enumerate())
    with pytest.raises(HeadraceError, match="has waited"):
        next(iter(loader))
    return lambda: [thread for thread in set(threading.enumerate()) - before if not thread.daemon]


@pytest.mark.parametrize("workers", ["threads", "processes", "threads that fetch paths"])
def test_reads_are_given_up(table, s3, upload, break_storage, workers, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.local.stream._suits_threads", lambda *_: workers != "processes")
    typed = [*s3.overrides, "cache.disk_bytes=0", "loader.timeout_seconds=0.3", "storage.retries=100"]
    if workers.endswith("paths"):
        (tmp_path / "a.jpg").write_bytes(encode(pixels(0)))
        typed.append(f"data.image_root={upload(tmp_path)}")
        url = write(tmp_path / "t.parquet", {"image": ["a.jpg"] * 16, "label": [0, 1] * 8})
    else:
        url = upload(table)
    loader = photos(url, *typed).loader()
    len(loader)
    break_storage()
    threads_left = give_up_a_loop(loader)
    wait_until(lambda: not threads_left(), seconds=10)


def test_a_rank_stops_waiting_for_the_one_that_reads(table, s3, upload, break_storage, monkeypatch):
    monkeypatch.setattr("headrace.local.stream._suits_threads", lambda *_: True)
    typed = [
        *s3.overrides,
        "cache.disk_bytes=0",
        "storage.retries=100",
        "shuffle.window_rows=10",
        "loader.read_ahead=0",
        "loader.ticket_steps=1",  # or the host reads the whole table for its first tickets
        "loader.prefetch_tickets=1",
    ]
    url = upload(table)
    host = iter(photos(url, *typed).loader(workers=1, rank=0, world_size=2))
    next(host)
    guest = photos(url, *typed, "loader.timeout_seconds=0.3").loader(rank=1, world_size=2)
    guest.set_epoch(1)
    break_storage()
    before = set(threading.enumerate())
    with pytest.raises(HeadraceError, match="has waited"):
        list(guest)
    wait_until(lambda: not [t for t in set(threading.enumerate()) - before if "worker" in t.name], seconds=10)
    host.close()
