"""The order in which a stream visits windows, which tells a cache what is needed when."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from headrace.order.base import BasePlan

GroupKey = tuple[int, int]  # split, row group


class AccessOrder:
    """Numbers the windows of a run as *visits*: each epoch's training windows, then its validation windows.

    `plans` has one plan for each split, and a `split` is an index into it.
    """

    def __init__(self, plans: Sequence[BasePlan]) -> None:
        self.plans = self.orders = plans
        *self._offsets, self.visits_per_epoch = accumulate((plan.num_windows for plan in plans), initial=0)

    def visit(self, *, split: int, epoch: int, window: int) -> int:
        return epoch * self.visits_per_epoch + self._offsets[split] + window

    def visit_at(self, *, split: int, step: int) -> int:
        """The visit that holds a step's first row."""
        plan = self.plans[split]
        epoch, step_in_epoch = plan.place_of(step)
        return self.visit(split=split, epoch=epoch, window=plan.window_at(epoch, step_in_epoch * plan.batch_size))

    def groups(self, visit: int) -> list[GroupKey]:
        """The row groups that a visit needs, in table order."""
        epoch, visit_in_epoch = divmod(visit, self.visits_per_epoch)
        split = bisect_right(self._offsets, visit_in_epoch) - 1
        groups = self.plans[split].window_groups(epoch, visit_in_epoch - self._offsets[split])
        return [(split, group) for group in groups.tolist()]

    def next_visit(self, key: GroupKey, now: int) -> int:
        """The first visit, from visit `now` on, that needs this row group."""
        (split, group), (epoch, visit_in_epoch) = key, divmod(now, self.visits_per_epoch)
        window = max(0, visit_in_epoch - self._offsets[split])
        if window >= self.plans[split].num_windows:
            epoch, window = epoch + 1, 0
        epoch, window = self.plans[split].next_use(group, epoch, window)
        return self.visit(split=split, epoch=epoch, window=window)
