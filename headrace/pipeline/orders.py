"""Nests the orders that the settings ask for, from the innermost to the outermost:

shuffle, weights and packing, for each table and lane → a mixture of sources, for each lane → lanes → sorting by length

With buckets, each has all of that to itself, and they take turns.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

from headrace.config.pipeline_settings import PipelineSettings
from headrace.lake.index import Index
from headrace.order.arrangement import Arrangement
from headrace.order.base import Order, Progress
from headrace.order.batcher import Batcher, count_steps
from headrace.order.buckets import BucketBatcher, Buckets
from headrace.order.by_length import ByLength
from headrace.order.combined import Chain
from headrace.order.interleave import Interleave
from headrace.order.lanes import FEWEST_LANE_SAMPLES, Lanes
from headrace.order.mixture import Mixture
from headrace.order.turns import MixtureInTurns, Turns
from headrace.order.uneven_lanes import UnevenLanes
from headrace.pipeline.phase import Phase
from headrace.pipeline.table_orders import TableOrders, arrangement, check_lanes
from headrace.tables.indexed import source_of


def training_batcher(settings: PipelineSettings, each: TableOrders, phase: Phase, step: int) -> Batcher:
    """The batcher of a phase, without the rows that are left out at `step`."""
    sizes, drop_last, count = _batch_sizes(settings, each), settings.loader.drop_last, settings.shuffle.lanes
    for size in sizes:
        check_lanes(size, count, "buckets.batch_size" if settings.buckets.batch_size else "loader.batch_size")
    if settings.data.sources:
        lanes = (_mixtures_in_turns if each.has_buckets else _mixtures)(settings, each, phase, step)
    elif phase.is_rest:
        lanes = [each.rest("", n, lane.owed[0], step) for n, lane in enumerate(phase.starts[""])]
    else:
        lanes = each.whole([""], step)[""]
    seed, orders = settings.seed if settings.shuffle.enabled else None, []
    for number, size in enumerate(sizes):
        own = lanes[number * count : (number + 1) * count]
        is_uneven = (phase.is_rest and not settings.data.sources) or (
            each.has_buckets and _differ(own, size, drop_last)
        )
        kind = UnevenLanes if is_uneven else Lanes
        order = own[0] if count == 1 else kind(own, batch_size=size, drop_last=drop_last)
        if any(table.task.is_bucketed for table in each.tables.values()):
            sorts_tail = not (drop_last or settings.text.bucket)  # whose released batches leave it as it is drawn
            order = ByLength(order=order, batch_size=size, seed=seed, sorts_tail=sorts_tail)
        orders.append(order)
    if not each.has_buckets:
        return Batcher(orders[0], sizes[0], drop_last, phase.first_epoch, phase.first_step)
    start = {"first_epoch": phase.first_epoch, "first_step": phase.first_step}
    return BucketBatcher.of(Buckets(orders, batch_sizes=sizes, drop_last=drop_last, seed=seed, **start))


def _differ(lanes: Sequence[Order], batch_size: int, drop_last: bool) -> bool:
    """Whether a bucket's lanes are so unequal that fillers would not do for the shorter ones."""
    samples = [lane.num_samples for lane in lanes]
    most_fillers = 1 if drop_last else max(batch_size // len(lanes), FEWEST_LANE_SAMPLES)
    return not min(samples) or max(samples) - min(samples) > most_fillers


def validation_batcher(settings: PipelineSettings, each: TableOrders, step: int) -> Batcher:
    """Validation reads one source after another, in order, and keeps its last partial batch."""
    by_bucket = zip(*each.whole(list(each.tables), step).values(), strict=True)
    orders, sizes = [own[0] if len(own) == 1 else Chain(own) for own in by_bucket], _batch_sizes(settings, each)
    if not each.has_buckets:
        return Batcher(orders[0], sizes[0], drop_last=False)
    return BucketBatcher.of(Buckets(orders, batch_sizes=sizes, drop_last=False, seed=None))


def _batch_sizes(settings: PipelineSettings, each: TableOrders) -> Sequence[int]:
    """That of each bucket, or the only one."""
    count = settings.buckets.count if each.has_buckets else 1
    return settings.buckets.batch_size or [settings.loader.batch_size] * count


def estimated_arrangement(settings: PipelineSettings, index: Index) -> Arrangement:
    """That of a training table as far as its rows tell, which is enough to judge its shuffle."""
    rows = arrangement(settings, index, training=True)
    fewest = FEWEST_LANE_SAMPLES if settings.data.is_a_source else 1
    return replace(rows, lanes=1) if index.num_rows < fewest * rows.lanes else rows


def versions_by_source(settings: PipelineSettings, phase: Phase) -> dict[str, list[str]]:
    """The keys of each source's tables, from the oldest version to the newest. A lone table is the source ""."""
    versions: dict[str, list[str]] = {}
    for key in phase.rows.sources:
        versions.setdefault(source_of(key, settings.data.sources), []).append(key)
    return versions or {"": [""]}


def version_in(epoch: int, start: Progress, versions: Sequence[str]) -> str:
    """The key of the table that a source reads in one of its own epochs."""
    return versions[bisect_right(start.first_epochs, epoch) - 1]


def _mixtures(settings: PipelineSettings, each: TableOrders, phase: Phase, step: int) -> Sequence[Order]:
    """Mixes the sources in each lane, by weight or else by size. An epoch has as many samples as they have together."""
    sources, batch_size, lanes = settings.data.sources, settings.loader.batch_size, settings.shuffle.lanes
    whole = each.whole(list(phase.rows.sources), step)
    sizes = {name: round(sum(order.own_samples for order in whole[name])) for name in sources}
    weights = [source.schedule or {0: sizes[name]} for name, source in sources.items()]
    samples = round(phase.share_left * sum(sizes.values()))
    steps = count_steps(samples, batch_size=batch_size, drop_last=settings.loader.drop_last)
    return [
        Mixture(
            orders,
            starts=starts,
            interleave=Interleave(weights, batch_size // lanes, lane, lanes),
            steps_per_epoch=steps if phase.is_rest else max(1, steps),
            first_step=phase.first_step,
            first_epoch=phase.first_epoch,
        )
        for lane, (orders, starts) in enumerate(_sources_by_lane(settings, each, phase, step))
    ]


def _mixtures_in_turns(settings: PipelineSettings, each: TableOrders, phase: Phase, step: int) -> Sequence[Order]:
    """Mixes the sources in each lane of each bucket, so that all rows of a source come equally often."""
    sources, whole = settings.data.sources, each.whole(list(phase.rows.sources), step)
    sizes = {name: sum(order.num_samples for order in whole[name]) for name in sources}
    weights = {name: Fraction(own.weight_at(phase.first_step, default=sizes[name])) for name, own in sources.items()}
    passes = {name: weights[name] / sum(weights.values()) * sum(sizes.values()) / sizes[name] for name in sources}
    is_by_size = not (settings.data.refresh or any(own.schedule for own in sources.values()))
    mixtures = []
    for lane, (orders, starts) in enumerate(_sources_by_lane(settings, each, phase, step)):
        if phase.is_rest and is_by_size:
            due = [Fraction(_left_of_epoch(each, phase, name, lane, step)) for name in sources]
        else:
            due = [Fraction(phase.share_left) * passes[name] * whole[name][lane].num_samples for name in sources]
        samples = max(round(sum(due)), int(any(due) and not phase.is_rest))
        own = {"steps_per_epoch": samples, "first_epoch": phase.first_epoch}
        mixtures.append(MixtureInTurns(orders, starts=starts, interleave=Turns(due), **own))
    return mixtures


def _left_of_epoch(each: TableOrders, phase: Phase, name: str, lane: int, step: int) -> int:
    """The rows that a lane has yet to give of a source, if each comes once in an epoch."""
    starts = phase.starts.get(name, [])
    if any(own.owed or own.epoch > phase.first_epoch for own in starts):
        return sum(each.rest(name, lane, owed, step).num_samples for owed in starts[lane].owed)
    return each.whole([name], step)[name][lane].num_samples


def _sources_by_lane(
    settings: PipelineSettings, each: TableOrders, phase: Phase, step: int
) -> Iterator[tuple[list[Order], list[Progress]]]:
    """Yields the `orders` and the `starts` of each lane's mixture."""
    whole, versions = each.whole(list(phase.rows.sources), step), versions_by_source(settings, phase)
    for lane in range(len(next(iter(whole.values())))):
        starts = [phase.starts[name][lane] if name in phase.starts else Progress() for name in settings.data.sources]
        orders: list[Order] = []
        for keys, start in zip(versions.values(), starts, strict=True):
            orders += [each.rest(version_in(own.epoch, start, keys), lane, own, step) for own in start.owed]
            orders += [whole[key][lane] for key in keys]
        yield orders, starts
