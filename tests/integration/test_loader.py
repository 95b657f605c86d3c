"""`pipe.loader()`, in this process."""

import gc
import io
import json
import multiprocessing
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import numpy as np
import psutil
import pytest
import torch

import headrace
from headrace.errors import HeadraceError
from headrace.kernel import library
from headrace.lake.group_cache import GroupCache
from tests.support.loaders import arrays, assert_are_steps, in_use
from tests.support.processes import wait_until
from tests.support.tables import assert_same, encode, joined, photo_table, photos, pixels, write
from tests.support.texts import sentences

OWN_STEP = "augment=[{_target_: tests.support.user_code.noise}, {_target_: albumentations.Resize, height: 8, width: 8}]"


@pytest.fixture(params=["threads", "processes"])
def pipe(request, table, monkeypatch):
    """108 training rows in 13 steps, and 12 validation rows in 2."""
    monkeypatch.setattr("headrace.local.stream._suits_threads", lambda *_: request.param == "threads")
    return photos(table, "data.filter=id < 108", "data.val_filter=id >= 108", "shuffle.window_rows=30")


def test_each_loop_is_the_next_epoch_of_pipe_batch(pipe):
    loader = pipe.loader(normalize=False)
    assert (len(loader), loader.batch_size, len(loader.dataset)) == (13, 8, 108)
    assert_are_steps([*loader, *loader], pipe, range(26))
    assert (loader.step, loader.epoch) == (26, 2)
    loader.set_epoch(7)
    assert_are_steps(loader, pipe, range(91, 104))


def test_images_are_normalised_floats_with_their_channels_first(table):
    pipe = photos(table)
    image, facts = next(iter(pipe.loader()))["image"], pipe.split.samples.facts()
    expected = (pipe.batch(0)["image"] / 255 - facts["mean"]) / facts["std"]
    assert (image.dtype, image.is_contiguous()) == (torch.float32, True)
    np.testing.assert_allclose(image, expected.transpose(0, 3, 1, 2), atol=1e-5)


def test_batches_that_the_loop_keeps_or_changes_affect_no_others(pipe):
    batches = []
    for batch in pipe.loader(normalize=False):
        batches.append(batch)
        batch["image"] += 1
    assert_are_steps([batch | {"image": batch["image"] - 1} for batch in batches], pipe, range(13))


def test_text_becomes_int64_tensors_and_strings_stay_arrays(text_settings):
    pipe = headrace.load(*text_settings(sentences(40)), "data.keep=[text]")
    batches = list(pipe.loader())
    assert (batches[0]["input_ids"].dtype, type(batches[0]["text"])) == (torch.int64, np.ndarray)
    assert_are_steps(batches, pipe, range(5))


def test_threads_are_chosen_for_our_own_work_on_photos_and_processes_for_a_users_step(tmp_path):
    photo = encode(pixels(0, 900, 1200), quality=95)
    table = write(tmp_path / "t.parquet", {"image": [photo] * 8, "label": [0, 1] * 4}, use_dictionary=False)

    def forks(*overrides):
        before, batches = set(psutil.Process().children()), iter(photos(table, *overrides).loader(workers=2))
        next(batches)
        return len(set(psutil.Process().children()) - before)

    assert (forks("image_size=224"), forks("image_size=224", OWN_STEP)) == (0, 2)


def test_a_lambda_runs_in_the_workers(table):
    pipe = headrace.load(f"data.path={table}", "loader.batch_size=8", augment=[lambda image: image[:8, :8] // 2])
    batches = list(pipe.loader(normalize=False))
    assert max(batch["image"].max() for batch in batches) == 127
    assert_are_steps(batches, pipe, range(15))


def test_every_validation_pass_has_each_row_once_among_the_ranks(pipe):
    loaders = [pipe.validation.loader(rank=rank, world_size=4) for rank in range(4)]
    next(iter(loaders[0]))  # as Lightning's sanity check does
    for _ in range(2):
        rows = joined(arrays(batch) for loader in loaders for batch in loader)
        assert sorted(rows["row_id"][rows["valid"]]) == list(range(12))


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "1", "WORLD_SIZE": "2"},
        {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"},
        {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"},
    ],
)
def test_the_rank_comes_from_the_launcher_when_the_loop_begins(table, monkeypatch, variables):
    pipe = photos(table)
    loader = pipe.loader(normalize=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert_are_steps(loader, pipe, range(15), 1, 2)
    assert_are_steps(pipe.loader(normalize=False, world_size=1), pipe, range(15))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workers": 0}, "at least 1"),
        ({"device": 32}, "Torch sees"),
        ({"device": "gpu"}, "is no device"),
        ({"normalize": (0.5, 0.5)}, "end `augment` with a Normalize"),
        ({"rank": 0, "world_size": 3}, "does not divide among 3 ranks"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"world_size": 2}, "needs a rank too"),
    ],
)
def test_a_wrong_argument_is_refused(table, arguments, message):
    with pytest.raises(HeadraceError, match=message):
        next(iter(photos(table).loader(**arguments)))


