"""Runs the user's `batch_steps`, each of which takes one rank's whole batch and returns a new one."""

import inspect
from collections.abc import Sequence

import numpy as np

from headrace.config.section import Target
from headrace.config.targets import instantiate
from headrace.errors import HeadraceError
from headrace.order.draws import Keys, derive
from headrace.samples.base import Batch
from headrace.samples.global_random import generators_restored, seed_generators


class BatchSteps:
    """A step that has a parameter `keys` is given a key for each row, and one that has `rng` a NumPy generator.

    That generator and the global ones are seeded for each batch of each rank. So their draws repeat at one world size,
    whereas draws from `keys` are the same at any.
    """

    def __init__(self, targets: Sequence[Target] = ()) -> None:
        steps = [instantiate(target, "batch_steps") for target in targets]
        self._steps = [
            (target["_target_"], step, inspect.signature(step).parameters.keys() & {"keys", "rng"})
            for target, step in zip(targets, steps, strict=True)
        ]

    def __len__(self) -> int:
        return len(self._steps)

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        own = {name: batch[name].copy() for name in ("row_id", "valid")}
        with generators_restored():
            for number, (name, step, wanted) in enumerate(self._steps):
                step_keys = derive(keys, "batch_steps", number)
                seed_generators(seed := int(step_keys[0]))
                offered = {"keys": step_keys, "rng": np.random.default_rng(seed) if "rng" in wanted else None}
                try:
                    batch = step(batch, **{parameter: offered[parameter] for parameter in wanted})
                    if not isinstance(batch, dict):
                        raise TypeError(f"it returned {type(batch).__name__}, not a dict of arrays")
                    batch = own | {key: np.asarray(value) for key, value in batch.items()}
                except Exception as error:
                    raise HeadraceError(f"batch_steps: {name} failed: {type(error).__name__}: {error}.") from error
                if not np.array_equal(batch["row_id"], own["row_id"]):
                    raise HeadraceError(f"batch_steps: {name} changed `row_id`. To leave a row out, clear its `valid`.")
                if (batch["valid"].dtype, batch["valid"].shape) != (bool, own["valid"].shape):
                    raise HeadraceError(f"batch_steps: {name} must leave `valid` as one boolean for each row.")
        return batch
