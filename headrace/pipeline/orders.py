"""Nests the orders that the settings ask for, from the innermost to the outermost:

shuffle, weights and packing, for each table and lane → a mixture of sources, for each lane → lanes → buckets
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from headrace.config.pipeline_settings import PipelineSettings
from headrace.lake.index import Index
from headrace.order.arrangement import Arrangement
from headrace.order.base import Order, Progress
from headrace.order.batcher import Batcher, count_steps
from headrace.order.bucketed import Bucketed
from headrace.order.combined import Chain
from headrace.order.interleave import Interleave
from headrace.order.lanes import FEWEST_LANE_SAMPLES, Lanes
from headrace.order.mixture import Mixture
from headrace.order.uneven_lanes import UnevenLanes
from headrace.pipeline.phase import Phase
from headrace.pipeline.table_orders import TableOrders, arrangement, check_lanes
from headrace.tables.indexed import source_of


def training_batcher(settings: PipelineSettings, each: TableOrders, phase: Phase, step: int) -> Batcher:
    """The batcher of a phase, without the rows that are left out at `step`."""
    batch_size, drop_last, kind = settings.loader.batch_size, settings.loader.drop_last, Lanes
    check_lanes(batch_size, settings.shuffle.lanes)
    if settings.data.sources:
        lanes = _mixtures(settings, each, phase, step)
    elif phase.is_rest:
        lanes, kind = [each.rest("", n, lane.owed[0], step) for n, lane in enumerate(phase.starts[""])], UnevenLanes
    else:
        lanes = each.whole([""], step)[""]
    order = lanes[0] if len(lanes) == 1 else kind(lanes, batch_size=batch_size, drop_last=drop_last)
    if any(table.task.is_bucketed for table in each.tables.values()):
        order = Bucketed(order=order, batch_size=batch_size, seed=settings.seed if order.is_shuffled else None)
    return Batcher(order, batch_size, drop_last, phase.first_epoch, phase.first_step)


def validation_batcher(settings: PipelineSettings, each: TableOrders, step: int) -> Batcher:
    """Validation reads one source after another, in order, and keeps its last partial batch."""
    orders = [order for (order,) in each.whole(list(each.tables), step).values()]
    return Batcher(orders[0] if len(orders) == 1 else Chain(orders), settings.loader.batch_size, drop_last=False)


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
    whole, versions = each.whole(list(phase.rows.sources), step), versions_by_source(settings, phase)
    sizes = {name: round(sum(order.own_samples for order in whole[name])) for name in sources}
    weights = [source.schedule or {0: sizes[name]} for name, source in sources.items()]
    samples = round(phase.share_left * sum(sizes.values()))
    steps = count_steps(samples, batch_size=batch_size, drop_last=settings.loader.drop_last)

    def mixture(lane: int) -> Order:
        starts, orders = [phase.starts[name][lane] if name in phase.starts else Progress() for name in sources], []
        for keys, start in zip(versions.values(), starts, strict=True):
            orders += [each.rest(version_in(own.epoch, start, keys), lane, own, step) for own in start.owed]
            orders += [whole[key][lane] for key in keys]
        return Mixture(
            orders,
            starts=starts,
            interleave=Interleave(weights, batch_size // lanes, lane, lanes),
            steps_per_epoch=steps if phase.is_rest else max(1, steps),
            first_step=phase.first_step,
            first_epoch=phase.first_epoch,
        )

    return list(map(mixture, range(lanes)))
