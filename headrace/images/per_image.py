"""The per-image path: runs any transform of albumentations, torchvision or timm, or any callable, on one image."""

import random
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from headrace.config.section import Target
from headrace.config.targets import build_transform, walk
from headrace.errors import HeadraceError
from headrace.images.annotations import Annotations, Sample
from headrace.images.boxes import clipped, without_empty_boxes
from headrace.images.fast_path import fast_ops
from headrace.images.framing import OwnTransform
from headrace.images.libraries import origin
from headrace.order.draws import derive
from headrace.samples.global_random import generators_restored, lend_to_albumentations, seed_generators
from headrace.samples.held_generators import HeldGenerators
from headrace.transforms.base import Transform


class Call(NamedTuple):
    """What one row's transforms share."""

    rng: np.random.Generator
    python_rng: random.Random
    annotations: Annotations | None


Adapted = Callable[[Sample, Call], Sample]


class PerImageTransforms:
    """A list of transforms whose every draw comes from the sample's key."""

    def __init__(self, targets: Sequence[Target], setting: str, *, entries: tuple[str, ...] = ()) -> None:
        # `_adapt` makes the conversions between types of uint8 images by itself.
        targets = [target for target in targets if not (origin.is_conversion(target) and fast_ops(target) == [])]
        with warnings.catch_warnings():  # albumentations only warns of a mistyped argument
            warnings.filterwarnings("error", message=r"Argument\(s\) .* not valid")
            self._transforms = [_adapt(build_transform(target, setting), setting, entries) for target in targets]
        self.names = [target["_target_"] for target in targets]
        self.seconds = [0.0] * len(targets)  # that each has taken so far
        # A user's callable may draw from the global generators.
        self._seeds_globals = any(origin.albumentations_name(target) is None for target in walk(targets))
        self._held = HeldGenerators()

    def __call__(self, image: np.ndarray, key: int) -> np.ndarray:
        """Transforms a copy of an image."""
        with generators_restored():
            return self.apply({"image": image.copy()}, key)["image"]

    def apply(self, sample: Sample, key: int, annotations: Annotations | None = None) -> Sample:
        """Transforms a sample: `image`, and the entries of any annotations. The image comes back as uint8 H×W×3.

        Call it within `generators_restored`, since it may seed the global generators.
        Raises ValueError, naming the transform that failed.
        """
        if not self._seeds_globals:
            return self._apply(sample, key, annotations)
        seed_generators(key)
        return self._held.run(self._transforms, lambda own: self._apply(own, key, annotations), sample, key)

    def _apply(self, sample: Sample, key: int, annotations: Annotations | None) -> Sample:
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


def _adapt(transform: Transform, setting: str, entries: tuple[str, ...]) -> Adapted:
    """Wraps a transform of any kind, so that all are called alike. `entries` are those of the annotations."""
    function: Any = transform.function
    name = type(function).__name__
    if isinstance(function, OwnTransform):
        return partial(_apply_own, function)
    if origin.role(function) == "mix":
        raise HeadraceError(f"{setting} takes one image at a time. Set batch_mix.mixup or batch_mix.cutmix instead.")
    if hasattr(function, "set_random_state"):
        return partial(_through_library, partial(_apply_albumentations, _with_annotations(function, entries)))
    if origin.is_built_on_v2(function):  # which would pass a NumPy image on untouched
        return partial(_through_library, partial(_apply_to_tensors, function))
    if origin.needs_pillow(function):
        if entries and origin.role(function) != "colour":
            raise HeadraceError(f"{setting}: {name} would leave `{entries[0]}` behind. Take one from {origin.V2}.")
        return partial(_apply_to_pillow, function)
    if not callable(function):
        raise HeadraceError(f"{setting}: {name} is not callable. Give it a `__call__(image)`.")
    return partial(_apply_callable, transform)


def _through_library(apply: Adapted, sample: Sample, call: Call) -> Sample:
    if not call.annotations:
        return apply(sample, call)
    return call.annotations.from_library(apply(call.annotations.to_library(sample), call))


def _apply_own(transform: OwnTransform, sample: Sample, call: Call) -> Sample:
    images = np.array(sample["image"])[None]
    for op in transform.ops:
        keys = derive(int(call.rng.integers(2**63)))
        if call.annotations and (geometry := op.geometry(np.array([images.shape[1:3]]), keys)):
            sample = call.annotations.moved(sample, geometry)
        images = op.apply(images, keys)
    return sample | {"image": images[0]}


