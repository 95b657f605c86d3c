"""Arrays that a worker process hands over without a copy stay as they were for as long as anyone holds them."""

import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from headrace.local.workers import ProcessWorkers
from headrace.samples import buffers


def fill(number, isolate_crashes):
    in_place = buffers.empty((2, 2**20), np.uint8)
    in_place[:] = number
    return {"first": in_place[0], "second": in_place[1], "copied": np.full(2**15, number), "small": np.full(3, number)}


@pytest.fixture
def make():
    with closing(ProcessWorkers(lambda: fill, 1)) as workers:
        yield lambda number: workers.submit(number, "A piece").result()


def blocks():
    return {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "headrace-batches" in line}


def test_results_that_are_kept_are_never_overwritten(make):
    kept = [make(number)["second" if number % 2 else "copied"] for number in range(30)]
    assert [np.unique(array).tolist() for array in kept] == [[number] for number in range(30)]
    assert all(array.flags.writeable for array in kept)


def test_blocks_are_used_again_and_a_small_array_holds_none(make):
    before, seen, labels = blocks(), set(), []
    for number in range(30):
        labels.append(make(number)["small"])
        seen |= blocks() - before
    assert 2 <= len(seen) <= 6
    assert [label[0] for label in labels] == list(range(30))


def test_blocks_that_are_no_longer_needed_are_freed(make):
    before = blocks()
    kept = [make(number) for number in range(20)]
    assert len(blocks() - before) == 40
    del kept
    for number in range(20):
        make(number)
    assert len(blocks() - before) <= 6


def test_a_forked_child_keeps_its_view_of_a_result_that_the_parent_drops(make):
    result, (reading, writing) = make(1), os.pipe()
    if not (child := os.fork()):
        os.read(reading, 1)
        os._exit(int(result["first"].max()))
    del result
    for _ in range(5):
        make(2)
    os.write(writing, b"x")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_no_two_arrays_of_a_result_keep_each_other():
    def columns(number, isolate_crashes):
        return [np.full(size, number + place) for place, size in enumerate([10, 2**12, 2**12, 2**15, 2**15])]

    with closing(ProcessWorkers(lambda: columns, 1)) as workers:
        before = blocks()
        kept = [workers.submit(number, "A piece").result()[1::2] for number in range(10)]
    assert len(blocks() - before) == 10
    assert [[set(array.tolist()) for array in own] for own in kept] == [[{n + 1}, {n + 3}] for n in range(10)]


@pytest.mark.parametrize("limit", ["_MOST_LENT_BLOCKS", "_MOST_BLOCKS_OF_A_RESULT"])
def test_arrays_are_copied_once_there_are_too_many_blocks(monkeypatch, limit):
    monkeypatch.setattr(f"headrace.local.shared_arrays.{limit}", 1)
    with closing(ProcessWorkers(lambda: fill, 1)) as workers:
        before = blocks()
        kept = [workers.submit(number, "A piece").result() for number in range(10)]
    assert len(blocks() - before) == (2 if limit == "_MOST_LENT_BLOCKS" else 10)
    assert all((array == number).all() for number, result in enumerate(kept) for array in result.values())
