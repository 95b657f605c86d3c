"""Makes a ticket's samples where each is a sequence, packed from the pieces that an order names."""

import numpy as np

from headrace.batching.bad_rows import BadRowRecord
from headrace.batching.ticket_samples import SampleMaker, TicketSamples
from headrace.order.base import Pieces
from headrace.order.draws import derive
from headrace.samples import buffers
from headrace.samples.base import Batch, RowFailure, Runs
from headrace.samples.rows import Rows
from headrace.samples.tokenised import IS_EXCERPT


class PackedSequences(SampleMaker):
    def make(self, epoch: int, positions: np.ndarray, *, steps: int, size: int, isolate_crashes: bool) -> TicketSamples:
        """A sequence's `row_id` is that of its first piece. One that no piece reaches is not `valid`."""
        split, count, width = self._split, steps * size, self._order.sequence_length
        flat = {name: buffers.empty((count * width,), np.int32) for name in split.samples.narrow}
        pieces = self._order.pieces(epoch, positions) if len(positions) else Pieces.joined([])
        pieces = Pieces(*np.stack(pieces)[:, np.argsort(pieces.targets, kind="stable")])
        sequences, first_row_ids = pieces.targets // width, np.full(count, -1)
        bad_rows: list[list[BadRowRecord]] = [[] for _ in range(steps)]
        if len(sequences):
            for piece, reason in sorted(self._pack(epoch, positions[sequences], pieces, flat).items()):
                bad_rows[sequences[piece] // size].append(split.bad_row(int(pieces.row_ids[piece]), reason))
            is_first = np.diff(sequences, prepend=-1) > 0
            first_row_ids[sequences[is_first]] = pieces.row_ids[is_first]
        if pieces.counts.sum() < count * width:
            self._pad(flat, _gaps(pieces, count, width))
        arrays = {"row_id": first_row_ids, "valid": first_row_ids >= 0}
        arrays |= {name: array.reshape(count, width) for name, array in flat.items()}
        keys = derive(split.seed, "sequence", epoch if split.training else 0, np.resize(positions, count))
        if split.sample_map:
            arrays = self._mapped_whole(split.sample_map, arrays, None, keys)
        return TicketSamples(arrays, keys, [{}] * steps, bad_rows)

    def _pack(self, epoch: int, positions: np.ndarray, pieces: Pieces, flat: Batch) -> dict[int, str]:
        """Copies pieces, each of which is for one of `positions`, and returns the reason why each bad one is bad."""
        read = self._tokenised_rows if self._split.index.is_tokenised else self._stored_rows
        rows, runs = read(epoch, positions, pieces)
        bad = self._split.samples.pack(rows, runs, flat) | runs.reasons(rows.bad())
        self._pad(flat, runs.take(np.array(list(bad), np.int64)))
        return bad

    def _tokenised_rows(self, epoch: int, positions: np.ndarray, pieces: Pieces) -> tuple[Rows, Runs]:
        """A row for each piece, of which another node sends only that piece."""
        tokens = None if self._split.samples.keeps_rows_whole else np.stack([pieces.starts, pieces.counts])
        rows = self._gather(pieces.row_ids, positions, epoch=epoch, tokens=tokens)
        starts = np.where(rows.having(IS_EXCERPT), 0, pieces.starts)
        return rows, Runs(np.arange(len(rows)), starts, pieces.counts, pieces.targets)

    def _stored_rows(self, epoch: int, positions: np.ndarray, pieces: Pieces) -> tuple[Rows, Runs]:
        """Each row once for each window, since the task has yet to tokenise it."""
        window_starts, num_rows = self._order.window_starts(epoch), self._order.num_rows
        windows = window_starts.searchsorted(positions, "right") - 1
        distinct, places = np.unique(windows * num_rows + pieces.row_ids, return_inverse=True)
        rows = self._gather(distinct % num_rows, window_starts[distinct // num_rows], epoch=epoch)
        try:
            return self._split.prepared(rows), Runs(places, *pieces[1:])
        except RowFailure as error:
            raise error.located(self._split.index, distinct % num_rows) from error

    def _pad(self, flat: Batch, runs: Runs) -> None:
        """Each run becomes a document of padding, to which no other token attends."""
        if len(runs.counts):
            offsets, targets = runs.expanded()
            for name, array in flat.items():
                array[targets] = offsets if name == "position_ids" else self._split.samples.padding[name]


def _gaps(pieces: Pieces, count: int, width: int) -> Runs:
    """The parts of so many sequences that no piece fills. The pieces are sorted by their targets."""
    edges = np.arange(count + 1) * width
    starts = np.sort(np.concatenate([edges[:-1], pieces.targets + pieces.counts]))
    ends = np.sort(np.concatenate([edges[1:], pieces.targets]))
    return Runs(starts, starts, ends - starts, starts).take(np.flatnonzero(ends > starts))
