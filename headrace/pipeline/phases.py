"""Works out how a phase begins, from where the one before it stands. Planned and accepted changes both come here.

Each table goes on in the order with which its epoch began, without what has come and what is now left out. A phase
records just that, as `Owed`, and so needs no earlier phase to find its batches.
"""

import json
from dataclasses import replace

import numpy as np

from headrace.batching import batch_mix
from headrace.config.pipeline_settings import PLANNABLE, PipelineSettings
from headrace.errors import HeadraceError
from headrace.order.base import Mark, Progress, with_idle_lanes_settled
from headrace.order.batcher import Batcher
from headrace.order.owed import Owed, Repacking
from headrace.pipeline.opened import Opened, check_steps
from headrace.pipeline.orders import training_batcher, version_in, versions_by_source
from headrace.pipeline.phase import Phase
from headrace.pipeline.table_orders import TableOrders
from headrace.pipeline.timeline import Timeline
from headrace.tables.bucket_keys import has_buckets


def following(opened: Opened, phase: Phase, before: PipelineSettings, now: PipelineSettings, step: int) -> Phase:
    """The phase that takes over at a step from one with the settings `before`. Its own sizes are yet to be found."""
    epochs, steps = divmod(step - phase.first_step, phase.epoch_steps)
    share_left = 1 if epochs else phase.share_left
    (samples, tokens), epoch = phase.totals_before(step), phase.first_epoch + epochs
    begun = Phase(phase.rows, step, epoch, recipe=phase.recipe, samples_before=samples, tokens_before=tokens)
    each = opened.orders(before)
    if not (before.data.sources or steps or share_left < 1):
        return begun
    batcher = training_batcher(before, each, phase, step - 1)
    order, position = batcher.order, steps * batcher.batch_size
    by_lane = order.reading_lengths(each.read_lengths).marks(begun.first_epoch, position, np.empty(0, np.int64))
    by_source = zip(versions_by_source(before, phase).items(), zip(*by_lane, strict=True), strict=True)
    width = opened.orders(now).width
    starts = {name: _starts(each, keys, list(marks), step, width) for (name, keys), marks in by_source}
    if before.data.sources and not each.has_buckets:
        share_left -= position / sum(round(sum(lane.epoch_samples for lane in lanes)) for lanes in starts.values())
    else:
        share_left *= 1 - position / order.num_samples
    return replace(begun, starts=starts, share_left=share_left)


def _starts(each: TableOrders, keys: list[str], marks: list[Mark], step: int, width: int) -> list[Progress]:
    """Where the lanes of one source go on. They divide an epoch among them, so all keep to one that any has begun."""
    if not (is_lone := keys == [""]):
        settled = with_idle_lanes_settled([mark.progress for mark in marks])
        marks = [mark._replace(progress=own) for mark, own in zip(marks, settled, strict=True)]
    unbegun = max(mark.progress.unbegun_epoch(is_under_way=is_lone or len(mark.later) > 0) for mark in marks)

    def repacks(key: str) -> bool:
        left_out = each.tables[key].index.left_out
        return bool(width) and (width != each.width or len(left_out.at(step)) > len(left_out.at(step - 1)))

    def owed(mark: Mark, epoch: int) -> Owed:
        progress, anew = mark.progress, repacks(version_in(epoch, mark.progress, keys))
        whole = next((own for own in progress.owed if own.epoch == epoch), Owed(epoch, step - 1, each.width))
        if epoch == progress.epoch and (is_lone or progress.epoch_samples):
            return mark.order.owed_after(whole, progress.position, mark.later, repacks=anew)
        return whole._replace(repacking=Repacking()) if anew else whole

    return [
        mark.progress._replace(position=0, owed=[owed(mark, epoch) for epoch in range(mark.progress.epoch, unbegun)])
        for mark in marks
    ]


def with_future(timeline: Timeline, opened: Opened, settings: PipelineSettings, new: Phase | None = None) -> Timeline:
    """Adds any `new` phase, and then all that follow by themselves: at planned steps, and after an epoch's rest."""
    phases = [*timeline.phases, *([_measured(opened, settings, new)] if new else [])]
    # The sources' weights decide how many steps each bucket has, so with buckets a new weight begins a phase.
    weights = {name: own.schedule for name, own in settings.data.sources.items()} if has_buckets(settings) else {}
    planned = sorted({step for plan in (*settings.plans.values(), *weights.values()) for step in plan}, reverse=True)
    while True:
        last = phases[-1]
        while planned and planned[-1] <= last.first_step:
            planned.pop()
        if not (steps := planned[-1:] + ([last.first_step + last.epoch_steps] if last.is_rest else [])):
            return replace(timeline, phases=tuple(phases))
        before, now = settings.at(last.first_step), settings.at(step := min(steps))
        changes = _planned_changes(opened, before, now)
        changes += tuple(
            f"data.sources.{name}.weight is now {own[step]:g}" for name, own in weights.items() if step in own
        )
        phase = replace(following(opened, last, before, now, step), changes=changes)
        phases.append(_measured(opened, settings, phase))


def _planned_changes(opened: Opened, before: PipelineSettings, now: PipelineSettings) -> tuple[str, ...]:
    """Says what changes, and raises if the task would not notice."""
    lines = []
    for key in PLANNABLE:
        if (old := before.value_of(key)) != (new := now.value_of(key)):
            if key != "loader.batch_size" and opened.values_of(key, before) == opened.values_of(key, now):
                cause = "no size in the transforms is its first value" if key == "image_size" else "nothing reads it"
                raise HeadraceError(f"The plan of {key} cannot act, since {cause}. Give it one value.")
            lines.append(f"{key} was {json.dumps(old)}, and is now {json.dumps(new)}")
    return tuple(lines)


def _measured(opened: Opened, settings: PipelineSettings, phase: Phase) -> Phase:
    """The phase with its sizes. If the rest of an epoch fills no batch, it is a tail, and the next epoch begins."""
    now = settings.at(phase.first_step)
    batcher: Batcher = training_batcher(now, opened.orders(now), phase, phase.first_step)
    if phase.is_rest and not batcher.steps_per_epoch:
        starts = phase.starts if settings.data.sources else {}
        return _measured(
            opened, settings, replace(phase, first_epoch=phase.first_epoch + 1, starts=starts, share_left=1)
        )
    check_steps(batcher, is_rest=phase.is_rest)
    for own in (batcher.buckets or [batcher]) if now.batch_mix.is_on else ():
        batch_mix.check_batch_size(own.batch_size, "buckets" if now.buckets.batch_size else "loader")
    size, tokens = batcher.mean_batch_size, batcher.order.sequence_length
    phase = replace(phase, buckets=opened.bucket_digests)
    return replace(phase, epoch_steps=batcher.steps_per_epoch, batch_size=size, sample_tokens=tokens)
