"""`pipe.rows`, `pipe.steps_of` and `loader.seek` agree with the batches, under every kind of order."""

import os
import random
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.order.mixture import Mixture
from headrace.order.shuffled import Shuffled
from tests.support.loaders import arrays
from tests.support.tables import assert_same, photo_table, photos, write
from tests.unit.test_combinations import CASES, add_file, load
from tests.unit.test_random_changes import Run

# Functions and snapshots change no order. `prepare` changes where the lengths of bucketed rows come from.
KINDS = [case | {"snapshot": False, "functions": None} for case in CASES]
KINDS.append(KINDS[0] | {"samples": "buckets", "functions": "prepare", "refresh": False})


def assert_lookups_match_batches(pipe, epochs, rng):
    """`epochs` has the steps of each. No token is stored twice, so a batch's tokens tell its rows."""
    stored = cache(lambda file: pq.read_table(file)["text"].to_pylist())

    def tokens_of(own, row_id):
        file, row = own.locate(row_id)
        return set(stored(file)[row])

    steps_of_token = defaultdict(set)
    for step in (step for steps in epochs for step in steps):
        batch, own = pipe.batch(step), pipe.at_step(step)
        held = set(batch["input_ids"][batch["valid"]].ravel().tolist()) - {0}
        rows = [tokens_of(own, row_id) for row_id in pipe.rows(step)]
        assert held <= set().union(*rows) and all(tokens & held for tokens in rows)
        if not own.split.samples.packs_rows:
            assert pipe.rows(step).tolist() == batch["row_id"][batch["valid"]].tolist()
        for token in held:
            steps_of_token[token].add(step)
    row_ids = rng.sample(range(pipe.split.index.num_rows), 10)
    for epoch, steps in enumerate(epochs):
        for row_id in row_ids:
            expected = set().union(*(steps_of_token[token] for token in tokens_of(pipe, row_id)))
            assert pipe.steps_of(row_id, epoch) == sorted(expected & set(steps))


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=pytest.mark.slow if n % 4 else ()) for n, case in enumerate(KINDS)],
    ids=lambda case: " ".join(f"{k}={v}" for k, v in case.items() if v),
)
def test_rows_and_steps_are_those_of_the_batches(case, jobs_here):
    for source in range(1 + case["sources"]):
        add_file(source, 1, 100 - 30 * source)
    pipe, epochs = load(case), []
    for epoch in range(3 if case["refresh"] else 2):
        pipe = pipe.at_epoch(epoch)
        epochs.append(range(*map(pipe.step_range().first_step_of, (epoch, epoch + 1))))
        if not epoch:
            add_file(0, 0, 36)  # which comes first, and so moves every row id
    assert_lookups_match_batches(pipe, epochs, random.Random(str(case)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 104 + int(os.environ.get("HEADRACE_TEST_CHANGES", 0))))
def test_rows_and_steps_follow_random_changes(seed, jobs_here):
    run, step = Run(seed), 0
    run.has_snapshot = run.is_spread = False  # the tokens are looked up in the files that `locate` names
    pipe = run.load()
    for _ in range(4):
        step += run.rng.choice([1, 3, 9])
        state = pipe.ready_for(step - 1).pins() | {"step": step}
        run.change()
        pipe = run.load().restored(state, accept_changes=True)
    epochs = range(pipe.epoch_of(step) + 2)
    for epoch in epochs:
        pipe = pipe.at_epoch(epoch)
    steps = [range(pipe.first_step_of(epoch), pipe.first_step_of(epoch + 1)) for epoch in epochs]
    assert_lookups_match_batches(pipe, steps, run.rng)


def test_a_rows_steps_are_found_in_its_own_window(monkeypatch):
    write(Path("t.parquet").absolute(), {"id": np.arange(4000)}, 20)
    pipe = headrace.load("data.path=t.parquet", "task=raw", "data.keep=[id]", "shuffle.window_rows=100")
    drawn, draw = [], Shuffled.draw
    monkeypatch.setattr(Shuffled, "draw", lambda *arguments: drawn.append(arguments) or draw(*arguments))
    (step,) = pipe.steps_of(1234, epoch=7)
    assert len(drawn) <= 3 and 1234 in pipe.batch(step)["id"] and step // pipe.steps_per_epoch == 7


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_row_of_a_small_source_is_found_without_looking_at_the_others(lanes, monkeypatch):
    for name, count in (("large", 4000), ("small", 40)):
        write(Path(name, "0.parquet").absolute(), {"id": np.arange(count)}, 20)
    typed = ["data.sources.a={path: large, weight: 97}", "data.sources.b={path: small, weight: 3}", "task=raw"]
    pipe = headrace.load(*typed, "data.keep=[id]", "loader.batch_size=8", f"shuffle.lanes={lanes}")
    expected = [step for step in range(pipe.steps_per_epoch, 2 * pipe.steps_per_epoch) if 4007 in pipe.rows(step)]
    asked, picks = [], Mixture.picks
    monkeypatch.setattr(Mixture, "picks", lambda *arguments: asked.extend(arguments[2]) or picks(*arguments))
    assert pipe.steps_of(4007, epoch=1) == expected and len(expected) >= 2 and len(asked) < 200


def test_the_rows_of_a_step_have_those_that_replace_bad_ones():
    pipe = photos(photo_table(Path("t").absolute(), rows=16, broken={3: b"junk"}), "data.max_bad_rows=1")
    (step,) = pipe.steps_of(3)
    assert 3 not in pipe.rows(step) and pipe.rows(step).tolist() == pipe.batch(step)["row_id"].tolist()


def test_a_row_or_step_that_does_not_exist_is_refused(table):
    pipe = photos(table)
    for call in (
        lambda: pipe.rows(-1),
        lambda: pipe.rows(1.5),
        lambda: pipe.steps_of(120),
        lambda: pipe.steps_of(0, -1),
    ):
        with pytest.raises(headrace.HeadraceError):
            call()
    with pytest.raises(headrace.HeadraceError, match="no step -1"):
        pipe.loader().seek(-1)


def test_a_loader_seeks_before_a_loop_and_inside_one(table):
    pipe = photos(table)
    loader, steps = pipe.loader(workers=1, normalize=False), []
    loader.seek(18)
    loader.set_epoch(1)
    for batch in loader:
        steps.append(loader.step - 1)
        assert_same(arrays(batch), pipe.batch(steps[-1]))
        assert pipe.steps_of(batch["row_id"][0], 1) == steps[-1:]
        if loader.step == 20:
            loader.seek(28)
    assert steps == [18, 19, 28, 29] and loader.state_dict()["step"] == 30
    loader.seek(2)
    assert_same(arrays(next(iter(loader))), pipe.batch(2))
