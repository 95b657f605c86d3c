"""Wraps a transform of any supported kind, so that the per-image path calls all alike."""

import inspect
import random
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from headrace.errors import HeadraceError
from headrace.images.annotations import Annotations, Sample
from headrace.images.boxes import clipped, without_empty_boxes
from headrace.images.framing import OwnTransform
from headrace.images.libraries.origin import TIMM, V1, V2, is_built_on_v2, origin
from headrace.order.draws import derive
from headrace.samples.global_random import lend_to_albumentations
from headrace.transforms.base import Transform

# Transforms that take Pillow's images, and leave everything where it is.
_OF_COLOURS_ALONE = ("ColorJitter", "GaussianBlur", "Grayscale", "RandomGrayscale", "RandomSolarize", "RandomPosterize")


class Call(NamedTuple):
    """What one row's transforms share."""

    rng: np.random.Generator
    python_rng: random.Random
    annotations: Annotations | None


Adapted = Callable[[Sample, Call], Sample]


def adapt(transform: Transform, setting: str, entries: tuple[str, ...]) -> Adapted:
    """`entries` are those of the annotations that follow the image."""
    function: Any = transform.function
    name = type(function).__name__
    if isinstance(function, OwnTransform):
        return partial(_apply_own, function)
    if name in ("MixUp", "CutMix", "Mixup"):
        raise HeadraceError(f"{setting} takes one image at a time. Set batch_mix.mixup or batch_mix.cutmix instead.")
    if hasattr(function, "set_random_state"):
        return partial(_through_library, partial(_apply_albumentations, _with_annotations(function, entries)))
    if is_built_on_v2(function):  # which would pass a NumPy image on untouched
        return partial(_through_library, partial(_apply_to_tensors, function))
    if _needs_pillow(function):
        if entries and name not in _OF_COLOURS_ALONE:
            raise HeadraceError(f"{setting}: {name} would leave `{entries[0]}` behind. Take one from {V2}.")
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
    elif all(p.kind is p.VAR_KEYWORD for p in parameters.values()):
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


def _needs_pillow(transform: Any) -> bool:
    """Whether this is a transform of timm's, or an older one of torchvision's that takes no NumPy image."""
    library, name = origin(transform)
    if library not in (V1, V2):
        return library == TIMM
    if name == "Compose":
        return any(map(_needs_pillow, transform.transforms[:1]))
    if name == "Lambda":  # one from a config holds a `partial`, and gets the array like any callable there
        return inspect.isfunction(transform.lambd) and library == V1
    return name not in ("ToPILImage", "ToTensor")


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
