"""Builds a ticket's batches. The same code runs in the actors and, for `pipe.batch`, in the caller's process."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from headrace.batching.bad_rows import BadRowRecord
from headrace.batching.batch_mix import partners_of
from headrace.batching.crash_isolation import CRASHES, EveryRowCrashes, make_isolated
from headrace.batching.padding import blank_row, grown, overwrite_row, rows_to_keep, with_rows
from headrace.batching.sequences import make_sequences
from headrace.batching.split import Split
from headrace.errors import HeadraceError
from headrace.lake.row_lengths import LENGTHS
from headrace.order.access_order import AccessOrder
from headrace.order.base import Picks
from headrace.order.draws import Keys, derive
from headrace.order.tickets import Ticket
from headrace.samples.base import Batch, Made, RowFailure, widened
from headrace.samples.global_random import seeded
from headrace.samples.packed import PackedSamples
from headrace.samples.rows import Fetch, Rows, gather
from headrace.samples.stage_clock import timing


class BuiltBatch(NamedTuple):
    """One rank's batch of one step."""

    batch: Batch
    bad_rows: list[BadRowRecord]  # those met in building it; they count towards the cap once it is consumed


class _MadeRows(NamedTuple):
    rows: Rows
    keys: Keys
    made: Made


class _Samples(NamedTuple):
    rows: Rows
    keys: Keys
    arrays: Batch
    bad_rows: dict[int, list[BadRowRecord]]  # those that were met at each place


class _BadRun(NamedTuple):
    """Consecutive positions of an epoch that hold bad rows, and the good row after them, which replaces each."""

    split: int
    epoch: int
    positions: range
    substitute: _MadeRows


class _Visit:
    """The visit of the ticket that is being built, under which lengths are fetched."""

    number = 0


def _read_lengths(fetch: Fetch, number: int, split: Split, visit: _Visit, groups: np.ndarray) -> np.ndarray:
    wanted = {(number, group): np.arange(split.plan.group_rows[group]) for group in groups.tolist()}
    with timing("store"):
        return np.concatenate([table[LENGTHS].to_numpy() for table, _ in fetch(wanted, visit.number, LENGTHS)])


