"""Makes a ticket's samples where each is one row, and replaces the bad ones."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from headrace.batching.bad_rows import BadRowRecord
from headrace.batching.batch_mix import partners_of
from headrace.batching.crash_isolation import CRASHES, EveryRowCrashes, make_isolated
from headrace.batching.padding import blank_row, grown, overwrite_row
from headrace.batching.ticket_samples import SampleMaker, TicketSamples
from headrace.errors import HeadraceError
from headrace.order.base import Picks
from headrace.order.draws import Keys
from headrace.samples.base import Batch, Made, RowFailure
from headrace.samples.rows import Rows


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

    epoch: int
    positions: range
    substitute: _MadeRows


class RowSamples(SampleMaker):
    _last_bad_run: _BadRun | None = None

    def make(self, epoch: int, positions: np.ndarray, *, steps: int, size: int, isolate_crashes: bool) -> TicketSamples:
        split = self._split
        rows, keys, arrays, bad_rows = self._samples_at(epoch, positions, isolate_crashes)
        bad_rows_by_step: list[list[BadRowRecord]] = [[] for _ in range(steps)]
        for place, own in bad_rows.items():
            bad_rows_by_step[place // size] += own
        if split.mix:
            # Mixup pairs neighbouring samples. If a pair spans two ranks, each rank also builds the other's sample.
            own_positions = positions if len(positions) else np.array([self._order.num_samples - 1])
            partners = partners_of(own_positions, self._order.num_samples)
            is_missing = ~np.isin(partners, own_positions)
            others = self._samples_at(epoch, partners[is_missing], isolate_crashes).arrays if is_missing.any() else {}
            places = np.where(
                is_missing, len(keys) + np.cumsum(is_missing) - 1, np.searchsorted(own_positions, partners)
            )
            arrays |= split.mix(arrays, epoch, own_positions, places, others)
        if padding_rows := steps * size - len(positions):
            keys = np.resize(keys, steps * size)
            arrays = {
                name: grown(array[: len(positions)], (steps * size, *array.shape[1:]), name, split.padding)
                for name, array in arrays.items()
            }
        kept = split.kept.batches(rows, size=size, steps=steps, padding_rows=padding_rows)
        return TicketSamples(arrays, keys, kept, bad_rows_by_step)

    def _samples_at(self, epoch: int, positions: np.ndarray, isolate_crashes: bool) -> _Samples:
        """Makes the samples at these positions, with each bad row replaced or blank."""
        split, order = self._split, self._order
        # A rank with nothing but padding still needs the arrays' types, so it makes the last row and drops it.
        only_padding = len(positions) == 0
        made_at = np.array([order.num_samples - 1]) if only_padding else positions
        picks = order.picks(epoch, made_at)
        try:
            rows, keys, (arrays, bad) = self._make(epoch, made_at, picks, isolate_crashes)
        except EveryRowCrashes:
            rows, keys, (arrays, bad) = self._all_bad(epoch, made_at, picks)

        if (is_filler := order.is_filler(positions)) is not None:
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
                substitute = self._substitute(epoch, int(positions[place]), own, isolate_crashes)
                is_past_cap = substitute is None
            if substitute:
                substitutes[place], keys[place], sample = substitute.rows, substitute.keys[0], substitute.made.arrays
            else:
                sample = blank_row(arrays, split.samples.padding) | {"valid": np.zeros(1, bool)}
            overwrite_row(arrays, place, sample, split.padding)
        return _Samples(rows.replaced(substitutes), keys, arrays, bad_rows)

    def _make(self, epoch: int, positions: np.ndarray, picks: Picks, isolate_crashes: bool) -> _MadeRows:
        """Makes the task's arrays for the rows that were picked for these positions, and adds `row_id` and `valid`."""
        split, (row_ids, keys) = self._split, picks
        rows = self._gather(row_ids, positions, epoch=epoch)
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
        self, epoch: int, position: int, bad_rows: list[BadRowRecord], isolate_crashes: bool
    ) -> _MadeRows | None:
        """Makes the next good row of the window, to replace the bad row at `position`, which is `bad_rows[0]`.

        If the next `max_bad_rows` rows are bad too, it appends them to `bad_rows` and returns None. They then break the
        cap when the batch is consumed.
        """
        if (run := self._last_bad_run) and run.epoch == epoch and position in run.positions:
            return run.substitute
        candidate, skipped = self._next_good(epoch, position, isolate_crashes)
        if candidate:
            end = min(position + 1 + len(skipped), self._order.end_of_run(epoch, position))
            self._last_bad_run = _BadRun(epoch, range(position, end), candidate)
            return candidate
        if len(skipped) < self._split.max_bad_rows:
            first = bad_rows[0]
            raise HeadraceError(
                f"Bad row {first.row} of {first.file}: {first.reason}. Its whole window is bad, so "
                "data.max_bad_rows has nothing to replace it with. Mend or filter those rows, or raise the window."
            )
        bad_rows += skipped
        return None

    def _next_good(
        self, epoch: int, position: int, isolate_crashes: bool
    ) -> tuple[_MadeRows | None, list[BadRowRecord]]:
        """Tries up to `max_bad_rows` of the rows after a position. Returns the first good one, and those before it."""
        skipped = list[BadRowRecord]()
        for pick in islice(self._order.following(epoch, position), self._split.max_bad_rows):
            try:
                candidate = self._make(epoch, np.array([position]), pick, isolate_crashes)
                if not (bad := candidate.made.bad):
                    return candidate, skipped
            except EveryRowCrashes:
                bad = {0: CRASHES}
            skipped.append(self._split.bad_row(int(pick.row_ids[0]), bad[0]))
        return None, skipped

    def _all_bad(self, epoch: int, positions: np.ndarray, picks: Picks) -> _MadeRows:
        """As `_make`, for rows that all crash it. A good row after them lends the arrays their types and shapes."""
        (row_ids, keys), (good, _) = picks, self._next_good(epoch, int(positions[-1]), True)
        if good is None:
            raise RowFailure(0, "Making a sample", CRASHES).located(self._split.index, row_ids)
        rows = self._gather(row_ids, positions, epoch=epoch)
        arrays = {name: np.repeat(array, len(keys), axis=0) for name, array in good.made.arrays.items()}
        return _MadeRows(rows, keys, Made(arrays | {"row_id": row_ids}, dict.fromkeys(range(len(keys)), CRASHES)))
