"""Headrace with its default settings, through `pipe.loader`. Its images are uint8, as those of the peers are."""

from benchmarks.loaders.common import epochs
from benchmarks.loaders.headrace import pipeline


def batches(case, rank):
    return epochs(pipeline(case).loader(normalize=False, rank=rank, world_size=case.ranks))
