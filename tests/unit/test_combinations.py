"""Every pair of features keeps the promises together. HEADRACE_TEST_COMBINATIONS=N draws N more combinations."""

import json
import os
import random
from collections import Counter
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.lake.source import Source
from tests.support.loaders import arrays
from tests.support.tables import assert_same, write

FEATURES = {
    "samples": ["rows", "sorted", "buckets", "documents", "examples"],
    "sources": [False, True],
    "weights": [False, True],
    "lanes": [1, 2, 4],
    "filter": [False, True],
    "refresh": [False, True],
    "snapshot": [False, True],
    "shuffle": [True, False],
    "functions": [None, "prepare", "map"],
}
TASKS = {
    "rows": ["task=text"],
    "sorted": ["task=text", "text.bucket=true"],
    "buckets": ["task=text", "buckets.by=text", "buckets.edges=[8]"],
    "documents": ["task=clm"],
    "examples": ["task=sft"],
}
BATCH_SIZE, EPOCHS, SOURCE_TOKENS = 8, 3, 10_000


def pairs_of(case):
    return set(combinations(case.items(), 2))


def drawn_cases(extra):
    """Draws combinations until every pair of values has met."""
    rng, cases = random.Random(0), []
    every = [dict(zip(FEATURES, values, strict=True)) for values in product(*FEATURES.values())]
    left = set().union(*map(pairs_of, every))
    while left:
        cases.append(max(rng.sample(every, 200), key=lambda case: len(pairs_of(case) & left)))
        left -= pairs_of(cases[-1])
    return cases + rng.sample(every, extra)


def add_file(source, number, rows):
    """No token occurs twice, so each tells its source, its row and its place there."""
    rng = np.random.default_rng([source, number])
    lengths = rng.integers(2, 13, rows)
    first = 2 + source * SOURCE_TOKENS + number * 2000
    texts = [ids.tolist() for ids in np.split(first + np.arange(lengths.sum()), np.cumsum(lengths)[:-1])]
    columns = {"text": texts, "prompt": [ids[:1] for ids in texts], "response": [ids[1:] for ids in texts]}
    more = {"label": np.arange(rows) % 2, "weight": rng.choice([0, 1, 3], rows), "wanted": rng.random(rows) < 0.8}
    write(Path(f"source{source}", f"{number}.parquet").absolute(), columns | more, 6)


def stored_weights(case, source):
    """The weight of each token that the filter keeps."""
    rows = [row for row in pq.read_table(f"source{source}").to_pylist() if row["wanted"] or not case["filter"]]
    return {token: row["weight"] if case["weights"] else 1 for row in rows for token in row["text"]}


def reversed_ids(row):
    ids = row["text"][::-1]
    return {"text": ids, "prompt": ids[:1], "response": ids[1:], "label": ["even", "odd"][row["label"]]}


def only_ids(sample):
    return {"input_ids": np.pad(sample["input_ids"], (0, 16 - len(sample["input_ids"])))}


def load(case):
    functions = {"prepare": reversed_ids, "map": only_ids}
    tables = ["data.sources.a={path: source0, weight: 2}", "data.sources.b={path: source1, weight: 1}"]
    return headrace.load(
        *TASKS[case["samples"]],
        *(tables if case["sources"] else ["data.path=source0"]),
        f"sampling.weight={'weight' if case['weights'] else 'null'}",
        f"data.filter={'wanted' if case['filter'] else 'null'}",
        f"data.refresh={case['refresh']}",
        f"snapshot.enabled={case['snapshot']}",
        engine="local",
        shuffle={"enabled": case["shuffle"], "lanes": case["lanes"], "window_rows": 20},
        text={"vocab_size": 2 * SOURCE_TOKENS, "pad_id": 0, "max_length": 16},
        loader={"batch_size": BATCH_SIZE, "drop_last": False},
        **{name: own for name, own in functions.items() if name == case["functions"]},
    )


def samples_of(batch):
    """Each sample's tokens, since ranks may pad to different lengths."""
    return [
        ids[ids > 0].tolist() if valid else None for ids, valid in zip(batch["input_ids"], batch["valid"], strict=True)
    ]


def tokens_of(batches):
    return Counter(token for batch in batches for sample in samples_of(batch) for token in sample or ())