def _with_annotations(transform: Any, entries: tuple[str, ...]) -> Any:
    """albumentations moves boxes and points only within a `Compose`."""
    if not entries:
        return transform
    import albumentations

    boxes = albumentations.BboxParams("pascal_voc", ["labels"], clip=True, filter_invalid_bboxes=True)
    points = albumentations.KeypointParams("xy", remove_invisible=False)
    with warnings.catch_warnings(action="ignore"):  # it warns that a transform of colours leaves boxes alone
        return albumentations.Compose(
            [transform], boxes if "bboxes" in entries else None, points if "keypoints" in entries else None
        )


def _apply_albumentations(transform: Any, sample: Sample, call: Call) -> Sample:
    # Not `set_random_seed`, which gives each transform the same stream: two flips would fire together.
    transform.set_random_state(call.rng, call.python_rng)
    lend_to_albumentations(call.rng, call.python_rng)
    return transform(**sample)


def _apply_callable(transform: Transform, sample: Sample, call: Call) -> Sample:
    """A user's callable gets the image, and `rng` or other entries of the sample if it names them.

    It returns the new image, or a dict of the entries that it changed.
    """
    parameters, image = transform.parameters, sample["image"]
    if "image" in parameters:
        result = transform(**{"rng": call.rng} | sample)
    elif not parameters:
        result = transform.function(image=image)
    else:
        result = transform(image, **{"rng": call.rng} | sample)
    changed = result if isinstance(result, dict) else {"image": result}
    entry = call.annotations.entries[0] if call.annotations else None
    if entry and entry not in parameters and entry not in changed and _has_moved(image, changed.get("image")):
        raise ValueError(f"it moved the image, so it must also take `{entry}`, and return both in a dict")
    return sample | changed


def _has_moved(before: Any, after: Any) -> bool:
    """Whether an image has plainly been resized, cropped, mirrored or turned."""
    if not (isinstance(before, np.ndarray) and isinstance(after, np.ndarray)) or after.ndim != before.ndim:
        return False
    rows, columns = (slice(min(sides)) for sides in zip(before.shape[:2], after.shape, strict=False))

    def is_same(image: np.ndarray) -> bool:
        ours, theirs = image[rows, columns], after[rows, columns]
        return np.array_equal(ours[::16, ::16], theirs[::16, ::16]) and np.array_equal(ours, theirs)  # mostly, one look

    turned = (before[::-1], before[:, ::-1], before[::-1, ::-1], np.rot90(before), np.rot90(before, -1))
    # Cutting or padding only the far sides moves nothing.
    return not is_same(before) and (before.shape[:2] != after.shape[:2] or any(map(is_same, turned)))


def _apply_to_pillow(transform: Any, sample: Sample, call: Call) -> Sample:
    if not isinstance(image := sample["image"], np.ndarray):  # the list has made the conversion itself
        return sample | {"image": transform(image)}
    result = transform(Image.fromarray(image))
    return sample | {"image": np.array(result) if isinstance(result, Image.Image) else result}


def _apply_to_tensors(transform: Any, sample: Sample, call: Call) -> Sample:
    """Runs a torchvision transform on the image as a C×H×W tensor, and turns a tensor result back into H×W×C."""
    torch, image = sys.modules["torch"], sample["image"]  # torchvision has imported it
    if not isinstance(image, np.ndarray):
        result = {"image": transform(image)}
    else:
        tensor = torch.tensor(np.atleast_3d(image).copy()).permute(2, 0, 1)
        result = transform(_as_tv_tensors(tensor, sample)) if call.annotations else {"image": transform(tensor)}
    if torch.is_tensor(result["image"]):
        result["image"] = result["image"].permute(1, 2, 0).contiguous()
    sample = sample | {name: value.numpy() if torch.is_tensor(value) else value for name, value in result.items()}
    if "bboxes" in result:  # torchvision keeps the boxes that it has cut away
        corners = clipped(sample["bboxes"][None], np.array([np.shape(sample["image"])[:2]]))[0]
        return without_empty_boxes(sample, corners)
    return sample


def _as_tv_tensors(image: Any, sample: Sample) -> Sample:
    tv_tensors, size = sys.modules["torchvision.tv_tensors"], tuple(image.shape[1:])
    wrappers = {
        "bboxes": lambda boxes: tv_tensors.BoundingBoxes(boxes.reshape(-1, 4), format="XYXY", canvas_size=size),
        "keypoints": partial(tv_tensors.KeyPoints, canvas_size=size),
        "mask": tv_tensors.Mask,
    }
    tensors = {"image": tv_tensors.Image(image)}
    for name in sample.keys() - {"image"}:
        wrap = wrappers.get(name, sys.modules["torch"].tensor)
        tensors[name] = wrap(np.array(sample[name], np.int64 if name == "labels" else np.float32))
    return tensors
