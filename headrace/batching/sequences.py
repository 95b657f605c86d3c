"""Makes a ticket's packed sequences from the pieces that a plan names."""

from collections.abc import Callable, Sequence

import numpy as np

from headrace.order.base import Pieces
from headrace.samples import buffers
from headrace.samples.base import Batch
from headrace.samples.packed import PackedSamples, Runs
from headrace.samples.rows import Rows


def make_sequences(
    samples: PackedSamples, pieces: Sequence[Pieces], gather: Callable[[list[Pieces]], Rows], *, count: int, width: int
) -> tuple[Batch, list[tuple[int, int, str]]]:
    """Returns the arrays of `count` sequences, and each bad piece's sequence, row id and reason.

    A sequence's `row_id` is that of its first token. One that no piece reaches is not `valid`.
    """
    flat = {name: buffers.empty((count * width,), np.int32) for name in samples.narrow}
    first_row_ids, filled = np.full(count, -1), np.zeros(count, np.int64)
    bad_pieces = []
    if pieces:
        wanted, runs, row_ids = _each_row_once(pieces)
        bad = samples.pack(gather(wanted), runs, flat)
        sequences, offsets = np.divmod(runs.targets, width)
        first_row_ids[sequences[offsets == 0]] = row_ids[offsets == 0]
        np.add.at(filled, sequences, runs.counts)
        _pad(samples, flat, runs.take(np.array(list(bad), np.int64)))
        bad_pieces = [(int(sequences[run]), int(row_ids[run]), bad[run]) for run in sorted(bad, key=runs.targets.item)]
    if (short := np.flatnonzero(filled < width)).size:
        _pad(samples, flat, Runs(short, short, width - filled[short], short * width + filled[short]))
    arrays = {name: array.reshape(count, width) for name, array in flat.items()}
    return {"row_id": first_row_ids, "valid": first_row_ids >= 0, **arrays}, bad_pieces


def _each_row_once(pieces: Sequence[Pieces]) -> tuple[list[Pieces], Runs, np.ndarray]:
    """Returns the distinct rows of each window, the runs that refer to those, and each run's row id."""
    wanted, places, gathered = [], [], 0
    for of_window in pieces:
        distinct, inverse = np.unique(of_window.row_ids, return_inverse=True)
        wanted.append(of_window._replace(row_ids=distinct))
        places.append(gathered + inverse)
        gathered += len(distinct)
    _, *fields = zip(*pieces, strict=True)
    row_ids, starts, counts, targets = map(np.concatenate, fields)
    return wanted, Runs(np.concatenate(places), starts, counts, targets), row_ids


def _pad(samples: PackedSamples, flat: Batch, runs: Runs) -> None:
    """Each run becomes a document of padding, to which no other token attends."""
    if len(runs.counts):
        offsets, targets = runs.expanded()
        for name, array in flat.items():
            array[targets] = offsets if name == "position_ids" else samples.padding[name]
