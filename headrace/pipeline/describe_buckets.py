"""Describes the buckets of a pipeline, and how much padding they spare."""

from collections.abc import Iterator

import numpy as np

from headrace.batching.split import Split
from headrace.config.pipeline_settings import PipelineSettings
from headrace.lake.index import Index
from headrace.lake.storage import Storage
from headrace.order.draws import derive, permutation
from headrace.pipeline.counting import length_counter
from headrace.pipeline.lengths import with_lengths
from headrace.pipeline.step_rows import StepRows
from headrace.tables.bucket_keys import bucket_measure
from headrace.tables.indexed import source_of

_LISTED_BUCKETS, _MEASURED_STEPS = 50, 200


def lines(settings: PipelineSettings, storage: Storage, split: Split) -> Iterator[str]:
    config, batcher = settings.buckets, split.batcher
    if batcher.buckets:
        yield f"Buckets by {config.by}: {config.count:,}"
    for number, own in enumerate(batcher.buckets[:_LISTED_BUCKETS]):
        samples = sum(lane.num_samples for lane in own.order.lanes)
        size = f", at {'×'.join(map(str, config.image_sides[number][::-1]))} pixels" if config.image_size else ""
        steps = f"{own.steps_per_epoch:,} steps of {own.batch_size:,}"
        yield f"  {number}, {config.names()[number]}: {samples:,} samples in {steps}{size}"
    if len(batcher.buckets) > _LISTED_BUCKETS:
        yield "  …"
    if (
        (measure := bucket_measure(settings)) and measure.is_padded and split.samples.ragged
    ) or split.samples.is_bucketed:
        bucketed, shuffled = _padding(settings, storage, split)
        yield f"Padding: {bucketed:.1%} of a global batch, against {shuffled:.1%} without buckets"


def _padding(settings: PipelineSettings, storage: Storage, split: Split) -> tuple[float, float]:
    """Of some steps from all over the first epoch, and of the same rows in random batches of the same sizes."""
    own, index, finder = settings.by_source() or {"": settings}, split.index, StepRows(split, storage)
    tables = {
        key: table
        if table.lengths
        else with_lengths(own[source_of(key, own)], storage, table, split.samples.of_source(key))
        for key, table in (index.sources or {"": index}).items()
    }
    count, starts = length_counter(settings, storage, Index.joined(tables)), split.order.table.starts
    steps = np.unique(np.linspace(0, split.batcher.steps_per_epoch - 1, _MEASURED_STEPS, dtype=int))
    batches = [finder.rows(split.batcher.first_step + step) for step in steps.tolist()]
    row_ids = np.concatenate(batches)
    groups, lengths = starts.searchsorted(row_ids, "right") - 1, np.zeros(len(row_ids), np.int64)
    for group, of_group in count(np.unique(groups)):
        lengths[groups == group] = np.maximum(0, of_group[row_ids[groups == group] - starts[group]])

    def share(lengths: np.ndarray) -> float:
        each = np.split(lengths, np.cumsum(list(map(len, batches)))[:-1])
        return 1 - lengths.sum() / max(1, sum(len(batch) * batch.max(initial=0) for batch in each))

    return share(lengths), share(lengths[permutation(derive("padding"), len(lengths))])
