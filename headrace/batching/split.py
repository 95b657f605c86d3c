"""The training rows or the validation rows of a pipeline, with all that decides their batches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace.batching.bad_rows import BadRowRecord
from headrace.batching.batch_mix import BatchMix
from headrace.batching.batch_steps import BatchSteps
from headrace.batching.sample_map import SAMPLES, SampleMap
from headrace.lake.index import Index
from headrace.order.base import Order
from headrace.order.batcher import Batcher
from headrace.order.draws import Keys, derive
from headrace.samples.base import Cost, Made, Samples
from headrace.samples.kept_columns import KeptColumns
from headrace.samples.prepare import prepared_rows
from headrace.samples.rows import Rows
from headrace.tables.indexed import source_of

_BATCH_STEP_SECONDS = 0.001  # for each call
_MAP_SECONDS = 200e-6  # for each sample, until it has been measured
_NOT_MEASURED = Cost(0, 0)


@dataclass(frozen=True, kw_only=True)
class Split:
    """One split's rows, their order and its task. Together they decide its batches."""

    index: Index
    batcher: Batcher
    samples: Samples
    kept: KeptColumns
    batch_steps: BatchSteps
    training: bool
    max_bad_rows: int
    seed: int = 0
    first_step: int = 0  # of the phase of training that it belongs to
    sources: tuple[str, ...] = ()  # the names of all `data.sources`; validation may read only some
    mix: BatchMix | None = None
    sample_map: SampleMap | None = None
    measured: Cost = _NOT_MEASURED  # of one finished sample, if the user's code decides that
    pads: bool = True  # whether every batch has the full size, or leaves out the rows that are not valid
    bucket_tasks: tuple[Samples, ...] = ()  # in place of `samples`, if each bucket has an image size of its own
    bucket: int | None = None  # see `of_bucket`

    def of_bucket(self, bucket: int | None) -> "Split":
        """The split that has only a bucket's steps."""
        if bucket is None:
            return self
        task = self.bucket_tasks[bucket] if self.bucket_tasks else self.samples
        return replace(
            self,
            bucket=bucket,
            batcher=self.batcher.buckets[bucket],
            samples=task,
            sample_map=self.sample_map and replace(self.sample_map, task=task),
            mix=self.mix and replace(self.mix, seed=int(derive(self.mix.seed, "bucket", bucket)[0]) >> 1),
        )

    @property
    def usual_task(self) -> Samples:
        """The task whose image size a model records. It is one that batches have: if need be, the squarest bucket's."""
        sizes = [
            np.resize(task.facts().get("image_size", 1), 2).tolist() for task in (self.samples, *self.bucket_tasks)
        ]
        if not self.bucket_tasks or sizes[0] in sizes[1:]:
            return self.samples
        ranks = [(min(size) / max(size), min(size)) for size in sizes[1:]]
        return self.bucket_tasks[ranks.index(max(ranks))]

    @property
    def order(self) -> Order:
        return self.batcher.order

    @property
    def name(self) -> str:
        return "training" if self.training else "validation"

    @property
    def keep(self) -> tuple[str, ...]:
        """The columns of `data.keep`."""
        return tuple(field.name for field in self.kept.fields)

    @property
    def workers_prepare(self) -> bool:
        """Whether its workers run `prepare`. Tokenised rows have been through it."""
        return self.index.is_prepared and not self.index.is_tokenised

    @property
    def is_thread_safe(self) -> bool:
        """Whether threads of one process may build its batches at once."""
        return not self.has_user_collate and not self.workers_prepare and self.batch_steps.is_thread_safe

    @property
    def has_user_collate(self) -> bool:
        """Whether `collate` may draw from the global generators, which must then be seeded for it."""
        return (
            not all(task.is_thread_safe for task in (self.samples, *self.bucket_tasks)) or self.sample_map is not None
        )

    @property
    def keeps_values(self) -> bool:
        """Whether a batch's values are to reach the user just as the user's `collate` made them."""
        return self.sample_map is not None and self.sample_map.keeps_values

    @property
    def maps_single_rows(self) -> bool:
        """Whether `make` runs the user's `map`. A sample that is packed or mixed from several rows is mapped later."""
        return self.sample_map is not None and not self.mix and not self.samples.packs_rows

    def prepared(self, stored: Rows, skipped: Mapping[int, str] = {}) -> Rows:
        """The rows as the task reads them. Any `prepare` passes over the `skipped`, which are known to be bad."""
        return prepared_rows(self.index, stored, skipped) if self.index.is_prepared else stored

    def make_stored(self, stored: Rows, keys: Keys) -> Made:
        return self.make(self.prepared(stored), keys)

    def make(self, rows: Rows, keys: Keys) -> Made:
        """Makes a sample of each of the `prepared` rows, and tells which are bad."""
        made = self.samples.make(rows, keys)
        if (bad := rows.bad()) and not self.samples.marks_bad_rows:
            made = Made(made.arrays, made.bad | bad)
        return self.sample_map(made, rows, keys) if self.sample_map and self.maps_single_rows else made

    @property
    def narrow(self) -> tuple[str, ...]:
        """The arrays that are still to be widened when a batch is handed over. See `Samples.narrow`."""
        return () if self.batch_steps or self.sample_map else self.samples.narrow

    @property
    def cost(self) -> Cost:
        """A guess at what one sample costs, with its kept columns and `batch_steps`."""
        task = max((own.cost for own in self.bucket_tasks), default=self.samples.cost)
        kept = self.kept.cost
        stored_bytes = int(self.order.group_bytes.sum()) // self.order.num_rows if self.keep else 0
        seconds = task.seconds + kept.seconds + _BATCH_STEP_SECONDS * len(self.batch_steps) / self.batcher.batch_size
        if self.sample_map or self.workers_prepare:
            seconds = self.measured.seconds or seconds + _MAP_SECONDS
        return Cost(seconds, max(self.measured.bytes, task.bytes + max(kept.bytes, stored_bytes)) + 16)

    @property
    def gil_share(self) -> float:
        """As `Samples.gil_share`. Making Python objects of kept columns holds the GIL throughout."""
        object_seconds = self.kept.cost.seconds * self.kept.has_objects
        return min(1.0, self.samples.gil_share + object_seconds / self.cost.seconds)

    @property
    def padding(self) -> dict[str, Any]:
        """The padding value of each array, `row_id` included."""
        mixed = {"mix_label": self.samples.padding["label"]} if self.mix and "label" in self.samples.padding else {}
        return {"row_id": -1, SAMPLES: None, **self.samples.padding, **mixed}

    def sources_of(self, row_ids: np.ndarray) -> np.ndarray:
        """The offset in `sources` of each row's own, or −1 for padding."""
        first_row_ids = np.cumsum([0, *(index.num_rows for index in self.index.tables)])
        numbers = np.array([-1, *(self.sources.index(source_of(key, self.sources)) for key in self.index.sources)])
        return numbers[np.searchsorted(first_row_ids, row_ids, side="right")]

    def first_row_ids(self, count: int) -> list[int]:
        """Those of the first rows that are not left out."""
        row_ids, first = list[int](), 0
        for table in self.index.tables:
            left_out = table.left_out.at(self.first_step)
            row_ids += (first + left_out.ids_of(np.arange(min(count, table.num_rows - len(left_out))))).tolist()
            if len(row_ids) >= count:
                break
            first += table.num_rows
        return row_ids[:count]

    def bad_row(self, row_id: int, reason: str) -> BadRowRecord:
        """The record of a bad row, with the file that stores it."""
        return BadRowRecord(self.name, row_id, *self.index.locate(row_id), reason)
