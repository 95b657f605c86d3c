"""The contract of an engine: every test here runs on Ray and on the local engine."""

import shutil
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from deltalake import write_deltalake

import headrace
from headrace.errors import HeadraceError
from headrace.pipeline.row_check import find_bad_rows
from tests.support import lakes
from tests.support.loaders import RECIPE, assert_are_steps, assert_stream_is_the_reference, drain, open_feed
from tests.support.tables import assert_same, encode, joined, photo_table, photos, pixels, raw, snapshot, write
from tests.support.texts import sentences

CRASHING = [
    "augment=[{_target_: tests.support.user_code.segfault_on_black}]",
    "loader.actors=1",
    "shuffle.enabled=false",
]


def on_both(*marks_on_ray):
    """Runs a test with `engine` as the override of each engine. On Ray it takes longer, so it may have marks."""
    on_ray = pytest.param("ray", marks=[pytest.mark.xdist_group("ray"), *marks_on_ray])
    return pytest.mark.parametrize("engine", ["local", on_ray], indirect=True)


@pytest.fixture
def engine(request):
    if request.param == "ray":
        request.getfixturevalue("cluster")
    return f"engine={request.param}"


@on_both(pytest.mark.slow)
def test_any_ranks_pool_and_start_give_the_batches_of_pipe_batch_in_bounded_memory(table, engine):
    sizes = ["loader.actors=1", "loader.ticket_steps=4", "cache.memory_bytes=80kB"]
    pipe = photos(table, engine, *RECIPE, *sizes)
    step_range = pipe.step_range(start_step=17, validate=True)
    feed = open_feed(pipe, step_range, world_size=4)
    assert_stream_is_the_reference(drain(feed), pipe, step_range)
    counts = feed.store_counts()
    assert counts["peak_bytes"] <= 80_000 < counts["loaded_bytes"]


@on_both()
def test_validation_passes_lie_between_the_epochs(table, engine):
    pipe = photos(table, engine, *RECIPE, "loader.actors=3", "loader.ticket_steps=4", "cache.memory_bytes=80kB")
    step_range = pipe.step_range(validate=True)
    feed = open_feed(pipe, step_range, world_size=2)
    assert_stream_is_the_reference(drain(feed), pipe, step_range)
    counts = feed.store_counts()
    assert counts["peak_bytes"] <= 80_000 < counts["loaded_bytes"]


@on_both(pytest.mark.slow)
def test_a_ticket_carries_the_batches_of_several_buckets(table, engine):
    buckets = "buckets={by: id % 3, batch_size: [4, 8, 12], image_size: [8, [8, 16], 12]}"
    pipe = photos(table, engine, *RECIPE, buckets, "loader.actors=2", "loader.ticket_steps=4", "shuffle.lanes=2")
    step_range = pipe.step_range(start_step=3, validate=True)
    assert_stream_is_the_reference(drain(open_feed(pipe, step_range, world_size=2)), pipe, step_range)


@on_both(pytest.mark.slow)
def test_a_feed_gives_every_rank_its_tickets_across_the_edges_of_phases(table, engine):
    typed = [engine, "loader.actors=1", "loader.ticket_steps=4", "train.epochs=2", "data.keep=[id]"]
    state = photos(table, *typed).pins() | {"step": 3}
    changed = photos(table, *typed, "data.filter=label != 1", "loader.batch_size=12", "image_size={0: 16, 6: 8}")
    pipe, feed = changed.restored(state, accept_changes=True), changed.feed(2, state=state, accept_changes=True)
    assert [phase.first_step for phase in pipe.timeline.phases] == [0, 3, 6, pipe.first_step_of(1)]
    assert_are_steps(drain(feed), pipe, range(3, pipe.first_step_of(2)))
    assert feed.state_dict() == pipe.pins() | {"step": pipe.first_step_of(2)}
    assert_same(next(feed.batches(1, start_step=5)), pipe.batch(5, 1, 2))  # as a restarted rank would


@on_both(pytest.mark.slow)
def test_a_state_resumes_at_another_world_size_on_a_table_that_has_grown(table, tmp_path, engine):
    lake, typed = shutil.copytree(table, tmp_path / "lake"), [engine, "loader.actors=1", "train.epochs=2"]
    feed = photos(lake, *typed).feed()
    assert len(list(islice(feed.batches(), 4))) == 4
    write(lake / "label=0/1.parquet", {"id": range(900, 930), "image": [encode(pixels(0))] * 30})
    resumed = photos(lake, *typed).feed(world_size=2, state=feed.state_dict())
    assert_are_steps(drain(resumed), photos(table), range(4, 30))
    assert resumed.state_dict() == feed.state_dict() | {"step": 30}
    with pytest.raises(HeadraceError, match="seed"):
        photos(lake, *typed, "seed=1").feed(state=feed.state_dict())


