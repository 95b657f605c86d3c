"""Measures one loader on one case, in this process, which may be of the loader's own environment.

python -m benchmarks.measure convert|time MODULE CASE
"""

import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from itertools import islice

import psutil

from benchmarks.commands import answer
from benchmarks.workloads import EPOCHS_TIMED_APART, Case

_WARM_UP_SECONDS = 1.5  # in which whatever a loader made before its first batch is used up
_AT_ONCE_SECONDS = 0.002  # a batch that comes sooner than this after the one before was made ahead
_FIRST_EPOCH_SECONDS = 15  # the most; a loader that needs longer is timed within its first epoch both times


def check(case, batch):
    """Every loader must hand over whole batches of the same size."""
    size, rows = case.workload.size, case.rank_batch_size
    shapes = {"image": [(rows, size, size, 3), (rows, 3, size, size)], "input_ids": [(rows, size)]}
    name = "input_ids" if case.workload.kind == "tokens" else "image"
    assert tuple(batch[name].shape) in shapes[name], f"{name} has the shape {batch[name].shape}"


def time_first_epoch(case, batches):
    """Samples per second from the first batch to the epoch's last, less those that were ready with the first."""
    began = previous = time.perf_counter()
    count = 0
    for _ in islice(batches, case.workload.rows // case.batch_size - 1):
        now = time.perf_counter()
        count += count > 0 or now > previous + _AT_ONCE_SECONDS
        previous = now
        if now > began + _FIRST_EPOCH_SECONDS:
            break
    return count * case.rank_batch_size / (previous - began)


def consume(case, meeting, rank, batches):
    """A rank's side. Returns its samples per second in the first epoch and later, and its first batch's time of day."""
    use = lambda batch: None  # noqa: E731
    if case.model or case.workload.normalised:
        from benchmarks.trainer import Trainer

        use = Trainer(case, rank, meeting)
    batches = iter(batches)
    batch, first_at = next(batches), time.time()
    check(case, batch)
    use(batch)
    first_epoch_rate = time_first_epoch(case, batches) if case.name in EPOCHS_TIMED_APART else 0
    warm, began, count = time.perf_counter() + _WARM_UP_SECONDS, None, 0
    for batch in batches:
        use(batch)
        now = time.perf_counter()
        if began:
            count += 1
        elif now > warm:
            began = now
        is_over = bool(count) and now > began + case.seconds
        if use.all_agree(is_over) if case.model else is_over:
            return first_epoch_rate, count * case.rank_batch_size / (now - began), first_at
    raise RuntimeError("The loader ran out of epochs.")


def _rank(module, case, consume, rank):
    return consume(rank, import_module(module).batches(case, rank))


def in_processes(module, case, consume):
    if case.ranks == 1:
        return [_rank(module.__name__, case, consume, 0)]
    pool = ProcessPoolExecutor(case.ranks, multiprocessing.get_context("fork"))
    return list(pool.map(partial(_rank, module.__name__, case, consume), range(case.ranks)))


def main(action, name, fields):
    module, case = import_module(f"benchmarks.loaders.{name}"), Case(**json.loads(fields))
    if action == "convert":
        began = time.perf_counter()
        module.convert(case)
        answer({"conversion_seconds": time.perf_counter() - began})
        return
    with tempfile.TemporaryDirectory() as folder:
        run_ranks = getattr(module, "run_ranks", partial(in_processes, module))
        first_epoch_rates, rates, firsts = zip(
            *run_ranks(case, partial(consume, case, f"file://{folder}/meeting")), strict=True
        )
    result = {"samples_per_second": sum(rates), "first_batch_seconds": max(firsts) - psutil.Process().create_time()}
    answer(result | ({"first_epoch_per_second": sum(first_epoch_rates)} if any(first_epoch_rates) else {}))


if __name__ == "__main__":
    from benchmarks import measure

    measure.main(*sys.argv[1:])