def test_a_feed_under_torchrun_points_to_the_loader(table, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    with pytest.raises(HeadraceError, match=r"Use pipe\.loader\(\)"):
        photos(table).feed(world_size=2)


def test_the_ranks_of_a_machine_read_each_byte_once(table, s3, upload):
    url, overrides = upload(table), [*s3.overrides, "cache.disk_bytes=0", "shuffle.window_rows=30"]
    loaders = [photos(url, *overrides).loader(normalize=False, rank=rank, world_size=2) for rank in (0, 1)]
    s3.reset()
    with ThreadPoolExecutor(2) as pool:
        by_rank = list(pool.map(lambda loader: [*loader, *loader], loaders))
    assert s3.bytes_read() <= sum(path.stat().st_size for path in table.rglob("*.parquet"))
    for rank, batches in enumerate(by_rank):
        assert_are_steps(batches, photos(table, "shuffle.window_rows=30"), range(30), rank, 2)


def test_a_second_loader_reads_from_the_disk_cache(table, s3, upload, tmp_path):
    pipe = photos(upload(table), *s3.overrides, f"cache.dir={tmp_path}", "cache.disk_bytes=1GB")
    first = list(pipe.loader(normalize=False))
    s3.reset()
    assert_same(joined(map(arrays, pipe.loader(normalize=False))), joined(map(arrays, first)))
    assert s3.bytes_read() == 0


def test_a_rank_goes_on_when_the_one_that_held_the_cache_has_ended(table):
    pipe = photos(table, "shuffle.window_rows=30", "cache.memory_bytes=80kB", "loader.ticket_steps=1")
    before = set(psutil.Process().children())
    first, second = (iter(pipe.loader(normalize=False, rank=rank, world_size=2)) for rank in (0, 1))
    _, batch = next(first), next(second)
    first.close()
    batches = [batch, *second]
    assert set(psutil.Process().children()) <= before
    assert_are_steps(batches, pipe, range(15), 1, 2)


@pytest.mark.parametrize("way_out", ["break", "exception", "close", "drop"])
def test_nothing_is_left_behind(pipe, way_out):
    gc.collect()
    before, loader = in_use(), pipe.loader()
    try:
        for _ in loader:
            assert in_use() - before
            if way_out == "break":
                break
            if way_out == "exception":
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        pass
    if way_out == "close":
        loader.close()
    if way_out == "drop":
        del loader
    wait_until(lambda: not in_use() - before, seconds=10)


class CollectsGarbage(ThreadPoolExecutor):
    def _adjust_thread_count(self):
        """`submit` calls this while it holds a lock that all executors share."""
        gc.collect()
        super()._adjust_thread_count()


@pytest.mark.parametrize("dropped", ["loader", "loop", "feed"])
def test_the_garbage_collector_may_end_the_workers_on_a_thread_that_holds_their_locks(pipe, dropped, monkeypatch):
    monkeypatch.setattr("headrace.background._CLEAN_UP_SECONDS", 0.2)
    gc.collect()
    before = in_use()
    if dropped == "loader":
        list(garbage := pipe.loader())
    elif dropped == "loop":
        next(garbage := iter(pipe.loader()))
    else:
        next(garbage := photos(pipe.settings.data.path, "engine=local").feed().batches())
    cycle = [garbage]
    cycle.append(cycle)
    store_locks = [cache._lock for cache in gc.get_objects() if type(cache) is GroupCache]
    with ExitStack() as held, CollectsGarbage(1) as executor:
        for lock in store_locks:
            held.enter_context(lock)
        del garbage, cycle
        assert executor.submit(sum, [1, 2]).result() == 3
    wait_until(lambda: not in_use() - before, seconds=10)


def test_a_loop_that_was_left_goes_on_with_the_next_batch(pipe):
    loader = pipe.loader(normalize=False)
    assert_are_steps([*islice(loader, 3), *loader], pipe, range(13))


@pytest.mark.faults
def test_a_worker_that_dies_is_replaced(table, caplog):
    pipe, before = photos(table, OWN_STEP, "loader.ticket_steps=1"), set(psutil.Process().children())
    batches = iter(pipe.loader(normalize=False, workers=2))
    first = next(batches)
    for worker in set(psutil.Process().children()) - before:
        worker.kill()
    assert_are_steps([first, *batches], pipe, range(15))
    assert "has been replaced" in caplog.text


def test_bad_rows_are_logged_listed_and_capped(tmp_path, caplog):
    lake = photo_table(tmp_path, broken={33: b"<html>", 70: None})
    loader = photos(lake, "data.max_bad_rows=2").loader()
    assert len([*loader, *loader]) == 30
    assert sorted(bad.row_id for bad in loader.bad_rows) == [33, 70]
    assert caplog.text.count("Bad row") == 2
    with pytest.raises(HeadraceError, match=r"That makes 2, and data.max_bad_rows=1"):
        list(photos(lake, "data.max_bad_rows=1").loader())


def test_a_stall_is_named_and_ends_the_wait(table, tmp_path):
    def stuck_once_told(image):
        while (tmp_path / "stuck").exists():
            pass
        return image[:8, :8]

    typed = f"data.path={table}", "loader.timeout_seconds=1"
    pipe = headrace.load(*typed, augment=[stuck_once_told])
    (tmp_path / "stuck").touch()
    with pytest.raises(HeadraceError, match=r"A transform failed on row 0 of .* over 1 s.*loader.timeout_seconds=1"):
        headrace.load(*typed, augment=[stuck_once_told])
    with pytest.raises(HeadraceError, match=r"Rank 0 has waited 1 s for training step 0: storage is idle.*stuck"):
        next(iter(pipe.loader(workers=1)))


def test_a_rank_names_a_store_whose_host_stands_still(table, monkeypatch):
    monkeypatch.setattr("headrace.local.row_store._ANSWER_SECONDS", 0.2)
    pipe, context = photos(table, "loader.timeout_seconds=1"), multiprocessing.get_context("fork")

    def host():
        next(batches := iter(photos(table).loader(rank=0, world_size=2)))
        os.kill(os.getpid(), signal.SIGSTOP)
        batches.close()

    (rank_0 := context.Process(target=host)).start()
    try:
        wait_until(lambda: psutil.Process(rank_0.pid).status() == psutil.STATUS_STOPPED, seconds=60)
        with pytest.raises(HeadraceError, match="the rank that holds this machine's row store does not answer"):
            next(iter(pipe.loader(rank=1, world_size=2)))
    finally:
        rank_0.kill()
        rank_0.join()


def test_the_verdict_names_a_slow_transform(table):
    loader = photos(table, OWN_STEP.replace("noise", "dawdle")).loader()
    assert len(list(loader)) == 15
    assert "The data sets the pace, mostly augment" in loader.verdict()


def test_pipe_batch_and_the_loader_work_after_a_fork(table, s3, upload, caplog):
    pipe = photos(upload(table), *s3.overrides, "cache.disk_bytes=0", "shuffle.window_rows=30")
    loader, context = pipe.loader(normalize=False), multiprocessing.get_context("fork")
    pipe.batch(0), list(loader)
    results = context.SimpleQueue()

    def in_child():
        gc.collect()  # which must not close the connections of the parent
        return [pipe.batch(9), arrays(next(iter(loader)))]

    child = context.Process(target=lambda: results.put(in_child()))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert_are_steps([*results.get(), next(iter(loader))], pipe, [9, 15, 15])
    assert "Retry" not in caplog.text


def state_after(loader, steps):
    assert len(list(islice(loader, steps))) == steps
    return loader.state_dict()


def test_a_state_counts_the_batches_handed_over_and_resumes_at_another_world_size(pipe):
    loader = pipe.loader(rank=1, world_size=2)
    batches = [*loader, *islice(running := iter(loader), 4)]
    torch.save(loader.state_dict(), saved := io.BytesIO())
    running.close()
    state = json.loads(json.dumps(torch.load(io.BytesIO(saved.getvalue()))))
    resumed = pipe.loader(normalize=False)
    resumed.load_state_dict(state)
    resumed.set_epoch(1)
    assert state["step"] == len(batches) == 17
    assert_are_steps(resumed, pipe, range(17, 26))


def test_a_state_saved_after_an_epochs_last_batch_repeats_nothing_whichever_epoch_the_loop_resumes_in(table):
    pipe = photos(table)
    state = state_after(pipe.loader(), 15)
    for epochs in ([0, 1], [1]):
        loader, batches = pipe.loader(normalize=False), []
        loader.load_state_dict(state)
        for epoch in epochs:
            loader.set_epoch(epoch)
            batches += loader
        assert_are_steps(batches, pipe, range(15, 30))


def test_set_epoch_undoes_a_peek_before_and_after_a_resume_and_refuses_to_go_back(table):
    pipe = photos(table)
    loader = pipe.loader(normalize=False)
    next(iter(loader))
    loader.sampler.set_epoch(0)
    assert_are_steps(loader, pipe, range(15))
    state = loader.state_dict() | {"step": 20}
    loader.load_state_dict(state)
    next(iter(loader))
    for steps in (range(20, 30), range(15, 30)):
        loader.set_epoch(1)
        assert_are_steps(loader, pipe, steps)
    loader.load_state_dict(state)
    with pytest.raises(HeadraceError, match="goes back behind the loaded state"):
        loader.set_epoch(0)
    assert loader.step == 20


def test_settings_that_only_ray_acts_on_are_refused_with_the_local_engine(table):
    with pytest.raises(HeadraceError, match=r"loader\.cpus_per_actor has no effect with engine=local"):
        photos(table, "engine=local", "loader.cpus_per_actor=1")


@pytest.fixture
def lake(table, tmp_path):
    return shutil.copytree(table, tmp_path / "lake")


def test_a_state_keeps_to_its_files_and_classes_when_the_table_has_grown(lake, table, caplog):
    state = state_after(photos(lake).loader(), 4)
    write(lake / "label=-7/0.parquet", {"id": range(900, 930), "image": [encode(pixels(0))] * 30})
    loader = photos(lake).loader(normalize=False)
    assert len(loader) == 18
    loader.load_state_dict(state)
    assert (len(loader), loader.state_dict()) == (15, state)
    assert_are_steps([*loader, *loader], photos(table), range(4, 30))
    assert "classes have changed" in caplog.text


def test_a_state_is_refused_if_a_file_was_rewritten(lake):
    state = state_after(photos(lake).loader(), 1)
    write(lake / "label=1/0.parquet", {"id": range(30), "image": [encode(pixels(0))] * 30})
    with pytest.raises(HeadraceError, match=r"label=1/0\.parquet"):
        photos(lake).loader().load_state_dict(state)


@pytest.mark.parametrize(
    ("overrides", "edit", "message"),
    [
        (["seed=1"], {}, "seed"),
        (["loader.batch_size=4"], {}, "loader.batch_size"),
        ([OWN_STEP], {}, "augment"),
        ([], {"version": 4}, "upgrade Headrace"),
        ([], {"split": "validation"}, "of the validation rows"),
        ([], {"step": -1}, "steps count from 0"),
    ],
)
def test_a_state_that_would_give_other_batches_is_refused_and_changes_nothing(table, overrides, edit, message):
    state, loader = state_after(photos(table).loader(), 1) | edit, photos(table, *overrides).loader()
    with pytest.raises(HeadraceError, match=message):
        loader.load_state_dict(state)
    assert loader.step == 0


def test_a_dataloaders_state_is_refused(table):
    with pytest.raises(HeadraceError, match="not the state of a Headrace loader"):
        photos(table).loader().load_state_dict({"_num_yielded": 3})


@pytest.mark.skipif(not library.find(), reason="the kernel is not built")
@pytest.mark.parametrize("on_threads", [True, False])
def test_what_the_store_keeps_for_speed_changes_no_batch(tmp_path, monkeypatch, on_threads):
    """That is the entry points of large JPEGs, and records in place of many kept numbers."""
    monkeypatch.setattr("headrace.local.stream._suits_threads", lambda *_: on_threads)
    noise = np.random.default_rng(0).integers(0, 256, (16, 240, 320, 3), np.uint8)
    images = [b"junk", *map(encode, noise[1:])]
    numbers = {f"n{n}": np.arange(16) * n for n in range(5)}
    table = write(tmp_path / "t.parquet", {"image": images, "label": [0, 1] * 8, **numbers}, 5)
    pipe = photos(table, "data.keep=[n?]", "data.max_bad_rows=1")
    assert pipe.split.samples.hint_bytes
    loader = pipe.loader(normalize=False)
    assert_are_steps([batch for _ in range(4) for batch in loader], pipe, range(8))
