"""Runs the user's `batch_steps`, each of which takes one rank's whole batch and returns a new one."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from headrace.batching.values import as_array, updated
from headrace.config.section import Target
from headrace.config.targets import build_transform
from headrace.errors import HeadraceError
from headrace.order.draws import Keys, derive
from headrace.samples.base import Batch
from headrace.samples.functions import FAILURES, described
from headrace.samples.global_random import generators_restored, seed_generators
from headrace.samples.held_generators import HeldGenerators
from headrace.transforms.base import Transform


class BatchSteps:
    """A step that has a parameter `keys` is given a key for each row, and one that has `rng` a NumPy generator.

    That generator, the global ones and any that the step keeps are seeded for each batch of each rank. So their draws
    repeat at one world size, whereas draws from `keys` are the same at any.
    """

    def __init__(self, targets: Sequence[Target] = ()) -> None:
        self._steps = [build_transform(target, "batch_steps") for target in targets]
        self.is_thread_safe = all(step.is_thread_safe for step in self._steps)
        self._held = [HeldGenerators() for _ in self._steps]

    def __len__(self) -> int:
        return len(self._steps)

    def __call__(self, batch: Batch, keys: Keys, *, keeps_values: bool = False) -> Batch:
        """What a step makes becomes an array, unless `keeps_values` is set. What it passes on stays as it is."""
        own = {name: batch[name].copy() for name in ("row_id", "valid")}
        with nullcontext() if self.is_thread_safe else generators_restored():
            for number, step in enumerate(self._steps):
                name, step_keys = step.name, derive(keys, "batch_steps", number)
                seed = int(step_keys[0])
                call = partial(_called, step, step_keys)
                if not self.is_thread_safe:
                    seed_generators(seed)
                    call = partial(self._held[number].run, step.function, call, key=seed)
                try:
                    given, batch = call(batch)
                    if not isinstance(batch, Mapping):
                        raise TypeError(f"it returned {type(batch).__name__}, not a dict of arrays")
                    added = {key: as_array(batch.get(key, array)) for key, array in own.items()}
                    made = {key: value for key, value in batch.items() if value is not given.get(key)}
                    if keeps_values:
                        batch = updated(batch, added)
                    else:
                        batch = {**own, **batch, **{key: as_array(value) for key, value in made.items()}}
                except FAILURES as error:
                    raise HeadraceError(f"batch_steps: {name} failed: {described(error)}.") from error
                if not np.array_equal(batch["row_id"], own["row_id"]):
                    raise HeadraceError(f"batch_steps: {name} changed `row_id`. To leave a row out, clear its `valid`.")
                if (batch["valid"].dtype, batch["valid"].shape) != (bool, own["valid"].shape):
                    raise HeadraceError(f"batch_steps: {name} must leave `valid` as one boolean for each row.")
        return batch


def _called(step: Transform, keys: Keys, batch: Batch) -> tuple[Batch, Any]:
    """The entries that the step was given, and its result."""
    rng = np.random.default_rng(int(keys[0])) if "rng" in step.parameters else None
    return dict(batch), step(batch, keys=keys, rng=rng)
