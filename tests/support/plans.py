"""Makes plans, and lists their rows."""

import numpy as np

from headrace.order.plan import Plan


def make_plan(group_rows, strata=None, **changes):
    rows = np.array(group_rows)
    defaults = {
        "seed": 0,
        "shuffle": True,
        "window_bytes": 2**60,
        "window_rows": None,
        "batch_size": 8,
        "drop_last": False,
    }
    strata = np.zeros(len(rows), int) if strata is None else np.array(strata)
    return Plan(group_rows=rows, group_bytes=rows * 100, group_strata=strata, **defaults | changes)


def rows_of(plan, step, rank=0, world_size=1, steps=1):
    epoch, positions = plan.positions(step=step, steps=steps, rank=rank, world_size=world_size)
    return [row for pick in plan.picks(epoch, positions) for row in pick.row_ids.tolist()]


def epoch_of(plan, epoch=0):
    return rows_of(plan, epoch * plan.steps_per_epoch, steps=plan.steps_per_epoch)