@on_both(pytest.mark.release)
def test_s3_is_read_once_by_two_ranks_across_epochs_and_faults(table, s3, upload, engine):
    typed = [*RECIPE, "data.val_fraction=0"]
    pipe = photos(upload(table), engine, *typed, *s3.overrides, "cache.disk_bytes=0", "loader.actors=2")
    s3.reset()
    s3.fail_reads("throttle", "cut")
    batches = drain(pipe.feed(world_size=2))
    assert s3.bytes_read() < 1.2 * sum(path.stat().st_size for path in table.rglob("*.parquet"))
    assert_are_steps(batches, photos(table, *typed), range(45))


@on_both(pytest.mark.slow)
def test_workers_live_across_epochs_with_one_thread(table, engine):
    stamping = "augment=[{_target_: tests.support.user_code.stamp_process}]"
    stamps = joined(photos(table, engine, stamping, "loader.actors=1", "train.epochs=3").feed().batches())["image"]
    assert len(np.unique(stamps[:, 0, :2], axis=0)) == 1
    assert stamps[0, 0, 1, 0] == 1
    if engine == "engine=ray":  # a forked worker has whatever this process has imported
        assert stamps[0, 0, 1].tolist() == [1, 0, 0], "an actor has imported Torch"


@on_both(pytest.mark.slow)
def test_text_and_boxes_have_their_own_widths_on_each_rank(tmp_path, tokenizer, engine):
    columns = sentences(40) | {
        "image": [encode(pixels(0))] * 40,
        "boxes": [[[1, 2, 9, 9]] * (n % 9 == 0) for n in range(40)],
    }
    path = write(tmp_path / "t.parquet", columns | {"names": [["a"] * (n % 9 == 0) for n in range(40)]}, 10)
    for task in (["task=mlm", f"text.tokenizer={tokenizer}"], ["task=detect", "data.columns.label=names"]):
        pipe = photos(path, engine, *task, "train.epochs=2", "loader.ticket_steps=3", "loader.actors=1")
        with ThreadPoolExecutor(2) as pool:
            for rank, batches in enumerate(pool.map(list, map(pipe.feed(world_size=2).batches, (0, 1)))):
                assert_are_steps(batches, pipe, range(10), rank, 2)


@on_both(pytest.mark.release)
def test_a_snapshot_gives_the_batches_of_its_source(table, engine):
    typed = [engine, "snapshot.format=raw", "snapshot.steps=[]", "loader.actors=1", "loader.fast_path=false"]
    source = photos(table, "data.keep=[id]", "shuffle.window_rows=40", "loader.fast_path=false")
    assert_same(next(snapshot(table, *typed).feed(stop_step=1).batches()), source.batch(0))


@pytest.fixture
def black_row(tmp_path):
    return photo_table(tmp_path / "lake", broken={33: encode(pixels(0) * 0)})


@pytest.mark.faults
@on_both(pytest.mark.slow)
def test_a_row_that_crashes_its_process_is_a_bad_row(black_row, engine):
    with pytest.raises(HeadraceError, match=r"Bad row 3 of .*label=1/0.parquet: it crashes the process"):
        list(photos(black_row, engine, *CRASHING).feed(stop_step=8).batches())


@pytest.mark.faults
@on_both(pytest.mark.release)
def test_a_crashing_row_is_replaced_within_the_cap_and_found_by_a_scan(black_row, engine):
    pipe = photos(black_row, engine, *CRASHING, "data.max_bad_rows=1", "train.epochs=2")
    assert joined(pipe.feed().batches())["row_id"].tolist() == 2 * [*range(33), 34, *range(34, 120)]
    assert [fault.row_id for fault in find_bad_rows(pipe)] == [33]


@pytest.mark.faults
@on_both(pytest.mark.release)
def test_a_crash_that_is_no_rows_fault_is_not_retried_for_ever(table, engine):
    fatal = "task.samples.collate={_target_: tests.support.user_code.fatal_collate}"
    with pytest.raises(HeadraceError, match=r"Training step 0 kills its worker again and again"):
        next(raw(table, "[id]", engine, fatal, "loader.actors=1").feed(stop_step=1).batches())


@on_both()
def test_many_numbers_lists_and_batch_steps_give_the_batches_of_pipe_batch(tmp_path, engine):
    rng = np.random.default_rng(0)
    columns = {f"n{n}": pa.array(rng.integers(-n, 10**n + 1, 90), mask=rng.random(90) < n / 20) for n in range(6)}
    columns |= {"share": rng.random(90), "seen": [[n] * (n % 4) for n in range(90)], "id": range(90)}
    settings = ["data.nulls=mask", "data.lists=offsets", "loader.batch_size=16", "shuffle.enabled=true"]
    step = "batch_steps=[{_target_: tests.support.user_code.with_logarithm}]"
    pipe = raw(write(tmp_path / "t.parquet", columns, 20), "[*]", engine, *settings, step, "train.epochs=2")
    assert_are_steps(pipe.feed().batches(), pipe, range(12))
    assert {"logarithm", "n5_mask", "seen_offsets"} < pipe.batch(0).keys()


