"""The order of each table in each lane: of its whole epochs, and of the rest of one that began in an earlier phase."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.lake.weights import with_weights
from headrace.order.arrangement import Arrangement
from headrace.order.base import Order, RowGroups
from headrace.order.bucket_rows import in_buckets
from headrace.order.draws import derive
from headrace.order.lanes import FEWEST_LANE_SAMPLES, EveryNth
from headrace.order.left_out import LeftOut
from headrace.order.owed import Owed
from headrace.order.packed import CountLengths, JoinedDocuments
from headrace.order.remainder import Remainder
from headrace.order.renumbered import Renumbered, kept_lengths
from headrace.order.repacked import Repacked
from headrace.order.shuffled import Share, Shuffled
from headrace.pipeline.counting import LengthCounter, length_counter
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
    buckets: np.ndarray | None = None  # that of each row, if there are any
    bucket_tasks: Sequence[Samples] = ()  # one for each bucket, if they have image sizes of their own


def row_groups(indexes: Sequence[Index]) -> RowGroups:
    return RowGroups(*(np.concatenate([own.column(name) for own in indexes]) for name in ("rows", "bytes", "stratum")))


def _seed(settings: PipelineSettings) -> int:
    """Sources of one size must not share their order and their draws."""
    data = settings.data
    return int(derive(settings.seed, data.setting("seed"))[0]) >> 1 if data.is_a_source else settings.seed


def check_lanes(batch_size: int, lanes: int, setting: str = "loader.batch_size") -> None:
    if batch_size % lanes:
        raise HeadraceError(f"{setting}={batch_size} does not divide into shuffle.lanes={lanes}.")


def arrangement(settings: PipelineSettings, index: Index, *, training: bool, share: Share | None = None) -> Arrangement:
    """How one table's rows are drawn. `share` says where they lie in a split that has other tables too."""
    shuffle, batch_size = settings.shuffle, settings.loader.batch_size
    share, lanes = share or Share.of(row_groups([index])), shuffle.lanes if training else 1
    if not settings.buckets.batch_size:
        check_lanes(batch_size, lanes)
    shuffled = Shuffled(
        share=share,
        seed=_seed(settings),
        enabled=training and shuffle.enabled,
        window_bytes=shuffle.window_bytes,
        window_rows=shuffle.window_rows,
        first_row_id=int(share.first_row_ids[0]),
        same_keys_every_epoch=not training,
    )
    return Arrangement(shuffled=shuffled, batch_size=batch_size, weights=index.weights, lanes=lanes)


