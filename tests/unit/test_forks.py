"""A child that is forked beside other threads inherits none of their locks in a held state."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property

from headrace import forks
from headrace.local.workers import ProcessWorkers, ThreadWorkers
from headrace.samples.child import exit_code_in_child


def test_workers_are_forked_between_the_pieces_of_other_workers():
    lock, has_begun = threading.Lock(), threading.Event()

    def hold(*_):
        with lock:
            has_begun.set()
            time.sleep(0.05)

    with closing(ThreadWorkers(lambda: hold, 1)) as threads:
        pieces = [threads.submit(piece, "") for piece in range(4)]
        has_begun.wait()
        with closing(ProcessWorkers(lambda: lambda *_: lock.locked(), 1)) as processes:
            assert processes.submit(0, "").result(10) is False
        assert [piece.result(10) for piece in pieces] == [None] * 4


def test_a_fork_does_not_wait_for_a_thread_that_only_waits():
    is_waiting, is_over = threading.Event(), threading.Event()

    def work():
        with forks.working(), forks.waiting():
            is_waiting.set()
            return is_over.wait(5)

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        is_waiting.wait()
        with forks.paused():
            is_over.set()
        assert working.result()


def test_a_child_computes_a_cached_property_that_another_thread_was_computing():
    parent, has_begun, is_over = os.getpid(), threading.Event(), threading.Event()

    class Slow:
        @cached_property
        def value(self):
            has_begun.set()
            return os.getpid() != parent or is_over.wait(10)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: Slow().value)
        has_begun.wait()
        code = exit_code_in_child(lambda: os._exit(6 + Slow().value), seconds=3)
        is_over.set()
    assert code == 7


def test_a_child_leaves_its_parents_garbage_alone(tmp_path):
    class Handle:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    handle = Handle()
    handle.cycle = handle
    gc.collect()  # so that only a full collection will find it
    del handle
    exit_code_in_child(gc.collect)
    gc.collect()
    assert [path.name for path in tmp_path.glob("[0-9]*")] == [str(os.getpid())]


def test_a_worker_leaves_alone_what_its_parents_signal_handlers_hold(tmp_path):
    class Handler:
        def __call__(self, *_):
            pass

        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    before = signal.signal(signal.SIGINT, Handler())
    try:
        with closing(ProcessWorkers(lambda: lambda piece, _: piece, 1)) as workers:
            assert workers.submit(1, "A piece").result() == 1
    finally:
        signal.signal(signal.SIGINT, before)
    assert [path.name for path in tmp_path.glob("[0-9]*")] == [str(os.getpid())]
