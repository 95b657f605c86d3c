"""The general path: any albumentations transform or callable, one image at a time."""

import inspect
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipelines.core.errors import HeadraceError
from pipelines.global_random import seed_generators
from pipelines.settings import Target
from pipelines.targets import instantiate, walk

Step = Callable[[dict[str, Any], np.random.Generator, random.Random], dict[str, Any]]


def _as_step(transform: Any, setting: str, *, with_boxes: bool) -> Step:
    if hasattr(transform, "set_random_state"):
        if with_boxes:
            import albumentations

            boxes = albumentations.BboxParams("pascal_voc", ["labels"], clip=True, filter_invalid_bboxes=True)
            with warnings.catch_warnings(action="ignore"):  # that a transform of colours leaves boxes alone
                transform = albumentations.Compose([transform], bbox_params=boxes)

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
        extra = {
            name: value for name, value in {"rng": rng, **sample}.items() if name in parameters and name != "image"
        }
        result = transform(image=sample["image"], **extra) if by_name else transform(sample["image"], **extra)
        return sample | (result if isinstance(result, dict) else {"image": result})

    return users_step


class General:
    """A list of transforms whose every draw comes from the sample's key."""

    def __init__(self, targets: Sequence[Target], setting: str, *, with_boxes: bool = False) -> None:
        with warnings.catch_warnings():  # albumentations only warns of a mistyped argument
            warnings.filterwarnings("error", message=r"Argument\(s\) .* not valid")
            self._steps = [_as_step(instantiate(target, setting), setting, with_boxes=with_boxes) for target in targets]
        self._names = [target["_target_"] for target in targets]
        # A user's callable may draw from the global generators.
        self._seeds_globals = any(not t["_target_"].startswith("albumentations.") for t in walk(targets))

    def __call__(self, image: np.ndarray, key: int) -> np.ndarray:
        return self.apply({"image": image}, key)["image"]

    def apply(self, sample: dict[str, Any], key: int) -> dict[str, Any]:
        """Call within `generators_restored`. Raises ValueError, naming the step that failed."""
        if self._seeds_globals:
            seed_generators(key)
        rng, py = np.random.default_rng(key), random.Random(key)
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
        return sample | {"image": result if result.shape[2:] == (3,) else np.repeat(np.atleast_3d(result), 3, axis=2)}
