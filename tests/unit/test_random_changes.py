"""Random changes at random steps, with kills: nothing comes twice or is lost, and every past step can be had again.

HEADRACE_TEST_CHANGES=N tries N more seeds.
"""

import json
import os
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, WriterProperties, write_deltalake

import headrace
from tests.support.loaders import arrays
from tests.support.tables import write

TASKS = {
    "rows": ["task=text"],
    "buckets": ["task=text", "text.bucket=true"],
    "documents": ["task=clm"],
    "examples": ["task=sft"],
}
SOURCE_TOKENS, SHARDS = 10_000, 24


class Run:
    """The settings of a run and the rows that it wants. No token occurs twice, so each tells its source and row."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.kind = list(TASKS)[seed % len(TASKS)]
        self.is_mixed, self.is_weighted, self.is_delta, self.refreshes, self.has_snapshot = (
            rng.random() < chance for chance in (0.4, 0.25, 0.3, 0.2, 0.15)
        )
        self.shuffle = {
            "enabled": rng.random() < 0.85,
            "lanes": rng.choice([1, 1, 2, 4]),
            "window_rows": rng.choice([20, 50, 1000]),
        }
        self.rows = [self._write(source, rows) for source, rows in enumerate([150, 110, rng.choice([14, 70])])]
        self.weights = {0: 2, 1: 1} if self.is_mixed else {0: 1}
        self.batch_size, self.max_length, self.shards, self.deleted = 4, 16, set(), set()
        self.is_spread = self.has_snapshot and rng.random() < 0.5

    def _write(self, source, count):
        rng = np.random.default_rng(self.rng.randrange(2**32))
        lengths = rng.integers(2, 13, count) * (1 + 4 * (self.kind == "documents") * (rng.random(count) < 0.2))
        texts = np.split(2 + source * SOURCE_TOKENS + np.arange(lengths.sum()), np.cumsum(lengths)[:-1])
        shards = np.arange(count) * SHARDS // count if source % 2 else rng.integers(SHARDS, size=count)
        rows = [
            {"text": ids, "prompt": ids[:1], "response": ids[1:], "label": n % 2, "shard": shard, "id": ids[0]}
            | {"weight": int(rng.choice([1, 3]))}
            for n, (ids, shard) in enumerate(zip((ids.tolist() for ids in texts), shards.tolist(), strict=True))
        ]
        for part, table in enumerate(map(pa.Table.from_pylist, (rows[: count // 2], rows[count // 2 :]))):
            if self.is_delta:
                small_groups = WriterProperties(max_row_group_size=6)
                write_deltalake(f"source{source}", table, mode="append", writer_properties=small_groups)
            else:
                write(Path(f"source{source}/{part}.parquet").absolute(), table.to_pydict(), 6)
        return rows

    def load(self):
        tables = [f"data.sources.s{n}={{path: source{n}, weight: {weight}}}" for n, weight in self.weights.items()]
        return headrace.load(
            *TASKS[self.kind],
            *(tables if self.is_mixed else ["data.path=source0"]),
            f"sampling.weight={'weight' if self.is_weighted else 'null'}",
            f"data.filter={' AND '.join(f'shard != {shard}' for shard in sorted(self.shards)) or 'null'}",
            engine="local",
            data={"refresh": self.refreshes},
            snapshot={"enabled": self.has_snapshot, "spread": self.is_spread},
            shuffle=self.shuffle,
            text={"vocab_size": 3 * SOURCE_TOKENS, "pad_id": 0, "max_length": self.max_length},
            loader={"batch_size": self.batch_size, "drop_last": False},
        )

    def change(self):
        """Makes some changes, and returns whether they need to be accepted."""
        rng, kinds = (
            self.rng,
            self.rng.sample(["batch", "length", "filter", "sources", "delete"], self.rng.randint(1, 2)),
        )
        if "batch" in kinds:
            self.batch_size = rng.choice([4, 8, 12])
        if "length" in kinds and not (self.has_snapshot and self.kind in ("rows", "buckets")):
            self.max_length = rng.choice([12, 16, 20, 32] if self.kind == "examples" else [5, 8, 16, 20, 32])
        if "filter" in kinds and len(self.shards) < 6:
            self.shards.add(rng.randrange(SHARDS))
        if "sources" in kinds and self.is_mixed:
            self.weights = {source: rng.randint(1, 3) for source in rng.sample(range(3), rng.randint(2, 3))}
        if "delete" in kinds and self.is_delta:
            source = rng.choice(list(self.weights))
            self.deleted.add(row_id := rng.choice(self.rows[source])["id"])
            DeltaTable(f"source{source}").delete(f"id = {row_id}")
        return kinds != ["delete"]

    def wanted(self, source):
        rows = [row for row in self.rows[source] if row["shard"] not in self.shards and row["id"] not in self.deleted]
        return set(self.tokens([row["text"] for row in rows]))

    def tokens(self, samples):
        """A row that is not packed may be cut short, so its first token stands for it."""
        is_packed = self.kind in ("documents", "examples")
        return Counter(token for ids in samples if ids for token in (ids if is_packed else ids[:1]))


def samples_of(*batches):
    """Each sample's tokens, since ranks may pad to different lengths."""
    pairs = (pair for batch in batches for pair in zip(batch["input_ids"], batch["valid"], strict=True))
    return [ids[ids > 0].tolist() if valid else None for ids, valid in pairs]


