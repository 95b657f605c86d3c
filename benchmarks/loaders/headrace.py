"""Headrace with its default settings, through `pipe.feed`."""

from functools import partial

from benchmarks.loaders import on_ray
from headrace import load


def pipeline(case):
    epochs = case.workload.epochs * (5 if case.classes else 1)
    folders = [f"snapshot.dir={case.copy}"] if case.copy else []
    return load(*case.headrace_settings(), f"train.epochs={epochs}", *folders)


def convert(case):
    pipeline(case)  # builds the snapshot


def run_ranks(case, consume):
    feed = pipeline(case).feed(case.ranks)
    return on_ray.run_ranks(consume, [partial(feed.batches, rank) for rank in range(case.ranks)])
