"""The order in which a stream visits windows, which tells a cache what is needed when."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from headrace.order.batcher import Batcher

GroupKey = tuple[int, int]  # split, row group


class AccessOrder:
    """Numbers the windows of a run as *visits*: each epoch's training windows, then its validation windows.

    `batchers` has one for each split, and a `split` is an index into it.
    """

    def __init__(self, batchers: Sequence[Batcher]) -> None:
        self.batchers, self.orders = batchers, [batcher.order for batcher in batchers]
        *self._offsets, self.visits_per_epoch = accumulate((order.num_windows for order in self.orders), initial=0)

    def visit(self, *, split: int, epoch: int, window: int) -> int:
        return epoch * self.visits_per_epoch + self._offsets[split] + window

    def visit_at(self, *, split: int, step: int) -> int:
        """The visit that holds a step's first row."""
        epoch, step_in_epoch = self.batchers[split].place_of(step)
        window = self.orders[split].window_at(epoch, step_in_epoch * self.batchers[split].batch_size)
        return self.visit(split=split, epoch=epoch, window=window)

    def groups(self, visit: int) -> list[GroupKey]:
        """The row groups that a visit needs, in table order."""
        epoch, visit_in_epoch = divmod(visit, self.visits_per_epoch)
        split = bisect_right(self._offsets, visit_in_epoch) - 1
        groups = self.orders[split].window_groups(epoch, visit_in_epoch - self._offsets[split])
        return [(split, group) for group in groups.tolist()]

    def next_visit(self, key: GroupKey, now: int) -> int:
        """The first visit, from visit `now` on, that needs this row group."""
        (split, group), (epoch, visit_in_epoch) = key, divmod(now, self.visits_per_epoch)
        order, window = self.orders[split], max(0, visit_in_epoch - self._offsets[split])
        if window >= order.num_windows:
            epoch, window = epoch + 1, 0
        epoch, position = order.next_use(group, epoch, int(order.window_starts(epoch)[window]))
        return max(now, self.visit(split=split, epoch=epoch, window=order.window_at(epoch, position)))