@on_both(pytest.mark.slow)
def test_a_scripts_own_functions_and_fields_give_the_batches_of_pipe_batch(table, engine):
    import torch

    def jittered(sample, rng):
        return sample | {"noise": torch.rand(2) + rng.random(), "name": f"row {sample['id']}"}

    def collate(samples):
        return UserDict(torch.utils.data.default_collate(samples), nested=[[own["id"]] for own in samples])

    chosen = {"image": headrace.fields.Image(), "y": headrace.fields.Label(column="label")}
    typed = [f"data.path={table}", engine, "image_size=8", "data.keep=[id]", "loader.batch_size=50", "train.epochs=1"]
    pipe = headrace.load(*typed, "loader.drop_last=false", fields=chosen, map=jittered, collate=collate)
    batches = list(pipe.feed().batches())
    assert [type(batch) for batch in batches] == [UserDict] * 3
    for step, batch in enumerate(batches):
        assert torch.is_tensor(batch["noise"])
        assert_same(*({name: np.asarray(own) for name, own in each.items()} for each in (batch, pipe.batch(step))))


@on_both(pytest.mark.slow)
def test_prepared_labels_and_lengths_give_the_batches_of_pipe_batch(tmp_path, engine):
    kinds = ["short", "long"]

    def as_text(row):
        return {"text": [1 + row["n"]] * (1 + row["n"] % 7), "label": kinds[row["n"] % 7 > 3]}

    typed = [f"data.path={write(tmp_path / 't.parquet', {'n': range(48)}, 12)}", engine, "loader.batch_size=8"]
    text = {"vocab_size": 64, "pad_id": 0, "max_length": 8, "bucket": True}
    pipe = headrace.load(*typed, "task=text", "train.epochs=1", text=text, prepare=as_text)
    assert pipe.classes == ["long", "short"]
    assert_are_steps(pipe.feed().batches(), pipe, range(6))


@pytest.mark.parametrize("batch_size", [2, 4])
def test_neighbouring_rows_that_crash_are_bad_rows(tmp_path, batch_size):
    black = dict.fromkeys([2, 3], encode(np.zeros((40, 48, 3), np.uint8)))
    table = photo_table(tmp_path, rows=8, classes=1, broken=black)
    pipe = photos(
        table,
        "engine=local",
        *CRASHING,
        f"loader.batch_size={batch_size}",
        "loader.ticket_steps=1",
        "data.max_bad_rows=2",
        "train.epochs=1",
    )
    assert joined(pipe.feed().batches())["row_id"].tolist() == [0, 1, 4, 4, 4, 5, 6, 7]


@on_both(pytest.mark.slow)
def test_thousands_of_tiny_row_groups_are_served(tmp_path, engine):
    path = write(tmp_path / "t.parquet", {"x": range(4400)}, 2)
    pipe = raw(path, "[x]", engine, "shuffle.enabled=true", "train.epochs=1")
    assert_are_steps(pipe.feed().batches(), pipe, range(5))


@on_both()
def test_packed_sources_of_iceberg_and_delta_on_s3(tmp_path, tokenizer, s3, upload, engine):
    texts = pa.table(sentences(200))
    iceberg = lakes.iceberg_catalog(tmp_path).create_table(
        "db.t", texts.schema, properties={"write.parquet.row-group-limit": "20"}
    )
    iceberg.append(texts)
    write_deltalake(tmp_path / "delta", texts.slice(0, 9))
    lakes.delete_by_vector(tmp_path / "delta", [3])
    typed = [f"data.sources.a.path={upload(tmp_path / 'db/t')}", f"data.sources.b.path={upload(tmp_path / 'delta')}"]
    typed += ["data.sources.a.weight=7", "data.sources.b.weight=3", "data.sources.a.val_filter=label = 1"]
    typed += ["task=clm", f"text.tokenizer={tokenizer}", "text.max_length=16", "loader.batch_size=4", "train.epochs=2"]
    pipe = headrace.load(
        engine, *typed, *s3.overrides, "shuffle.window_rows=40", "loader.actors=2", "loader.ticket_steps=5"
    )
    step_range = pipe.step_range(start_step=3, validate=True)
    assert_stream_is_the_reference(drain(open_feed(pipe, step_range, world_size=2)), pipe, step_range)
    assert pipe.num_rows + pipe.validation.num_rows == 208
