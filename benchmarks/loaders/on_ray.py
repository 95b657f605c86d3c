"""Ranks for the loaders that run on Ray."""

import ray


def run_ranks(consume, streams):
    """A single rank is this process. `streams` has a function for each rank, which gives its batches."""
    if len(streams) == 1:
        return [consume(0, streams[0]())]
    task = ray.remote(num_cpus=0)(lambda rank, stream: consume(rank, stream()))
    return ray.get([task.remote(rank, stream) for rank, stream in enumerate(streams)])
