"""Nests the orders that the settings ask for, from the innermost to the outermost:

shuffle, weights and packing, for each table and lane → a mixture of sources, for each lane → lanes → buckets
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from headrace.config.pipeline_settings import PipelineSettings
from headrace.engine import local_engine, make_engine
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order.arrangement import Arrangement
from headrace.order.base import Order, Progress, RowGroups
from headrace.order.batcher import Batcher, count_steps
from headrace.order.bucketed import Bucketed
from headrace.order.combined import Chain
from headrace.order.draws import derive
from headrace.order.interleave import Interleave
from headrace.order.lanes import FEWEST_LANE_SAMPLES, EveryNth, Lanes
from headrace.order.mixture import Mixture
from headrace.order.packed import CountLengths, JoinedDocuments
from headrace.order.shuffled import Share, Shuffled
from headrace.pipeline.counting import LengthCounter
from headrace.pipeline.timeline import Phase
from headrace.samples.base import Samples
from headrace.samples.rows import Rows
from headrace.text import cut_rows

log = logging.getLogger("headrace")


@dataclass(frozen=True)
class Table:
    """One split of one table, as it is read."""

    settings: PipelineSettings  # as if it were the only table
    index: Index
    task: Samples
    is_outgoing: bool = False  # whether `data.refresh` has found a newer version of it


def training_batcher(
    settings: PipelineSettings, storage: Storage, tables: Mapping[str, Table], phase: Phase
) -> Batcher:
    batch_size, drop_last = settings.loader.batch_size, settings.loader.drop_last
    each = _orders_by_table(storage, tables, training=True)
    lanes = _mixtures(settings, each, phase) if settings.data.sources else each[""]
    order = lanes[0] if len(lanes) == 1 else Lanes(lanes, batch_size=batch_size, drop_last=drop_last)
    if any(table.task.is_bucketed for table in tables.values()):
        order = Bucketed(order=order, batch_size=batch_size, seed=settings.seed if order.is_shuffled else None)
    return Batcher(order, batch_size, drop_last, phase.first_epoch, phase.first_step)


def validation_batcher(settings: PipelineSettings, storage: Storage, tables: Mapping[str, Table]) -> Batcher:
    """Validation reads one source after another, in order, and keeps its last partial batch."""
    orders = [order for (order,) in _orders_by_table(storage, tables, training=False).values()]
    return Batcher(orders[0] if len(orders) == 1 else Chain(orders), settings.loader.batch_size, drop_last=False)


def row_groups(indexes: Sequence[Index]) -> RowGroups:
    return RowGroups(*(np.concatenate([own.column(name) for own in indexes]) for name in ("rows", "bytes", "stratum")))


def arrangement(settings: PipelineSettings, index: Index, *, training: bool, share: Share | None = None) -> Arrangement:
    """How one table's rows are drawn. `share` says where they lie in a split that has other tables too."""
    data, shuffle, seed, batch_size = settings.data, settings.shuffle, settings.seed, settings.loader.batch_size
    if data.is_a_source:  # so that sources of one size do not share their order and their draws
        seed = int(derive(seed, data.setting("seed"))[0]) >> 1
    share, lanes = share or Share.of(row_groups([index])), shuffle.lanes if training else 1
    if batch_size % lanes:
        raise HeadraceError(f"loader.batch_size={batch_size} does not divide into shuffle.lanes={lanes}.")
    shuffled = Shuffled(
        share=share,
        seed=seed,
        enabled=training and shuffle.enabled,
        window_bytes=shuffle.window_bytes,
        window_rows=shuffle.window_rows,
        first_row_id=int(share.first_row_ids[0]),
        same_keys_every_epoch=not training,
    )
    return Arrangement(shuffled=shuffled, batch_size=batch_size, weights=index.weights, lanes=lanes)


def estimated_arrangement(settings: PipelineSettings, index: Index) -> Arrangement:
    """That of a training table as far as its rows tell, which is enough to judge its shuffle."""
    rows = arrangement(settings, index, training=True)
    fewest = FEWEST_LANE_SAMPLES if settings.data.is_a_source else 1
    return replace(rows, lanes=1) if index.num_rows < fewest * rows.lanes else rows