class TableOrders:
    """Makes the orders of a split's tables, and keeps them, since the phases of a plan mostly need the same."""

    def __init__(self, storage: Storage, tables: Mapping[str, Table], *, training: bool) -> None:
        self.tables, self._storage, self._training = tables, storage, training
        self._first, self._groups = next(iter(tables.values())), row_groups([own.index for own in tables.values()])
        edges = pairwise(accumulate((table.index.groups.num_rows for table in tables.values()), initial=0))
        self._numbers = {key: range(*own) for key, own in zip(tables, edges, strict=True)}  # of its row groups
        self.width = self._first.settings.text.max_length if self._first.task.packs_rows else 0
        self.has_buckets = self._first.buckets is not None
        self._made: dict[tuple[str, int, int], Sequence[Order]] = {}

    def left_out(self, key: str) -> LeftOut:
        """A table's rows that are left out at any step, by their ids in the split."""
        return self.tables[key].index.left_out.shifted(int(self._groups.starts[self._numbers[key].start]))

    def whole(self, keys: Sequence[str], step: int, width: int | None = None) -> dict[str, Sequence[Order]]:
        """Each table's order in each lane, without the rows that are left out at a step.

        With buckets, it has the lanes of the first bucket, then those of the second, and so on.
        """
        is_new, width = width is None, self.width if width is None else width
        names = {key: (key, len(self.tables[key].index.left_out.at(step)), width) for key in keys}
        if missing := [key for key in keys if names[key] not in self._made]:
            made = self._make(missing, step, width, checks=is_new)
            self._made |= {names[key]: lanes for key, lanes in made.items()}
        return {key: self._made[names[key]] for key in keys}

    def rest(self, key: str, lane: int, owed: Owed, step: int) -> Order:
        """What one lane of a table owes of an epoch, without the rows that are left out at a step."""
        table, begun = self.tables[key], self.whole([key], owed.begun, owed.width)[key][lane]
        left_out, shuffle = self.left_out(key), table.settings.shuffle
        if owed.repacking:
            is_shuffled = shuffle.enabled and (table.task.keeps_rows_whole or shuffle.sequences)
            begun = Repacked(
                order=begun,
                owed=owed,
                width=self.width,
                left_out=left_out,
                step=step,
                keeps_rows_whole=table.task.keeps_rows_whole,
                seed=int(derive(_seed(table.settings), "lane", lane)[0]) >> 1 if is_shuffled else None,
            ).measured(self.read_lengths)
        has_lost_rows = len(left_out.at(step)) > len(left_out.at(owed.begun))
        return Remainder.of(begun, owed, left_out.at(step) if has_lost_rows and not self.width else LeftOut())

    def read_lengths(self, groups: np.ndarray) -> np.ndarray:
        """The `ReadLengths` of this process, which has no row store."""
        by_group = dict(self._counter(groups))
        return np.concatenate([by_group[group] for group in groups.tolist()])

    @cached_property
    def _counter(self) -> LengthCounter:
        index = Index.joined({key: own.index for key, own in self.tables.items()})
        return length_counter(self._first.settings, self._storage, index)

    def _make(self, keys: list[str], step: int, width: int, *, checks: bool) -> dict[str, Sequence[Order]]:
        left_out = {key: self.left_out(key).at(step) for key in keys}
        emptied = [key for key in keys if len(left_out[key]) == self.tables[key].index.num_rows]
        arranged = {key: self._arranged(key, step) for key in keys if key not in emptied}
        orders = {key: self._emptied(key, width) for key in emptied}
        needed = np.concatenate([np.empty(0, np.int64), *(rows.shuffled.groups for rows in arranged.values())])
        with self._counter.one_pass(needed) if width else nullcontext() as count:
            wholes = {
                key: self._in_lanes(key, replace(rows, lanes=1), count, left_out[key], width)[0]
                for key, rows in arranged.items()
            }
        for key, rows in arranged.items():
            table, whole = self.tables[key], wholes[key]
            if width and checks and not table.is_outgoing:
                _check_packing(self._storage, table, whole, training=self._training)
            if table.buckets is not None:
                gone = table.index.left_out.at(step)
                buckets = table.buckets[~gone.has(np.arange(len(table.buckets)))] if gone else table.buckets
                lanes: Sequence[Order] = in_buckets(rows, buckets, table.settings.buckets.count)
            elif rows.lanes == 1:
                lanes = [whole]
            elif table.settings.data.is_a_source and whole.num_samples < FEWEST_LANE_SAMPLES * rows.lanes:
                lanes = [EveryNth([whole], lane=lane, count=rows.lanes) for lane in range(rows.lanes)]
            elif whole.num_samples < rows.lanes:
                raise HeadraceError(
                    f"shuffle.lanes={rows.lanes} is more than the table's {whole.num_samples} sample(s)."
                )
            else:
                lanes = self._in_lanes(key, rows, self._counter if width else None, left_out[key], width)
            orders[key] = [Renumbered(lane, self._groups, left_out[key]) for lane in lanes] if left_out[key] else lanes
        return orders

    def _arranged(self, key: str, step: int) -> Arrangement:
        """Its row ids count only the rows that are not left out."""
        table, numbers, groups = self.tables[key], self._numbers[key], self._groups
        index = table.index.narrowed(step)
        gone = index.vacuumed.intersection(index.column("file").tolist()) if index.vacuumed else set()
        if gone and (self.width or index.weighting or table.buckets is not None):
            needed = "lengths" if self.width else "weights" if index.weighting else "buckets"
            raise HeadraceError(
                f"{index.files[min(gone)].path} is missing from {table.settings.data.setting('path')}. Its rows are "
                f"left out, but the epoch under way began with them, and its order depends on their "
                f"{needed}. Restore the file until that epoch ends, or start a new run."
            )
        if index is not table.index:
            groups = replace(groups, rows=groups.rows.copy())
            groups.rows[numbers] = table.index.rows_without(table.index.left_out.at(step))
        index = with_weights(self._storage, index.as_stored)
        return arrangement(table.settings, index, training=self._training, share=Share.of(groups, numbers))

    def _emptied(self, key: str, width: int) -> Sequence[Order]:
        """The order of an outgoing version or of some validation rows, when all of those are left out."""
        table = self.tables[key]
        if self._training and not table.is_outgoing:
            raise HeadraceError(f"No row is left of those that this run began with in {table.index.root}.")
        lanes = self.whole([key], -1, width)[key]
        return [Remainder.of(lane, Owed(0, -1, width, lane.num_samples), LeftOut()) for lane in lanes]

    def _in_lanes(
        self, key: str, rows: Arrangement, count: CountLengths | None, left_out: LeftOut, width: int
    ) -> Sequence[Order]:
        if not count:
            return rows.rows()

        def count_kept(groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
            return ((group, kept_lengths(self._groups, left_out, group, own)) for group, own in count(groups))

        table, counted = self.tables[key], count_kept if left_out else count
        if table.task.keeps_rows_whole:
            return rows.whole_examples(counted, width=width)
        shuffle = table.settings.shuffle.sequences
        return [JoinedDocuments.of(lane, counted, width=width, shuffle=shuffle) for lane in rows.rows(counted)]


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
