"""The per-image path: runs any transform of albumentations, torchvision or timm, or any callable, on one image."""

import random
import time
import warnings
from collections.abc import Sequence

import numpy as np

from headrace.config.section import Target
from headrace.config.targets import build_transform, walk
from headrace.images.adapters import Call, adapt
from headrace.images.annotations import Annotations, Sample
from headrace.images.fast_path import fast_ops
from headrace.images.libraries.origin import albumentations_name, torchvision_name
from headrace.samples.global_random import generators_restored, seed_generators


def _only_converts(target: Target) -> bool:
    """Whether this is a conversion that the adapters make by themselves."""
    return torchvision_name(target) in ("ToDtype", "PILToTensor", "ToPureTensor") and fast_ops(target) == []


class PerImageTransforms:
    """A list of transforms whose every draw comes from the sample's key."""

    def __init__(self, targets: Sequence[Target], setting: str, *, entries: tuple[str, ...] = ()) -> None:
        targets = [target for target in targets if not _only_converts(target)]
        with warnings.catch_warnings():  # albumentations only warns of a mistyped argument
            warnings.filterwarnings("error", message=r"Argument\(s\) .* not valid")
            self._transforms = [adapt(build_transform(target, setting), setting, entries) for target in targets]
        self.names = [target["_target_"] for target in targets]
        self.seconds = [0.0] * len(targets)  # that each has taken so far
        # A user's callable may draw from the global generators.
        self._seeds_globals = any(albumentations_name(target) is None for target in walk(targets))

    def __call__(self, image: np.ndarray, key: int) -> np.ndarray:
        """Transforms a copy of an image."""
        with generators_restored():
            return self.apply({"image": image.copy()}, key)["image"]

    def apply(self, sample: Sample, key: int, annotations: Annotations | None = None) -> Sample:
        """Transforms a sample: `image`, and the entries of any annotations. The image comes back as uint8 H×W×3.

        Call it within `generators_restored`, since it may seed the global generators.
        Raises ValueError, naming the transform that failed.
        """
        if self._seeds_globals:
            seed_generators(key)
        call = Call(np.random.default_rng(key), random.Random(key), annotations)
        for number, (name, transform) in enumerate(zip(self.names, self._transforms, strict=True)):
            began = time.perf_counter()
            try:
                sample = transform(sample, call)
            except MemoryError:
                raise
            except Exception as error:
                raise ValueError(f"{name} raised {type(error).__name__}: {str(error).rstrip('.')}") from error
            self.seconds[number] += time.perf_counter() - began
        result = np.asarray(sample["image"])
        is_grey_or_rgb = result.ndim >= 2 and result.shape[2:] in ((), (1,), (3,))
        if result.dtype != np.uint8 or not is_grey_or_rgb:
            raise ValueError(
                f"the last transform, {self.names[-1]}, gave {result.dtype} of shape {result.shape}, "
                "not uint8 height×width×3. Leave scaling to a closing Normalize"
            )
        if result.shape[2:] != (3,):
            result = np.repeat(np.atleast_3d(result), 3, axis=2)
        return sample | {"image": result}
