"""The raw task: the columns in `data.keep`, as they are or through the user's own transforms and collation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from headrace.errors import BadRow, HeadraceError
from headrace.order.draws import Keys, derive
from headrace.samples import kept_columns
from headrace.samples.base import Batch, Context, Cost, Made, RowFailure, Samples
from headrace.samples.global_random import generators_restored, seed_generators
from headrace.samples.kept_columns import KeptColumns
from headrace.samples.rows import Rows
from headrace.samples.task_columns import kept_fields
from headrace.transforms.base import Transform

Sample = dict[str, Any]
Collate = Callable[[list[Sample]], Batch]
_SAMPLES = "\0samples"  # the array in which `make` hands the samples' dicts to `collate`


def stack(samples: list[Sample]) -> Batch:
    """Collates samples by default: numbers and arrays are stacked, and all else stays Python objects."""
    batch = {}
    for name, first in samples[0].items():
        values = [sample[name] for sample in samples]
        is_stackable = isinstance(first, np.ndarray | np.number | np.bool_ | int | float)
        if not is_stackable or any(value is None for value in values):
            batch[name] = kept_columns.objects(values)
        elif len({np.shape(value) for value in values}) > 1:
            raise ValueError(
                f"{name} differs in shape between samples. Pad it in a transform, or set task.samples.collate"
            )
        else:
            batch[name] = np.stack(values)
    return batch


class Raw(Samples):
    """Runs the user's transforms, `steps`, on each row, and then `collate` on each rank's batch.

    A transform takes a dict of one row's kept columns, and `rng` if it asks for it, and returns the new dict. It may
    raise `BadRow`. `collate` takes a list of those dicts and returns a dict of arrays; the default is `stack`.
    Given neither, this class makes no arrays, and a batch has the kept columns as they are.
    """

    is_thread_safe = declares_inputs = True

    def __init__(self, context: Context, steps: Sequence[Callable] = (), collate: Collate | None = None) -> None:
        super().__init__(context)
        self._transforms = [Transform.of(step) for step in steps]
        self._seeds_globals = not all(transform.is_thread_safe for transform in self._transforms)
        self._collate = collate or (stack if steps else None)
        self._kept = KeptColumns(kept_fields(context.settings, context.index), context.settings.data)
        self.cost, self.gil_share = Cost(0.05e-6, 0), 0.1
        if self._collate:
            if (lists := context.settings.data.lists) != "objects":
                raise HeadraceError(
                    f"data.lists={lists} makes arrays of a whole batch, but task.samples.steps and collate take single "
                    "rows. Move their work to batch_steps."
                )
            self.cost, self.gil_share, self.is_thread_safe = Cost(200e-6, 0), 1.0, False
            self._stand_in = self._first_good_sample(context)

    def _first_good_sample(self, context: Context) -> Sample:
        """Makes the first good row's sample, to stand in for invalid rows so that `collate` sees only real samples."""
        for first, rows in context.read_in_order(1):
            try:
                arrays, bad = self.make(rows, derive("probe"))
            except RowFailure as error:
                raise error.located(context.index, np.array([first])) from None
            if not bad:
                return arrays[_SAMPLES][0]
            if first > context.settings.data.max_bad_rows:
                break
        file, row = context.index.locate(first)
        raise HeadraceError(f"Bad row {row} of {file}: {bad[0]}. So is every row before it; see data.max_bad_rows.")

    def make(self, rows: Rows, keys: Keys) -> Made:
        if not self._collate:
            return Made({}, {})
        (columns,) = self._kept.batches(rows, size=len(rows), steps=1)
        samples, bad = np.full(len(rows), None), {}
        with generators_restored():
            for place, key in enumerate(keys.tolist()):
                try:
                    samples[place] = self._apply({name: values[place] for name, values in columns.items()}, key)
                except BadRow as error:
                    bad[place] = str(error)
                except Exception as error:
                    raise RowFailure(place, "task.samples.steps", f"{type(error).__name__}: {error}") from error
        return Made({_SAMPLES: samples}, bad)

    def _apply(self, sample: Sample, key: int) -> Sample:
        if self._seeds_globals:
            seed_generators(key)
        rng = np.random.default_rng(key) if self._transforms else None
        for transform in self._transforms:
            sample = transform(sample, rng=rng)
            if not isinstance(sample, dict):
                raise TypeError(f"a transform returned {type(sample).__name__}, not the sample's dict")
        return sample

    def collate(self, batch: Batch) -> Batch:
        if not self._collate:
            return batch
        samples = [s if valid else self._stand_in for s, valid in zip(batch[_SAMPLES], batch["valid"], strict=True)]
        try:
            arrays = {name: np.asarray(value) for name, value in self._collate(samples).items()}
        except Exception as error:
            raise HeadraceError(f"task.samples.collate failed: {type(error).__name__}: {error}.") from error
        return arrays | {"row_id": batch["row_id"], "valid": batch["valid"]}
