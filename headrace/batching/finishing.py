"""Cuts a ticket's samples into batches, and has the task, `collate` and `batch_steps` finish each."""

import copy
from collections.abc import Callable

import numpy as np

from headrace.batching.padding import overwrite_row, rows_to_keep, with_rows
from headrace.batching.sample_map import SAMPLES, BadRowInCollate
from headrace.batching.split import Split
from headrace.batching.ticket_samples import TicketSamples
from headrace.batching.values import updated
from headrace.errors import HeadraceError
from headrace.order.draws import derive
from headrace.samples.base import Batch, RowFailure, widened
from headrace.samples.functions import why_bad
from headrace.samples.global_random import seeded
from headrace.samples.results import detached


def finished(split: Split, samples: TicketSamples) -> list[Batch]:
    arrays, keys, kept_by_step, _, stand_in = samples
    size, batches = len(keys) // len(kept_by_step), []
    sources = split.sources_of(arrays["row_id"]) if split.index.sources else None
    for n, kept in enumerate(kept_by_step):
        own: slice | np.ndarray = slice(n * size, (n + 1) * size)
        made = {name: array[own] for name, array in arrays.items()}
        batch = {"row_id": made["row_id"], "valid": made["valid"], **kept, **made}
        if not split.pads and (rows := rows_to_keep(batch, training=split.training)) is not None:
            batch, own = with_rows(batch, rows), n * size + rows
        if stand_in and not batch["valid"].all():
            _put_stand_ins(split, batch, stand_in)
        if split.has_user_collate:
            with seeded(seed := int(derive(keys[own][:1], "collate")[0])):
                batch = _collated(split, batch, seed)
        else:
            batch = split.samples.collate(batch)
        if sources is not None:
            batch["source"] = sources[own]
        if split.bucket is not None:
            batch["bucket"] = np.full(len(keys[own]), split.bucket)
        if split.batch_steps:
            batch = widened(batch, () if split.sample_map else split.samples.narrow)
            batch = split.batch_steps(batch, keys[own], keeps_values=split.keeps_values)
            if not split.pads and (rows := rows_to_keep(batch, training=split.training)) is not None:
                batch = with_rows(batch, rows)  # a step has cleared `valid`
        is_last = n + 1 == len(kept_by_step) and split.bucket is None
        if (split.keeps_values or split.batch_steps) and not is_last:  # they may reuse a buffer
            given = kept | made
            batch = updated(batch, {name: detached(own) for name, own in batch.items() if own is not given.get(name)})
        batches.append(batch)
    return batches


def _put_stand_ins(split: Split, batch: Batch, stand_in: Callable[[], Batch]) -> None:
    """Puts a real sample's values in the rows that are not valid, wherever the user's code would fail on padding.

    A function of the user's gets no None that padding made. A rank that has no real row gets only real values, as from
    a `DistributedSampler`, since its loop may know nothing of `valid`.
    """
    places, size = np.flatnonzero(~batch["valid"]).tolist(), len(batch["valid"])
    has_users_code = split.sample_map or split.batch_steps or not split.samples.declares_inputs
    is_all_padding = not split.pads and not split.sample_map
    names = [name for name, array in batch.items() if name not in ("row_id", "valid") and len(array) == size]
    names = [name for name in names if f"{name}_offsets" not in batch]
    for place in places if is_all_padding or has_users_code else ():
        wanted = [
            name for name in names if is_all_padding or (batch[name].dtype == object and batch[name][place] is None)
        ]
        if wanted:
            sample = {name: copy.deepcopy(array) for name, array in stand_in().items() if name in wanted}
            overwrite_row(batch, place, sample, split.padding)


def _collated(split: Split, batch: Batch, seed: int) -> Batch:
    if not split.sample_map:
        return split.samples.collate(batch)
    try:
        collated = split.sample_map.collate(list(batch[SAMPLES]), seed)
    except RowFailure as error:
        is_bad = error.__cause__ is not None and why_bad(error.__cause__) is not None
        place = None if is_bad else split.sample_map.culprit(list(batch[SAMPLES]), error, seed)
        file, row = split.index.locate(max(0, int(batch["row_id"][place or 0])))
        which = "the batch that begins with " if place is None else ""
        kind = BadRowInCollate if is_bad else HeadraceError
        raise kind(f"{error.setting} failed on {which}row {row} of {file}: {error}.") from error
    return updated(collated, {"row_id": batch["row_id"], "valid": batch["valid"]})