class BatchBuilder:
    """Turns tickets into batches: picks the rows, gets them through `fetch`, and has the task make the samples."""

    def __init__(self, splits: Sequence[Split], fetch: Fetch) -> None:
        self._splits, self._fetch = splits, fetch
        self._access_order = AccessOrder([split.plan for split in splits])
        self._visit = _Visit()
        self._plans = [
            split.plan.reading_lengths(partial(_read_lengths, fetch, number, split, self._visit))
            for number, split in enumerate(splits)
        ]
        self._last_bad_run: _BadRun | None = None

    def build(self, ticket: Ticket, world_size: int, *, isolate_crashes: bool = False) -> list[BuiltBatch]:
        """Builds a batch for each of the ticket's steps.

        A bad row is replaced in training, and becomes padding in validation. If `isolate_crashes` is set, the rows are
        first tried in a child process, and one that kills it is a bad row.
        """
        split = self._splits[ticket.split]
        epoch, positions = split.plan.positions(
            step=ticket.step, steps=ticket.steps, rank=ticket.rank, world_size=world_size
        )
        size = split.plan.rank_batch_size(world_size)
        if any(table.lengths for table in split.index.tables):
            self._visit.number = self._access_order.visit_at(split=ticket.split, step=ticket.step)
        try:
            if split.plan.sequence_length:
                return self._build_packed(ticket, size, epoch, positions)
            return self._build(ticket, size, epoch, positions, isolate_crashes)
        except MemoryError:
            raise HeadraceError(
                f"Memory ran out in building step {ticket.step}. Lower data.max_pixels, loader.actors or "
                "cache.memory_bytes, or allow the process more."
            ) from None

    def _build_packed(self, ticket: Ticket, size: int, epoch: int, positions: np.ndarray) -> list[BuiltBatch]:
        split, plan = self._splits[ticket.split], self._plans[ticket.split]
        assert isinstance(split.samples, PackedSamples)
        arrays, bad_pieces = make_sequences(
            split.samples,
            plan.pieces(epoch, positions) if len(positions) else [],
            lambda wanted: gather(self._access_order, self._fetch, split=ticket.split, epoch=epoch, picks=wanted),
            count=ticket.steps * size,
            width=plan.sequence_length,
        )
        bad_rows_by_step: list[list[BadRowRecord]] = [[] for _ in range(ticket.steps)]
        for sequence, row_id, reason in bad_pieces:
            bad_rows_by_step[sequence // size].append(split.bad_row(row_id, reason))
        keys = derive(split.seed, "sequence", epoch if split.training else 0, np.resize(positions, ticket.steps * size))
        return _finished(split, arrays, keys, [{}] * ticket.steps, bad_rows_by_step)

    def _build(
        self, ticket: Ticket, size: int, epoch: int, positions: np.ndarray, isolate_crashes: bool
    ) -> list[BuiltBatch]:
        split = self._splits[ticket.split]
        make = partial(self._samples_at, ticket.split, epoch, isolate_crashes=isolate_crashes)
        rows, keys, arrays, bad_rows = make(positions)
        bad_rows_by_step: list[list[BadRowRecord]] = [[] for _ in range(ticket.steps)]
        for place, own in bad_rows.items():
            bad_rows_by_step[place // size] += own
        if split.mix:
            # A rank of an odd size makes for itself the partners that its neighbours have. Those count any bad rows.
            own_positions = positions if len(positions) else np.array([split.plan.num_samples - 1])
            partners = partners_of(own_positions, split.plan.num_samples)
            is_missing = ~np.isin(partners, own_positions)
            others = make(partners[is_missing]).arrays if is_missing.any() else {}
            places = np.where(
                is_missing, len(keys) + np.cumsum(is_missing) - 1, np.searchsorted(own_positions, partners)
            )
            arrays |= split.mix(arrays, epoch, own_positions, places, others)
        if padding_rows := ticket.steps * size - len(positions):
            keys = np.resize(keys, ticket.steps * size)
            arrays = {
                name: grown(array[: len(positions)], (ticket.steps * size, *array.shape[1:]), name, split.padding)
                for name, array in arrays.items()
            }
        batches = split.kept.batches(rows, size=size, steps=ticket.steps, padding_rows=padding_rows)
        return _finished(split, arrays, keys, batches, bad_rows_by_step)

    def _samples_at(self, split_number: int, epoch: int, positions: np.ndarray, *, isolate_crashes: bool) -> _Samples:
        """Makes the samples at these positions, with each bad row replaced or blank."""
        split, plan = self._splits[split_number], self._plans[split_number]
        # A rank with nothing but padding still needs the arrays' types, so it makes the last row and drops it.
        only_padding = len(positions) == 0
        picks = plan.picks(epoch, np.array([plan.num_samples - 1]) if only_padding else positions)
        try:
            rows, keys, (arrays, bad) = self._make(split_number, epoch, picks, isolate_crashes)
        except EveryRowCrashes:
            last = plan.num_samples - 1 if only_padding else int(positions[-1])
            rows, keys, (arrays, bad) = self._all_bad(split_number, epoch, picks, last)

        if (is_filler := plan.is_filler(positions)) is not None:
            for place in np.flatnonzero(is_filler).tolist():
                bad.pop(place, None)
                overwrite_row(arrays, place, blank_row(arrays, split.padding | {"valid": False}), split.padding)
        bad_rows: dict[int, list[BadRowRecord]] = {}
        substitutes: dict[int, Rows] = {}
        is_past_cap = False  # training will then end at that row, so later ones need no substitute
        for place in () if only_padding else sorted(bad):
            bad_rows[place] = own = [split.bad_row(int(arrays["row_id"][place]), bad[place])]
            substitute = None
            if split.training and not is_past_cap:
                substitute = self._substitute(split_number, epoch, int(positions[place]), own, isolate_crashes)
                is_past_cap = substitute is None
            if substitute:
                substitutes[place], keys[place], sample = substitute.rows, substitute.keys[0], substitute.made.arrays
            else:
                sample = blank_row(arrays, split.samples.padding) | {"valid": np.zeros(1, bool)}
            overwrite_row(arrays, place, sample, split.padding)
        return _Samples(rows.replaced(substitutes), keys, arrays, bad_rows)

    def _make(self, split_number: int, epoch: int, picks: Sequence[Picks], isolate_crashes: bool) -> _MadeRows:
        """Makes the task's arrays for the picked rows, and adds `row_id` and `valid`."""
        split = self._splits[split_number]
        row_ids, keys = np.concatenate([pick.row_ids for pick in picks]), np.concatenate([pick.keys for pick in picks])
        rows = gather(self._access_order, self._fetch, split=split_number, epoch=epoch, picks=picks)
        try:
            if isolate_crashes:
                made = make_isolated(split.samples, rows, keys, allowed=split.max_bad_rows)
            else:
                made = split.samples.make(rows, keys)
        except RowFailure as error:
            raise error.located(split.index, row_ids) from error
        arrays = {"row_id": row_ids, "valid": np.ones(len(row_ids), bool), **made.arrays}
        return _MadeRows(rows, keys, Made(arrays, made.bad))

    def _substitute(
        self, split_number: int, epoch: int, position: int, bad_rows: list[BadRowRecord], isolate_crashes: bool
    ) -> _MadeRows | None:
        """Makes the next good row of the window, to replace the bad row at `position`, which is `bad_rows[0]`.

        If the next `max_bad_rows` rows are bad too, it appends them to `bad_rows` and returns None. They then break the
        cap when the batch is consumed.
        """
        split, run = self._splits[split_number], self._last_bad_run
        if run and (run.split, run.epoch) == (split_number, epoch) and position in run.positions:
            return run.substitute
        candidate, skipped = self._next_good(split_number, epoch, position, isolate_crashes)
        if candidate:
            end = min(position + 1 + len(skipped), split.plan.end_of_run(epoch, position))
            self._last_bad_run = _BadRun(split_number, epoch, range(position, end), candidate)
            return candidate
        if len(skipped) < split.max_bad_rows:
            first = bad_rows[0]
            raise HeadraceError(
                f"Bad row {first.row} of {first.file}: {first.reason}. Its whole window is bad, so "
                "data.max_bad_rows has nothing to replace it with. Mend or filter those rows, or raise the window."
            )
        bad_rows += skipped
        return None

    def _next_good(
        self, split_number: int, epoch: int, position: int, isolate_crashes: bool
    ) -> tuple[_MadeRows | None, list[BadRowRecord]]:
        """Tries up to `max_bad_rows` of the rows after a position. Returns the first good one, and those before it."""
        split, skipped = self._splits[split_number], list[BadRowRecord]()
        for pick in islice(self._plans[split_number].following(epoch, position), split.max_bad_rows):
            try:
                candidate = self._make(split_number, epoch, [pick], isolate_crashes)
                if not (bad := candidate.made.bad):
                    return candidate, skipped
            except EveryRowCrashes:
                bad = {0: CRASHES}
            skipped.append(split.bad_row(int(pick.row_ids[0]), bad[0]))
        return None, skipped

    def _all_bad(self, split_number: int, epoch: int, picks: Sequence[Picks], last_position: int) -> _MadeRows:
        """As `_make`, for rows that all crash it. A good row after them lends the arrays their types and shapes."""
        row_ids, keys = np.concatenate([pick.row_ids for pick in picks]), np.concatenate([pick.keys for pick in picks])
        good, _ = self._next_good(split_number, epoch, last_position, True)
        if good is None:
            raise RowFailure(0, "Making a sample", CRASHES).located(self._splits[split_number].index, row_ids)
        rows = gather(self._access_order, self._fetch, split=split_number, epoch=epoch, picks=picks)
        arrays = {name: np.repeat(array, len(keys), axis=0) for name, array in good.made.arrays.items()}
        return _MadeRows(rows, keys, Made(arrays | {"row_id": row_ids}, dict.fromkeys(range(len(keys)), CRASHES)))


def _finished(
    split: Split, arrays: Batch, keys: Keys, kept_by_step: list[Batch], bad_rows_by_step: list[list[BadRowRecord]]
) -> list[BuiltBatch]:
    """Cuts a ticket's arrays into its steps' batches, and has the task and `batch_steps` finish each."""
    size, built = len(keys) // len(kept_by_step), []
    sources = split.sources_of(arrays["row_id"]) if split.index.sources else None
    for n, (kept, bad_rows) in enumerate(zip(kept_by_step, bad_rows_by_step, strict=True)):
        own: slice | np.ndarray = slice(n * size, (n + 1) * size)
        made = {name: array[own] for name, array in arrays.items()}
        batch = {"row_id": made["row_id"], "valid": made["valid"], **kept, **made}
        if not split.pads and (rows := rows_to_keep(batch, training=split.training)) is not None:
            batch, own = with_rows(batch, rows), n * size + rows
        with seeded(int(derive(keys[own][:1], "collate")[0])) if split.has_user_collate else nullcontext():
            batch = split.samples.collate(batch)
        if sources is not None:
            batch["source"] = sources[own]
        if split.batch_steps:
            batch = split.batch_steps(widened(batch, split.samples.narrow), keys[own])
            if not split.pads and (rows := rows_to_keep(batch, training=split.training)) is not None:
                batch = with_rows(batch, rows)  # a step has cleared `valid`
        built.append(BuiltBatch(batch, bad_rows))
    return built
