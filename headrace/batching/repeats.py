"""Puts samples that an epoch has had already in the padding of its last batch. They are real, but not `valid`."""

import numpy as np

from headrace.batching.finishing import finished
from headrace.batching.padding import overwrite_row
from headrace.batching.split import Split
from headrace.batching.ticket_samples import TicketSamples
from headrace.samples.base import Batch


def finished_with_repeats(split: Split, samples: TicketSamples, repeats: TicketSamples, after: int) -> list[Batch]:
    """As `finished`, with the repeats after so many samples. They count as valid until the batch is whole."""
    _put(split, samples, repeats, after)
    batches = finished(split, samples)
    _mark(batches[-1], repeats)
    return batches


def _put(split: Split, samples: TicketSamples, repeats: TicketSamples, after: int) -> None:
    count, kept, their_kept = len(repeats.keys), samples.kept[-1], dict(repeats.kept[0])
    in_batch = after % (len(samples.keys) // len(samples.kept))
    for name in [name for name in kept if f"{name}_offsets" in kept]:  # in which padding has empty lists
        offsets, their_offsets = kept[f"{name}_offsets"], their_kept.pop(f"{name}_offsets")
        kept[name] = np.concatenate([kept[name], their_kept.pop(name)])
        kept[f"{name}_offsets"] = offsets + their_offsets[np.clip(np.arange(len(offsets)) - in_batch, 0, count)]
    for n in range(count):
        for own, theirs, place in ((samples.arrays, repeats.arrays, after + n), (kept, their_kept, in_batch + n)):
            overwrite_row(own, place, {name: array[n : n + 1] for name, array in theirs.items()}, split.padding)
    samples.keys[after : after + count] = repeats.keys


def _mark(batch: Batch, repeats: TicketSamples) -> None:
    """Clears `valid` for the repeats at the end of a finished batch, from which some rows may have been left out."""
    row_ids = repeats.arrays["row_id"][repeats.arrays["valid"]]
    places = np.flatnonzero(np.isin(batch["row_id"], row_ids))[::-1][: len(row_ids)]
    batch["valid"], batch["row_id"] = batch["valid"].copy(), batch["row_id"].copy()
    batch["valid"][places], batch["row_id"][places] = False, -1