def _orders_by_table(storage: Storage, tables: Mapping[str, Table], *, training: bool) -> dict[str, Sequence[Order]]:
    """Each table's order in each lane."""
    groups, first, arranged = row_groups([table.index for table in tables.values()]), 0, dict[str, Arrangement]()
    for key, table in tables.items():
        share = Share.of(groups, range(first, first + table.index.groups.num_rows))
        arranged[key] = arrangement(table.settings, table.index, training=training, share=share)
        first += len(share.groups)
    counter, orders = _length_counter(storage, tables), dict[str, Sequence[Order]]()
    with counter.one_pass(np.arange(first)) if counter else nullcontext() as count:
        wholes = {key: _in_lanes(tables[key], replace(rows, lanes=1), count)[0] for key, rows in arranged.items()}
    for key, table in tables.items():
        rows, whole = arranged[key], wholes[key]
        if table.task.packs_rows and not table.is_outgoing:
            _check_packing(storage, table, whole, training=training)
        if rows.lanes == 1:
            orders[key] = [whole]
        elif table.settings.data.is_a_source and whole.num_samples < FEWEST_LANE_SAMPLES * rows.lanes:
            orders[key] = [EveryNth([whole], lane=lane, count=rows.lanes) for lane in range(rows.lanes)]
        elif whole.num_samples < rows.lanes:
            raise HeadraceError(f"shuffle.lanes={rows.lanes} is more than the table's {whole.num_samples} sample(s).")
        else:
            orders[key] = _in_lanes(table, rows, counter)
    return orders


def _length_counter(storage: Storage, tables: Mapping[str, Table]) -> LengthCounter | None:
    """None unless the rows are packed."""
    first = next(iter(tables.values()))
    if not first.task.packs_rows:
        return None
    # A private Ray has only this machine's cores too, and a loader needs none.
    engine = partial(make_engine if first.settings.ray.address else local_engine, first.settings, storage)
    return LengthCounter(engine, Index.joined({key: table.index for key, table in tables.items()}), storage)


def _mixtures(settings: PipelineSettings, each: Mapping[str, Sequence[Order]], phase: Phase) -> list[Order]:
    """Mixes the sources in each lane, by weight or else by size. An epoch has as many samples as they have together."""
    sources, batch_size, lanes = settings.data.sources, settings.loader.batch_size, settings.shuffle.lanes
    sizes = {name: round(sum(order.own_samples for order in each[name])) for name in sources}
    weights = [source.schedule or {0: sizes[name]} for name, source in sources.items()]
    steps = count_steps(sum(sizes.values()), batch_size=batch_size, drop_last=settings.loader.drop_last)
    return [
        Mixture(
            [orders[lane] for orders in each.values()],
            starts=[phase.starts[name][lane] if phase.starts else Progress() for name in sources],
            interleave=Interleave(weights, batch_size // lanes, lane, lanes),
            steps_per_epoch=max(1, steps),
            first_step=phase.first_step,
            first_epoch=phase.first_epoch,
        )
        for lane in range(lanes)
    ]


def _in_lanes(table: Table, rows: Arrangement, count: CountLengths | None) -> Sequence[Order]:
    settings, width = table.settings, table.settings.text.max_length
    if not count:
        return rows.rows()
    if table.task.keeps_rows_whole:
        return rows.whole_examples(count, width=width)
    return [
        JoinedDocuments.of(lane, count, width=width, shuffle=settings.shuffle.sequences) for lane in rows.rows(count)
    ]


def _check_packing(storage: Storage, table: Table, order: Order, *, training: bool) -> None:
    """Tells of examples that fit in no sequence, and raises if the rows give nothing to pack."""
    settings, index, task, totals = table.settings, table.index, table.task, order.packing_totals()
    width, too_long, longest = order.sequence_length, totals["rows_too_long"], totals["longest"]
    if settings.text.is_auto("max_length") and too_long > cut_rows.MOST_SHARE * index.num_rows:
        most = task.vocabulary and task.vocabulary.most_tokens
        raise cut_rows.too_short(width, too_long / index.num_rows, longest, "left out", most)
    if too_long:
        log.warning(
            f"{too_long:,} of {index.num_rows:,} {'training' if training else 'validation'} examples of "
            f"{settings.data.setting('path')} are longer than text.max_length={width}, and are left out. The longest "
            f"has {longest:,} tokens."
        )
    if not order.num_samples:
        raise HeadraceError(f"No row of {index.root} gives a token to pack. Check data.columns and text.max_length.")
    if training and totals["tokens"] + too_long <= index.num_rows:  # as with bad and empty rows
        problem = f"No row of {index.root} gives more than one token"
        first_row = Rows.of(next(Source(index, storage).read_some({0: slice(1)})))
        if reason := task.make(first_row, np.zeros(1, np.uint64)).bad.get(0):
            raise HeadraceError(
                f"The rows of {index.root} seem all to be bad or empty. The first is a bad row: {reason}."
            )
        if task.facts().get("eos_id") is not None:  # which is then that one token
            raise HeadraceError(f"{problem}. Are its texts empty? Check data.columns.")