def assert_each_comes_in_its_turn(case, epochs, stored):
    """`stored` has, for each epoch, the weight of each source's tokens at its start."""
    seen = tokens_of(batch for batches in epochs for batch in batches)
    assert seen.keys() <= {token for weights in stored[-1] for token, weight in weights.items() if weight}
    for first, last in zip(stored[0], stored[-1], strict=True):
        assert last.keys() == first.keys() or seen.keys() & (last.keys() - first.keys())
        if case["weights"]:
            light, heavy = (np.mean([seen[token] for token in first if first[token] == weight]) for weight in (1, 3))
            assert 2.2 < heavy / light < 4
        elif case["sources"]:  # which have epochs of their own, and in each lane
            counts = [seen[token] for token in first]
            assert min(counts) > 0 and max(counts) - min(counts) <= 1 + (case["lanes"] > 1)
    for batches, (weights, *_) in zip(epochs, stored, strict=True) if not (case["weights"] or case["sources"]) else ():
        assert tokens_of(batches) == weights


CASES = drawn_cases(int(os.environ.get("HEADRACE_TEST_COMBINATIONS", 0)))


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=pytest.mark.slow if case["functions"] else ()) for case in CASES],
    ids=lambda case: " ".join(f"{k}={v}" for k, v in case.items() if v),
)
def test_features_keep_the_promises_together(case, jobs_here, monkeypatch):
    sources = range(1 + case["sources"])
    for source in sources:
        add_file(source, 0, 130 - 30 * source)
    loader, epochs, stored, states = load(case).loader(workers=1, pad=True), [], [], []
    for number in range(EPOCHS):
        stored.append([stored_weights(case, source) for source in sources])
        epochs.append([])
        for batch in loader:
            epochs[-1].append(arrays(batch))
            states.append(json.loads(json.dumps(loader.state_dict())))
        for source in sources if case["refresh"] and number == 0 else ():
            add_file(source, 1, 36)
    loader.close()
    assert_each_comes_in_its_turn(case, epochs, stored)

    batches, fresh = [batch for own in epochs for batch in own], load(case)
    replayed = fresh.restored(states[-1])
    for step, batch in enumerate(batches):
        world_size = (2, 4, 8)[step % 3] if step % 5 == 0 else 2
        ranks = [replayed.batch(step, rank, world_size) for rank in range(world_size)]
        assert [sample for own in ranks for sample in samples_of(own)] == samples_of(batch)

    resumed = fresh.loader(workers=1, pad=True)
    for step in random.Random(str(case)).sample(range(1, len(batches)), 3):
        resumed.load_state_dict(states[step - 1])
        assert_same(arrays(next(iter(resumed))), batches[step])

    if case["lanes"] > 1:
        pipes, reads, read_compact = [load(case), load(case)], [], Source.read_compact
        monkeypatch.setattr(Source, "read_compact", lambda own, n: reads.append((own.index, n)) or read_compact(own, n))
        for node, pipe in enumerate(pipes):
            for step in range(pipe.steps_per_epoch + 4):
                before = len(reads)
                if not (batch := pipe.batch(step, node, 2))["valid"].all() and case["functions"] == "map":
                    group = group_of_stand_in(pipe, step, batch)
                    is_own = pipe.split.order.groups_of(range(node, node + 1), 2)[group] if group else not node
                    reads[before:] = [read for read in reads[before:] if read[1] != group or is_own]
        read = [{group for index, group in reads if index is pipe.split.index} for pipe in pipes]
        for node, groups in enumerate(read):
            assert groups and groups <= set(np.flatnonzero(pipe.split.order.groups_of(range(node, node + 1), 2)))
        # The row group in which the lanes meet. Each bucket's meet somewhere near it.
        assert len(read[0] & read[1]) <= len(sources) * (4 if case["samples"] == "buckets" else 1)


def group_of_stand_in(pipe, step, batch):
    """That of the table's first row, or with buckets, of the last row of the batch's bucket."""
    if "bucket" not in batch:
        return 0
    order = pipe.split.batcher.buckets[batch["bucket"][0]].order
    (row_id,) = order.picks(pipe.epoch_of(step), np.array([order.num_samples - 1])).row_ids
    return int(order.table.starts.searchsorted(row_id, "right")) - 1


