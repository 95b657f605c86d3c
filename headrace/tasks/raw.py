"""The raw task: the columns in `data.keep`, as they are or through the user's own functions."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from headrace.batching.values import as_array, tensor_as_array
from headrace.fields import FieldSamples
from headrace.samples.base import Batch, Context
from headrace.samples.functions import SampleFunctions
from headrace.samples.kept_columns import objects
from headrace.samples.results import is_tensor
from headrace.transforms.base import Transform

Sample = dict[str, Any]
Collate = Callable[[list[Sample]], Mapping[str, Any]]


def stack(samples: list[Sample]) -> Batch:
    """Collates what `steps` have made: numbers, arrays and tensors are stacked, and all else stays Python objects."""
    batch = {}
    for name, first in samples[0].items():
        values = [tensor_as_array(sample[name]) for sample in samples]
        is_stackable = isinstance(first, np.ndarray | np.number | np.bool_ | int | float) or is_tensor(first)
        if not is_stackable or any(value is None for value in values):
            batch[name] = objects(values)
        elif len({np.shape(value) for value in values}) > 1:
            raise ValueError(
                f"{name} differs in shape between samples. Pad it in a transform, or set task.samples.collate"
            )
        else:
            batch[name] = np.stack(values)
    return batch


def _into_arrays(collate: Collate, samples: list[Sample]) -> Batch:
    return {name: as_array(value) for name, value in collate(samples).items()}


class Raw(FieldSamples):
    """A task with no fields of its own. `steps` and `collate` are as `map` and `collate`, but all in NumPy."""

    def __init__(self, context: Context, steps: Sequence[Callable] = (), collate: Collate | None = None) -> None:
        super().__init__(context)
        if steps or collate:
            self.functions = SampleFunctions(
                steps=tuple(map(Transform.of, steps)),
                collate=Transform("collate", partial(_into_arrays, collate or stack)),
                setting="task.samples.steps",
                collate_setting="task.samples.collate",
                in_numpy=True,
            )
