"""How the real rows of a global batch lie on the ranks, and how to gather results for those rows alone."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather, gather_object, honor_type

from headrace.batching.values import each_leaf, updated


class Shares(NamedTuple):
    """How many rows, or labels, each data-parallel rank has of one batch, and which of those ranks this is."""

    counts: list[int]
    rank: int

    @property
    def own(self) -> int:
        return self.counts[self.rank]

    @property
    def weight(self) -> float:
        """What this rank's mean must be multiplied by, for the mean of all ranks to be that of all rows."""
        return self.own * len(self.counts) / max(1, sum(self.counts))

    @property
    def are_even(self) -> bool:
        return min(self.counts) == max(self.counts) > 0


class RowList(list[Any]):
    """A list that has an entry for each row, as a detector's labels do. Any other list is a structure of tensors."""


@dataclass(frozen=True)
class Ranks:
    """The processes of a Trainer. Each run of `replicas` neighbours is one data-parallel rank, as in Accelerate."""

    accelerator: Any
    process: int
    processes: int
    replicas: int

    @property
    def rank(self) -> int:
        return self.process // self.replicas

    @property
    def size(self) -> int:
        return self.processes // self.replicas

    def shares(self, counts: list[int]) -> list[Shares]:
        """Exchanges this rank's count for each of some batches. All processes must call it together."""
        by_rank = [counts]
        if self.size > 1 and counts:
            own = torch.tensor([counts], device=self.accelerator.device)
            by_rank = gather(own)[:: self.replicas].tolist()
        return [Shares(list(column), self.rank) for column in zip(*by_rank, strict=True)]

    def gather(self, value: Any, use_gather_object: bool = False, *, shares: Shares, once: bool = False) -> Any:
        """Joins the values of the processes that have real rows. With `once`, one replica speaks for all."""
        processes = range(0, self.processes, self.replicas if once else 1)
        senders = [process for process in processes if shares.counts[process // self.replicas]]
        return self._gathered(RowList(value) if use_gather_object else value, senders or [0])

    def _gathered(self, value: Any, senders: list[int]) -> Any:
        if isinstance(value, RowList) or (isinstance(value, list) and not _holds_tensors(value)):
            return self._gathered_lists(list(value), senders)
        if isinstance(value, list | tuple):
            return honor_type(value, (self._gathered(item, senders) for item in value))
        if isinstance(value, Mapping):
            return updated(value, {name: self._gathered(item, senders) for name, item in value.items()})
        if self.processes == 1 or not torch.is_tensor(value):
            return value
        value = torch.atleast_1d(value)
        lengths = gather(torch.tensor([len(value)], device=value.device)).tolist()
        filling = value.new_zeros((max(lengths) - len(value), *value.shape[1:]))  # all must send as many rows
        parts = gather(torch.cat([value, filling])).unflatten(0, (self.processes, max(lengths)))
        return torch.cat([parts[process, : lengths[process]] for process in senders])

    def _gathered_lists(self, items: list[Any], senders: list[int]) -> list[Any]:
        if self.processes == 1:
            return items
        parts = gather_object([_moved(items, "cpu")])
        return _moved([item for process in senders for item in parts[process]], self.accelerator.device)

    def gathering_real_rows(self, shares: Shares) -> AbstractContextManager[None]:
        """Makes the accelerator's gathers right for one batch, since a subclass may call them in any of its steps.

        Left alone, they would count a stand-in, and would hang or fail on ranks with unequal numbers of rows.
        """
        if shares.are_even:
            return nullcontext()
        real_rows = partial(self.gather, shares=shares)
        return replaced(self.accelerator, gather=real_rows, gather_for_metrics=real_rows)


def _holds_tensors(value: Any) -> bool:
    leaves: list[Any] = []
    each_leaf(leaves.append, value)
    return any(map(torch.is_tensor, leaves))


def _moved(value: Any, device: torch.device | str) -> Any:
    return each_leaf(lambda leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf, value)


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes of one object for a while. A method that is set so comes before those of all its classes."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
