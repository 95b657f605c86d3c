"""Fetches the next batch and copies it to a GPU, while the model works on the current one."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from headrace import forks
from headrace.background import awaited_at_exit
from headrace.batching.values import each_leaf
from headrace.loader.device import Tensors
from headrace.samples.base import Batch

_MOST_QUEUED_STEPS = 4  # a loop that never waits for its GPU would otherwise fill it with batches
_BY_ROWS, _BY_COLUMNS = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: _BY_ROWS,
    torch.sparse_bsr: _BY_ROWS,
    torch.sparse_csc: _BY_COLUMNS,
    torch.sparse_bsc: _BY_COLUMNS,
}
# Torch keeps freed memory for the stream that allocated it, so a new stream for each loop would hold ever more.
_idle_streams: defaultdict[torch.device, list[Any]] = defaultdict(list)


def converted(
    batches: Iterable[Batch], convert: Callable[[Batch], Tensors], device: torch.device, *, ahead: bool
) -> Iterator[Tensors]:
    """Yields what `convert` makes of each batch.

    With `ahead`, a thread fetches, pins and copies the next batch on a side stream, while the caller uses the current
    one. That pays only on a GPU.
    """
    if not ahead:
        yield from map(convert, batches)
        return
    source, device_module, side_stream = iter(batches), torch.get_device_module(device), _side_stream(device)
    queued: deque[Any] = deque()  # for each step that was handed over, an event at its start

    def fetch() -> Tensors | None:
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # a new thread would pin memory through a context on GPU 0
        batch = next(source, None)
        if len(queued) == _MOST_QUEUED_STEPS:
            queued.popleft().synchronize()
        with forks.working(), device_module.stream(side_stream):
            return None if batch is None else convert(batch)

    upcoming = awaited_at_exit(fetch)
    try:
        while (tensors := upcoming.result()) is not None:
            main_stream = device_module.current_stream(device)
            main_stream.wait_stream(side_stream)
            if device.type == "cuda":
                each_leaf(partial(_record, main_stream), tensors)
                queued.append(main_stream.record_event(torch.cuda.Event(blocking=True)))
            upcoming = awaited_at_exit(fetch)
            yield tensors
    finally:
        upcoming.add_done_callback(lambda _: _idle_streams[device].append(side_stream))


def _side_stream(device: torch.device) -> Any:
    """One that no other loop is using."""
    try:
        return _idle_streams[device].pop()
    except IndexError:
        return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


def _record(stream: Any, value: Any) -> None:
    """Or the side stream might reuse a tensor's memory while the model reads it."""
    if torch.is_tensor(value) and value.is_cuda:
        for part in [getattr(value, name)() for name in _SPARSE_PARTS.get(value.layout, ())] or [value]:
            part.record_stream(stream)
