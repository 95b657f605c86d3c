"""Makes orders of made-up tables, and lists their rows."""

import numpy as np

from headrace.order.arrangement import Arrangement
from headrace.order.base import RowGroups
from headrace.order.batcher import Batcher
from headrace.order.lanes import Lanes
from headrace.order.shuffled import Share, Shuffled


def arrangement(group_rows, strata=None, *, batch_size=8, weights=None, lanes=1, shuffle=True, **changes):
    rows = np.array(group_rows)
    table = RowGroups(rows, rows * 100, np.zeros(len(rows), int) if strata is None else np.array(strata))
    options = {"seed": 0, "enabled": shuffle, "window_bytes": 2**60, "window_rows": None} | changes
    shuffled = Shuffled(share=Share.of(table), **options)
    return Arrangement(shuffled=shuffled, batch_size=batch_size, weights=weights, lanes=lanes)


def make_batcher(group_rows, strata=None, *, drop_last=False, **changes):
    table = arrangement(group_rows, strata, **changes)
    lanes = table.rows()
    order = Lanes(lanes, batch_size=table.batch_size, drop_last=drop_last) if len(lanes) > 1 else lanes[0]
    return Batcher(order, table.batch_size, drop_last)


def rows_of(batcher, step, rank=0, world_size=1, steps=1):
    epoch, positions = batcher.positions(step=step, steps=steps, rank=rank, world_size=world_size)
    return batcher.order.picks(epoch, positions).row_ids.tolist() if len(positions) else []


def epoch_of(batcher, epoch=0):
    return rows_of(batcher, epoch * batcher.steps_per_epoch, steps=batcher.steps_per_epoch)


def groups_of(order, row_ids):
    return set((np.searchsorted(order.table.starts, row_ids, side="right") - 1).tolist())