def mixed(task, tables, *overrides, weights=(1, 1), **more):
    """Two sources, given the lengths of their rows. A row's tokens are all its id, and the second's begin at 5,000."""
    typed = []
    for name, first, lengths, weight in zip("ab", (1, 5000), tables, weights, strict=True):
        texts = [length and [first + n] * length for n, length in enumerate(lengths)]
        write(Path(name, "0.parquet").absolute(), {"text": texts, "label": [0] * len(texts)} | more, 10)
        typed.append(f"data.sources.{name}={{path: {name}, weight: {weight}}}")
    text = {"vocab_size": 9000, "pad_id": 0, "max_length": 32}
    return headrace.load(*typed, f"task={task}", "loader.batch_size=8", *overrides, text=text, engine="local")


def first_tokens(pipe, steps):
    return np.array([pipe.batch(step)["input_ids"][:, 0] for step in range(steps)])


def test_buckets_keep_each_sources_share_its_schedule_and_its_epochs():
    lengths = [2 + n % 29 for n in range(200)]
    pipe = mixed(
        "text", [lengths, [None, *lengths[:11]]], "text.bucket=true", "data.max_bad_rows=1", weights=(1, "{0: 0, 5: 1}")
    )
    is_second = (rows := first_tokens(pipe, 26)) >= 5000
    assert is_second.sum(axis=1).tolist() == [0] * 5 + [4] * 21
    assert all(len(set(epoch)) == 11 for epoch in rows[is_second].reshape(-1, 12))
    assert np.mean([np.ptp(np.take(lengths, own[own < 5000] - 1)) for own in rows]) < 3


@pytest.mark.parametrize("rows", [3, 6])
def test_lanes_take_turns_at_a_source_that_is_too_small_to_cut(rows):
    tokens = first_tokens(mixed("text", [[2] * 100, [2] * rows], "shuffle.lanes=4"), 30)
    counts = Counter(tokens[tokens >= 5000].tolist()).values()
    assert len(counts) == rows and max(counts) - min(counts) <= 2


def test_lanes_share_one_long_document(jobs_here):
    pipe = mixed("clm", [[9] * 100, [640]], "shuffle.lanes=2")
    assert sum((pipe.batch(step)["input_ids"] == 5000).sum() for step in range(5)) == 640


def test_a_document_that_outweighs_its_window_gets_its_share_of_the_tokens(jobs_here):
    texts = [[1] * 20] * 50 + [list(range(2, 4002))]
    path = write(Path("t.parquet").absolute(), {"text": texts, "weight": [1] * 50 + [0.25]})
    typed = ["task=clm", "text.max_length=64", "sampling.weight=weight", "loader.drop_last=false"]
    pipe = headrace.load(f"data.path={path}", *typed)
    assert pipe.steps_per_epoch == 1
    seen = tokens_of(map(pipe.batch, range(100)))
    assert seen[1] / seen.total() == pytest.approx(0.5, abs=0.01)
    assert all(10 < seen[token] < 45 for token in range(2, 4002))


@pytest.mark.parametrize(("task", "added"), [("text", None), ("text", [7] * 200), ("clm", [])])
def test_a_few_added_rows_are_not_judged_as_a_table_and_a_bad_row_counts_once(task, added, jobs_here):
    for name, first in (("a", 1), ("b", 2)):
        write(Path(name, "1.parquet").absolute(), {"text": [None] + [[first] * 3] * 299, "label": [0] * 300})
    typed = [f"data.sources.{name}={{path: {name}, weight: {weight}}}" for name, weight in (("a", 1), ("b", 2))]
    typed += [f"task={task}", "text.vocab_size=9", "data.refresh=true", f"data.max_bad_rows={2 + (added is None)}"]
    loader = headrace.load(*typed, "loader.batch_size=4" if task == "clm" else "seed=0").loader(workers=1)
    list(loader)
    write(Path("a/0.parquet").absolute(), {"text": pa.array([added], pa.list_(pa.int64())), "label": [0]})
    assert all(batch["valid"].all() for _ in range(4) for batch in loader)
    assert len(loader.bad_rows) == 2 + (added is None)
