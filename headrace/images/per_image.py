"""The per-image path: runs any albumentations or torchvision transform, or any callable, on one image at a time."""

import inspect
import random
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from headrace.config.pipeline_settings import Target
from headrace.config.targets import instantiate, walk
from headrace.errors import HeadraceError
from headrace.images.fast_path import transform_name
from headrace.samples.global_random import lend_to_albumentations, seed_generators

# A transform in the one form that this module calls: it takes a sample and its generators, and returns the new sample.
Transform = Callable[[dict[str, Any], np.random.Generator, random.Random], dict[str, Any]]


def _adapt(transform: Any, setting: str, *, with_boxes: bool) -> Transform:
    """Wraps a transform of any supported kind, so that all are called alike."""
    if hasattr(transform, "set_random_state"):
        return _adapt_albumentations(transform, with_boxes=with_boxes)
    if _needs_a_tensor(transform):
        return partial(_apply_to_tensor, transform)
    if not callable(transform):
        raise HeadraceError(f"{setting}: {type(transform).__name__} is not callable. Give it a `__call__(image)`.")
    return _adapt_callable(transform)


def _adapt_albumentations(transform: Any, *, with_boxes: bool) -> Transform:
    if with_boxes:
        import albumentations

        box_params = albumentations.BboxParams("pascal_voc", ["labels"], clip=True, filter_invalid_bboxes=True)
        with warnings.catch_warnings(action="ignore"):  # it warns that a transform of colours leaves boxes alone
            transform = albumentations.Compose([transform], bbox_params=box_params)

    def apply(sample: dict[str, Any], rng: np.random.Generator, python_rng: random.Random) -> Any:
        # Not `set_random_seed`, which gives each transform the same stream: two flips would fire together.
        transform.set_random_state(rng, python_rng)
        lend_to_albumentations(rng, python_rng)
        return transform(**sample)

    return apply


def _adapt_callable(transform: Any) -> Transform:
    """Wraps a user's callable, which gets the image, and `rng` or other entries of the sample if it names them.

    It returns the new image, or a dict of the entries that it changed.
    """
    parameters = inspect.signature(getattr(transform, "forward", transform)).parameters
    image_by_keyword = "image" in parameters or all(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def apply(sample: dict[str, Any], rng: np.random.Generator, python_rng: random.Random) -> dict[str, Any]:
        offered = {"rng": rng, **sample}
        extra = {name: value for name, value in offered.items() if name in parameters and name != "image"}
        result = transform(image=sample["image"], **extra) if image_by_keyword else transform(sample["image"], **extra)
        return sample | (result if isinstance(result, dict) else {"image": result})

    return apply


def _needs_a_tensor(transform: Any) -> bool:
    """Whether this is a torchvision v2 transform, which would pass a NumPy image on untouched.

    So would a subclass of one, and a container of such. Their `Lambda` does not count, since it is the user's own code.
    """
    if type(transform).__name__ == "Lambda":
        return False
    code = [transform.func] if isinstance(transform, partial) else [transform, *type(transform).__mro__]
    if any(str(getattr(part, "__module__", "")).startswith("torchvision.transforms.v2") for part in code):
        return True
    inner = transform.children() if hasattr(transform, "children") else ()
    return any(map(_needs_a_tensor, [*inner, *getattr(transform, "transforms", ())]))


def _apply_to_tensor(transform: Any, sample: dict[str, Any], *_generators: object) -> dict[str, Any]:
    """Runs a torchvision transform on the image as a C×H×W tensor, and turns a tensor result back into H×W×C."""
    torch, image = sys.modules["torch"], sample["image"]  # torchvision has imported it
    if isinstance(image, np.ndarray):
        if "bboxes" in sample:
            raise ValueError("torchvision's transforms would leave the boxes behind; use those of albumentations")
        image = torch.tensor(np.atleast_3d(image).copy()).permute(2, 0, 1)
    result = transform(image)
    return sample | {"image": result.permute(1, 2, 0).contiguous().numpy() if torch.is_tensor(result) else result}


class PerImageTransforms:
    """A list of transforms whose every draw comes from the sample's key."""

    def __init__(self, targets: Sequence[Target], setting: str, *, with_boxes: bool = False) -> None:
        with warnings.catch_warnings():  # albumentations only warns of a mistyped argument
            warnings.filterwarnings("error", message=r"Argument\(s\) .* not valid")
            self._transforms = [
                _adapt(instantiate(target, setting), setting, with_boxes=with_boxes) for target in targets
            ]
        self._names = [target["_target_"] for target in targets]
        # A user's callable may draw from the global generators.
        self._seeds_globals = any(transform_name(target) is None for target in walk(targets))

    def __call__(self, image: np.ndarray, key: int) -> np.ndarray:
        return self.apply({"image": image}, key)["image"]

    def apply(self, sample: dict[str, Any], key: int) -> dict[str, Any]:
        """Transforms a sample: `image`, and perhaps `bboxes` and `labels`. The image comes back as uint8 H×W×3.

        Call it within `generators_restored`, since it may seed the global generators.
        Raises ValueError, naming the transform that failed.
        """
        if self._seeds_globals:
            seed_generators(key)
        rng, python_rng = np.random.default_rng(key), random.Random(key)
        for name, transform in zip(self._names, self._transforms, strict=True):
            try:
                sample = transform(sample, rng, python_rng)
            except MemoryError:
                raise
            except Exception as error:
                cause = f"{name} raised {type(error).__name__}: {str(error).rstrip('.')}"
                if name.startswith("torchvision.transforms.") and ".v2." not in name:
                    cause += ". Import it from torchvision.transforms.v2"
                raise ValueError(cause) from error
        result = np.asarray(sample["image"])
        is_grey_or_rgb = result.ndim >= 2 and result.shape[2:] in ((), (1,), (3,))
        if result.dtype != np.uint8 or not is_grey_or_rgb:
            raise ValueError(
                f"the last transform, {self._names[-1]}, gave {result.dtype} of shape {result.shape}, "
                "not uint8 height×width×3. Leave scaling to a closing Normalize, in a config that of albumentations"
            )
        if result.shape[2:] != (3,):
            result = np.repeat(np.atleast_3d(result), 3, axis=2)
        return sample | {"image": result}
