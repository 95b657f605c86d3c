"""The general path: any albumentations transform or callable, one image at a time."""

import inspect
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pipelines.core.errors import HeadraceError
from pipelines.settings import Target
from pipelines.targets import instantiate, walk

Step = Callable[[dict[str, Any], np.random.Generator, random.Random], dict[str, Any]]


def _as_step(transform: Any, setting: str) -> Step:
    if hasattr(transform, "set_random_state"):

        def albumentations_step(sample: dict[str, Any], rng: np.random.Generator, py: random.Random) -> Any:
            # Not `set_random_seed`, which gives each transform the same stream: two flips would fire together.
            transform.set_random_state(rng, py)
            return transform(**sample)

        return albumentations_step
    if not callable(transform):
        raise HeadraceError(f"{setting}: {type(transform).__name__} is not callable. Give it a `__call__(image)`.")
    parameters = inspect.signature(getattr(transform, "forward", transform)).parameters
    by_name = "image" in parameters or all(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def users_step(sample: dict[str, Any], rng: np.random.Generator, py: random.Random) -> dict[str, Any]:
        extra = {"rng": rng} if "rng" in parameters else {}
        result = transform(image=sample["image"], **extra) if by_name else transform(sample["image"], **extra)
        return sample | (result if isinstance(result, dict) else {"image": result})

    return users_step


@contextmanager
def global_generators_restored() -> Iterator[None]:
    """Leaves `random`, NumPy and Torch as they were, so that asking for a batch disturbs no notebook."""
    torch = sys.modules.get("torch")
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


def seed_global_generators(key: int) -> None:
    random.seed(key ^ 1)
    np.random.seed([key >> 32, key & 0xFFFFFFFF])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)


class General:
    """A list of transforms whose every draw comes from the sample's key."""

    def __init__(self, targets: Sequence[Target], setting: str) -> None:
        with warnings.catch_warnings():  # albumentations only warns of a mistyped argument
            warnings.filterwarnings("error", message=r"Argument\(s\) .* not valid")
            self._steps = [_as_step(instantiate(target, setting), setting) for target in targets]
        self._names = [target["_target_"] for target in targets]
        # A user's callable may draw from the global generators.
        self._seeds_globals = any(not t["_target_"].startswith("albumentations.") for t in walk(targets))

    def __call__(self, image: np.ndarray, key: int) -> np.ndarray:
        """Call within `global_generators_restored`. Raises ValueError, naming the step that failed."""
        if self._seeds_globals:
            seed_global_generators(key)
        rng, py, sample = np.random.default_rng(key), random.Random(key), {"image": image}
        for name, step in zip(self._names, self._steps, strict=True):
            try:
                sample = step(sample, rng, py)
            except Exception as error:
                raise ValueError(f"{name} raised {type(error).__name__}: {error}") from error
        result = np.asarray(sample["image"])
        if result.dtype != np.uint8 or result.shape[2:] not in ((), (1,), (3,)) or result.ndim < 2:
            raise ValueError(
                f"the last step, {self._names[-1]}, gave {result.dtype} of shape {result.shape}, "
                "not uint8 height×width×3. Leave scaling to a closing Normalize"
            )
        return result if result.shape[2:] == (3,) else np.repeat(np.atleast_3d(result), 3, axis=2)