def at_any_world_size(pipe, step):
    world_size = (1, 2, 4)[step % 3]
    return samples_of(*(pipe.batch(step, rank, world_size) for rank in range(world_size)))


def check_lone_table(run, pipe, steps, wanted, unchanged):
    for epoch in range(pipe.epoch_of(len(steps))):
        first, end = pipe.first_step_of(epoch), pipe.first_step_of(epoch + 1)
        seen = run.tokens([sample for samples in steps[first:end] for sample in samples])
        # Rows that are left out just after its last step may have been all that the epoch had left.
        still_wanted = wanted[min(end, len(steps) - 1)]
        if not run.is_weighted:
            assert set(seen.values()) == {1} and seen.keys() >= still_wanted
        elif not epoch:
            assert seen <= unchanged and all(seen[token] == unchanged[token] for token in still_wanted)


def check_sources(run, steps):
    """Each source goes through its own epochs. So does each of its lanes, which may differ in length."""
    seen, wanted = Counter(), [run.wanted(source) for source in run.weights]
    for samples in steps:
        seen += run.tokens(samples)
        for counts in ([seen[token] for token in tokens] for tokens in wanted):
            assert max(counts) - min(counts) <= (1 if run.shuffle["lanes"] == 1 else 3)


def check_cache_advice(pipe, step):
    """The row groups of a step are among those that the order tells a cache of, and it is never late for them."""
    split = pipe.at_step(step).split
    order, (epoch, number), size = split.order, split.batcher.place_of(step), split.batcher.batch_size
    groups = set((order.table.starts.searchsorted(pipe.rows(step), "right") - 1).tolist())
    assert groups <= set(order.groups_between(epoch, number * size, min((number + 1) * size, order.num_samples)))
    for group in groups:
        for position in (0, number * size):
            assert order.next_use(group, epoch, position) < (epoch, (number + 1) * size)


QUICK, SLOW, SEEDS = 1, 5, 32 + int(os.environ.get("HEADRACE_TEST_CHANGES", 0))
MARKS = [()] * QUICK + [pytest.mark.slow] * (SLOW - QUICK) + [pytest.mark.release] * (SEEDS - SLOW)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=marks) for seed, marks in enumerate(MARKS)])
def test_random_changes_at_random_steps(seed, jobs_here):
    run = Run(seed)
    pipe, rng, steps, wanted = run.load(), run.rng, [], []
    for _ in range(4 if seed < SLOW else 10):
        if not steps:
            unchanged = run.tokens(samples_of(*map(pipe.batch, range(pipe.steps_per_epoch))))
        still_wanted = set().union(*map(run.wanted, run.weights))
        for step in range(len(steps), len(steps) + rng.choice([0, 1, 1, 2, 3, 9])):
            steps.append(at_any_world_size(pipe := pipe.ready_for(step), step))
            wanted.append(still_wanted)
            assert len(steps[-1]) == run.batch_size and run.tokens(steps[-1]).keys() <= still_wanted
        state = json.loads(json.dumps(pipe.pins() | {"step": len(steps)}))  # and here it is killed
        needs_accepting = run.change()
        pipe = run.load().restored(state, accept_changes=needs_accepting)

    loader = run.load().loader(workers=1, pad=True)
    loader.load_state_dict(pipe.pins() | {"step": len(steps)})
    for _ in range(2):
        steps += [samples_of(arrays(batch)) for batch in loader]
    wanted += [set().union(*map(run.wanted, run.weights))] * (len(steps) - len(wanted))
    loader.close()
    assert all(run.tokens(samples).keys() <= own for samples, own in zip(steps, wanted, strict=True))

    replayed = run.load().restored(json.loads(json.dumps(loader.state_dict())))
    for step, samples in enumerate(steps):
        assert samples_of(replayed.batch(step)) == samples
        check_cache_advice(replayed, step)
    if not run.is_mixed:
        check_lone_table(run, replayed, steps, wanted, unchanged)
    elif not run.is_weighted:
        check_sources(run, steps)
