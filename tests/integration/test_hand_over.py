"""What a batch costs the loop that takes it: the work left to its thread, and the memory that a kept column holds."""

import gc
import threading
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace
from headrace.errors import HeadraceError
from headrace.loader.images import Normalizer
from tests.support.loaders import in_use
from tests.support.processes import wait_until
from tests.support.tables import photo_table, photos, write

LARGE = "image_size=112"  # enough for a thread to normalise a batch of 8


@pytest.fixture(params=["threads", "processes"])
def workers(request, monkeypatch):
    monkeypatch.setattr("headrace.local.stream._suits_threads", lambda *_: request.param == "threads")


@pytest.fixture
def normalizing_threads(monkeypatch):
    threads, on_cpu = [], Normalizer.on_cpu

    def noting(self, images):
        threads.append(threading.current_thread())
        return on_cpu(self, images)

    monkeypatch.setattr(Normalizer, "on_cpu", noting)
    return threads


@pytest.mark.parametrize("ticket_steps", [1, 4])
def test_another_thread_normalises_one_batch_ahead(table, workers, normalizing_threads, ticket_steps):
    gc.collect()
    before, pipe = in_use(), photos(table, LARGE, f"loader.ticket_steps={ticket_steps}")
    loader, facts = pipe.loader(), pipe.split.samples.facts()
    images = [batch["image"] for _ in range(2) for batch in loader]
    wait_until(lambda: len(normalizing_threads) == 31, seconds=10)
    assert (normalizing_threads.count(threading.current_thread()), loader.state_dict()["step"]) == (1, 30)
    for step, image in enumerate(images):
        assert torch.equal(image, Normalizer(facts["mean"], facts["std"])(torch.tensor(pipe.batch(step)["image"])))
    del loader
    wait_until(lambda: not in_use() - before, seconds=10)


def test_small_batches_wake_no_thread(table, normalizing_threads):
    list(photos(table).loader())
    assert normalizing_threads == [threading.current_thread()] * 15


def test_images_are_normalised_alike_without_the_kernel(monkeypatch):
    monkeypatch.setattr("headrace.kernel.library.find", lambda: None)
    images = torch.randint(0, 256, (3, 19, 31, 3), dtype=torch.uint8)
    normalizer = Normalizer([0.1, 0.5, 0.7], [0.3, 0.2, 1.1])
    assert torch.equal(normalizer.contiguous(images), normalizer(images))


def test_a_bad_row_counts_only_once_its_batch_is_handed_over(tmp_path, normalizing_threads):
    lake = photo_table(tmp_path, rows=40, broken={17: b"<html>", 33: None})
    loader = photos(lake, LARGE, "shuffle.enabled=false", "data.max_bad_rows=1").loader()
    batches = iter(loader)
    list(islice(batches, 2))
    wait_until(lambda: len(normalizing_threads) == 3, seconds=10)
    assert loader.bad_rows == []
    list(islice(batches, 2))
    assert [bad.row_id for bad in loader.bad_rows] == [17]
    with pytest.raises(HeadraceError, match="That makes 2"):
        next(batches)
    assert loader.step == 4


def test_an_error_waits_for_its_own_batch(table):
    def fails_at_row_24(batch):
        assert 24 not in batch["row_id"]
        return batch

    typed = f"data.path={table}", LARGE, "loader.batch_size=8", "shuffle.enabled=false", "loader.ticket_steps=1"
    loader = headrace.load(*typed, batch_steps=[fails_at_row_24]).loader()
    with pytest.raises(HeadraceError, match="AssertionError"):
        list(loader)
    assert loader.step == 3


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    return write(tmp_path_factory.mktemp("clicks") / "0.parquet", {f"c{n}": np.arange(2**15) + n for n in range(8)})


def held_bytes(array):
    """The size of the memory that an array is a view of."""
    while True:
        owner = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
        if owner is None:
            return array.size if isinstance(array, pa.Buffer) else memoryview(array).nbytes
        array = owner


def in_columns(rows):
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.parametrize(
    ("on_threads", "batch_size", "functions"),
    [
        (True, 2**12, {}),
        (False, 2**12, {}),
        (False, 2**14, {}),
        (False, 2**11, {"map": lambda row: row}),
        (False, 2**11, {"collate": in_columns}),
    ],
)
def test_a_column_that_is_kept_holds_no_other(clicks, monkeypatch, on_threads, batch_size, functions):
    monkeypatch.setattr("headrace.local.stream._suits_threads", lambda *_: on_threads)
    typed = f"data.path={clicks}", "data.keep=[c?]", f"loader.batch_size={batch_size}", "loader.ticket_steps=1"
    pipe = headrace.load("task=raw", "engine=local", "train.max_steps=1", *typed, **functions)
    batch = next(pipe.feed().batches())
    assert (batch["c7"] - 7 == batch["row_id"]).all()
    assert held_bytes(batch["c7"]) < 2 * batch["c7"].nbytes


def test_a_small_column_does_not_keep_its_block_in_rays_object_store():
    from pipelines.stream import blocks

    batch = {"image": np.ones((4, 32, 32, 3), np.uint8), "label": np.arange(4)}
    block = blocks.pack(None, [blocks.BuiltBatch(batch, [])], {})
    _, ((unpacked, _),), _ = blocks.unpack(block)
    in_block = {name: np.frombuffer(block[name].chunk(0).buffers()[2], np.uint8) for name in batch}
    assert [np.shares_memory(unpacked[name], in_block[name]) for name in batch] == [True, False]
    assert unpacked["label"].tolist() == [0, 1, 2, 3]
