"""Opens a user's feed, on as many phases as its steps lie in."""

from dataclasses import replace
from typing import Any

from headrace.batching.bad_rows import BadRowLog
from headrace.batching.cursor import Cursor
from headrace.batching.engine import Feed
from headrace.batching.phased_feed import PhasedFeed
from headrace.engine import make_engine
from headrace.errors import HeadraceError

Pipeline = Any  # whose module imports this one


def open_feed(pipe: Pipeline, world_size: int, start_step: int, stop_step: int | None) -> Feed:
    """See `Pipeline.feed`."""
    pipe = pipe.ready_for(start_step)
    pipe.check_world_size(world_size)  # before the engine starts
    end = pipe.first_step_of(pipe.epochs)
    end = end if stop_step is None else min(end, stop_step)
    if pipe.refreshes and end > (known := pipe.first_step_of(pipe.epoch_of(start_step) + 1)):
        raise HeadraceError(
            f"A feed's steps are fixed when it opens, but under data.refresh those from {known} on depend on files "
            "that are chosen later. Open a feed for each epoch, on pipe.at_epoch(epoch) and with a stop_step, or "
            "use pipe.loader()."
        )
    bad_row_log, cursor = BadRowLog(pipe.settings.data.max_bad_rows), Cursor(pipe.pins(), start_step)
    engine, parts = (
        make_engine(pipe.settings, pipe.storage),
        [(pipe, pipe.step_range(start_step=start_step, stop_step=end))],
    )
    while (step := parts[-1][1].stop_step) < end:
        parts.append((own := pipe.at_step(step), own.step_range(start_step=step, stop_step=end)))
    for own, _ in parts:
        own.check_code()
    first = parts[0][1]
    if len(parts) == 1:
        return engine.open_feed(pipe.splits, first, world_size=world_size, bad_row_log=bad_row_log, cursor=cursor)
    feed_of = engine.one_at_a_time([(own.split, steps) for own, steps in parts], world_size, bad_row_log)
    first_steps = [steps.start_step for _, steps in parts]
    return PhasedFeed(
        first_steps, feed_of, step_range=replace(first, stop_step=end), world_size=world_size, cursor=cursor
    )
