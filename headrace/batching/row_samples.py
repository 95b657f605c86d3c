"""Makes a ticket's samples where each is one row, and replaces the bad ones."""

import copy
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from headrace.batching.bad_rows import BadRowRecord
from headrace.batching.crash_isolation import CRASHES, EveryRowCrashes, make_isolated
from headrace.batching.padding import blank_row, grown, overwrite_row
from headrace.batching.ticket_samples import SampleMaker, TicketSamples
from headrace.errors import HeadraceError
from headrace.order.base import Picks
from headrace.order.draws import Keys, derive
from headrace.samples.base import Batch, RowFailure
from headrace.samples.rows import Rows


class _Samples(NamedTuple):
    rows: Rows
    keys: Keys
    arrays: Batch
    bad: dict[int, str]  # as in `Made`


class _BadRun(NamedTuple):
    """Consecutive positions of an epoch that hold bad rows, and the good row after them, which replaces each."""

    epoch: int
    positions: range
    substitute: _Samples


class RowSamples(SampleMaker):
    _last_bad_run: _BadRun | None = None
    _first_good: tuple[int | None, Batch] | None = None  # with its epoch, if it is a bucket's

    def make(self, epoch: int, positions: np.ndarray, *, steps: int, size: int, isolate_crashes: bool) -> TicketSamples:
        split, samples_at = self._split, partial(self._samples_at, epoch, isolate_crashes=isolate_crashes)
        # A rank with nothing but padding still needs the arrays' types, so it makes the last row and drops it.
        made_at = positions if len(positions) else np.array([self._order.num_samples - 1])
        (rows, keys, arrays, _), bad_rows = samples_at(made_at, mends=len(positions) > 0)
        bad_rows_by_step: list[list[BadRowRecord]] = [[] for _ in range(steps)]
        for place, own in bad_rows.items():
            bad_rows_by_step[place // size] += own
        if split.mix:
            arrays |= split.mix(arrays, epoch, made_at, self._order.num_samples, lambda at: samples_at(at)[0].arrays)
        if padding_rows := steps * size - len(positions):
            keys = np.resize(keys, steps * size)
            arrays = {
                name: grown(array[: len(positions)], (steps * size, *array.shape[1:]), name, split.padding)
                for name, array in arrays.items()
            }
        if split.sample_map and not split.maps_single_rows:
            repeated = rows.take(np.arange(len(keys)) % len(rows))
            if repeated.samples is not None:  # `map` may change them in place
                repeated.samples[len(rows) :] = list(map(copy.deepcopy, repeated.samples[len(rows) :]))
            arrays = self._mapped_whole(split.sample_map, arrays, repeated, keys)
        kept = [Batch() for _ in range(steps)]
        if not split.sample_map:
            kept = split.kept.batches(rows, size=size, steps=steps, padding_rows=padding_rows)
        stand_in = partial(self._stand_in, epoch, made_at[-1:], isolate_crashes)
        return TicketSamples(arrays, keys, kept, bad_rows_by_step, stand_in)

    def _stand_in(self, epoch: int, position: np.ndarray, isolate_crashes: bool) -> Batch:
        """The split's first good row, as a batch of one. It is the same on every rank, whatever the step.

        A bucket's samples may have a shape of their own, so for those it is the bucket's last good row of the epoch.
        """
        split, own_epoch = self._split, None if self._split.bucket is None else epoch
        if self._first_good and self._first_good[0] == own_epoch:
            return self._first_good[1]
        row_ids = split.first_row_ids(count := split.max_bad_rows + 2)
        if split.bucket is not None:
            last = np.arange(max(0, self._order.num_samples - count), self._order.num_samples)
            row_ids = self._order.picks(epoch, last).row_ids[::-1].tolist() + row_ids
        for row_id in row_ids:
            try:
                pick = Picks(np.array([row_id]), derive("probe"))
                rows, _, arrays, bad = self._make(epoch, position, pick, isolate_crashes)
            except EveryRowCrashes:
                bad = {0: CRASHES}
            if not bad:
                kept = {} if split.sample_map else split.kept.batches(rows, size=1, steps=1)[0]
                mixed = {"mix_label": arrays["label"]} if split.mix and "label" in arrays else {}
                sample = copy.deepcopy(kept | arrays | mixed)  # out of the memory that workers use again
                self._first_good = own_epoch, sample
                return sample
        file, row = split.index.locate(row_id)
        raise HeadraceError(f"Bad row {row} of {file}: {bad[0]}. So is every row before it; see data.max_bad_rows.")

    def _samples_at(
        self, epoch: int, positions: np.ndarray, *, isolate_crashes: bool, mends: bool = True
    ) -> tuple[_Samples, dict[int, list[BadRowRecord]]]:
        """Makes the samples at these positions, with each bad row replaced or blank, and lists those by place."""
        split, picks = self._split, self._order.picks(epoch, positions)
        try:
            rows, keys, arrays, bad = self._make(epoch, positions, picks, isolate_crashes)
        except EveryRowCrashes:
            rows, keys, arrays, bad = self._all_bad(epoch, positions, picks)
        if (is_filler := self._order.is_filler(positions)) is not None:
            for place in np.flatnonzero(is_filler).tolist():
                bad.pop(place, None)
                blank_row(arrays, place, split.padding)
        bad_rows, substitutes = dict[int, list[BadRowRecord]](), dict[int, Rows]()
        may_substitute = split.training
        for place in sorted(bad) if mends else ():
            bad_rows[place] = own = [split.bad_row(int(arrays["row_id"][place]), bad[place])]
            if may_substitute and (good := self._substitute(epoch, int(positions[place]), own, isolate_crashes)):
                substitutes[place], keys[place] = good.rows, good.keys[0]
                overwrite_row(arrays, place, good.arrays, split.padding)
            else:
                # Training ends at a row that is past the cap, so later ones need none.
                may_substitute &= split.bucket is not None and len(own) == 1
                blank_row(arrays, place, split.samples.padding)
        return _Samples(rows.replaced(substitutes), keys, arrays, {}), bad_rows

    def _make(self, epoch: int, positions: np.ndarray, picks: Picks, isolate_crashes: bool) -> _Samples:
        """Makes the task's arrays for the rows that were picked for these positions, and adds `row_id` and `valid`."""
        split, (row_ids, keys) = self._split, picks
        rows = self._gather(row_ids, positions, epoch=epoch)
        try:
            if isolate_crashes:
                made = make_isolated(split.make_stored, rows, keys, allowed=split.max_bad_rows)
                rows = split.prepared(rows, made.bad)
            else:
                rows = split.prepared(rows)
                made = split.make(rows, keys)
        except RowFailure as error:
            raise error.located(split.index, row_ids) from error
        arrays = {"row_id": row_ids, "valid": np.ones(len(row_ids), bool), **made.arrays}
        return _Samples(rows, keys, arrays, made.bad)

    def _substitute(
        self, epoch: int, position: int, bad_rows: list[BadRowRecord], isolate_crashes: bool
    ) -> _Samples | None:
        """Makes the next good row of the window, to replace the bad row at `position`, which is `bad_rows[0]`.

        If the next `max_bad_rows` rows are bad too, it appends them to `bad_rows` and returns None. They then break the
        cap when the batch is consumed. It returns None too if a bucket has no good row there, as a rare one may not.
        """
        if (run := self._last_bad_run) and run.epoch == epoch and position in run.positions:
            return run.substitute
        candidate, skipped = self._next_good(epoch, position, isolate_crashes)
        if candidate:
            end = min(position + 1 + len(skipped), self._order.end_of_run(epoch, position))
            self._last_bad_run = _BadRun(epoch, range(position, end), candidate)
            return candidate
        if len(skipped) < self._split.max_bad_rows:
            if self._split.bucket is not None:
                return None
            first = bad_rows[0]
            raise HeadraceError(
                f"Bad row {first.row} of {first.file}: {first.reason}. Its whole window is bad, so "
                "data.max_bad_rows has nothing to replace it with. Mend or filter those rows, or raise the window."
            )
        bad_rows += skipped
        return None

    def _next_good(
        self, epoch: int, position: int, isolate_crashes: bool
    ) -> tuple[_Samples | None, list[BadRowRecord]]:
        """Tries up to `max_bad_rows` of the rows after a position. Returns the first good one, and those before it."""
        skipped = list[BadRowRecord]()
        for pick in islice(self._order.following(epoch, position), self._split.max_bad_rows):
            try:
                candidate = self._make(epoch, np.array([position]), pick, isolate_crashes)
                if not (bad := candidate.bad):
                    return candidate, skipped
            except EveryRowCrashes:
                bad = {0: CRASHES}
            skipped.append(self._split.bad_row(int(pick.row_ids[0]), bad[0]))
        return None, skipped

    def _all_bad(self, epoch: int, positions: np.ndarray, picks: Picks) -> _Samples:
        """As `_make`, for rows that all crash it. A good row after them lends the arrays their types and shapes."""
        (row_ids, keys), (good, _) = picks, self._next_good(epoch, int(positions[-1]), True)
        if good is None:
            raise RowFailure(0, "Making a sample", CRASHES).located(self._split.index, row_ids)
        bad = dict.fromkeys(range(len(keys)), CRASHES)
        rows = self._split.prepared(self._gather(row_ids, positions, epoch=epoch), bad)
        arrays = {name: np.repeat(array, len(keys), axis=0) for name, array in good.arrays.items()}
        return _Samples(rows, keys, arrays | {"row_id": row_ids}, bad)
