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
from headrace.images.fast_path import V2, is_timms
from headrace.images.framing import OwnTransform
from headrace.order.draws import derive
from headrace.samples.global_random import lend_to_albumentations

# Transforms that take Pillow's images, and leave everything where it is.
_OF_COLOURS_ALONE = ("ColorJitter", "GaussianBlur", "Grayscale", "RandomGrayscale", "RandomSolarize", "RandomPosterize")


class Call(NamedTuple):
    """What one row's transforms share."""

    rng: np.random.Generator
    python_rng: random.Random
    annotations: Annotations | None


Transform = Callable[[Sample, Call], Sample]


def adapt(transform: Any, setting: str, entries: tuple[str, ...]) -> Transform:
    """`entries` are those of the annotations that follow the image."""
    if isinstance(transform, OwnTransform):
        return partial(_apply_own, transform)
    if type(transform).__name__ in ("MixUp", "CutMix", "Mixup"):
        raise HeadraceError(f"{setting} takes one image at a time. Set batch_mix.mixup or batch_mix.cutmix instead.")
    if hasattr(transform, "set_random_state"):
        return _through_library(_adapt_albumentations(transform, entries))
    if _needs_a_tensor(transform):
        return _through_library(partial(_apply_to_tensors, transform))
    if _needs_pillow(transform):
        if entries and type(transform).__name__ not in _OF_COLOURS_ALONE:
            raise HeadraceError(
                f"{setting}: {type(transform).__name__} would leave `{entries[0]}` behind. Take one from {V2}."
            )
        return partial(_apply_to_pillow, transform)
    if not callable(transform):
        raise HeadraceError(f"{setting}: {type(transform).__name__} is not callable. Give it a `__call__(image)`.")
    return _adapt_callable(transform)


def _through_library(transform: Transform) -> Transform:
    def apply(sample: Sample, call: Call) -> Sample:
        if not call.annotations:
            return transform(sample, call)
        return call.annotations.from_library(transform(call.annotations.to_library(sample), call))

    return apply


def _apply_own(transform: OwnTransform, sample: Sample, call: Call) -> Sample:
    images = np.array(sample["image"])[None]
    for op in transform.ops:
        keys = derive(int(call.rng.integers(2**63)))
        if call.annotations and (geometry := op.geometry(np.array([images.shape[1:3]]), keys)):
            sample = call.annotations.moved(sample, geometry)
        images = op.apply(images, keys)
    return sample | {"image": images[0]}


def _adapt_albumentations(transform: Any, entries: tuple[str, ...]) -> Transform:
    if entries:
        import albumentations

        options = {}
        if "bboxes" in entries:
            options["bbox_params"] = albumentations.BboxParams(
                "pascal_voc", ["labels"], clip=True, filter_invalid_bboxes=True
            )
        if "keypoints" in entries:
            options["keypoint_params"] = albumentations.KeypointParams("xy", remove_invisible=False)
        with warnings.catch_warnings(action="ignore"):  # it warns that a transform of colours leaves boxes alone
            transform = albumentations.Compose([transform], **options)

    def apply(sample: Sample, call: Call) -> Sample:
        # Not `set_random_seed`, which gives each transform the same stream: two flips would fire together.
        transform.set_random_state(call.rng, call.python_rng)
        lend_to_albumentations(call.rng, call.python_rng)
        return transform(**sample)

    return apply


def _adapt_callable(transform: Any) -> Transform:
    """Wraps a user's callable, which gets the image, and `rng` or other entries of the sample if it names them.

    It returns the new image, or a dict of the entries that it changed.
    """
    parameters = inspect.signature(getattr(transform, "forward", transform)).parameters
    image_by_keyword = "image" in parameters or all(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def apply(sample: Sample, call: Call) -> Sample:
        offered = {"rng": call.rng, **sample}
        extra = {name: value for name, value in offered.items() if name in parameters and name != "image"}
        result = transform(image=sample["image"], **extra) if image_by_keyword else transform(sample["image"], **extra)
        changed = result if isinstance(result, dict) else {"image": result}
        entry = call.annotations.entries[0] if call.annotations else None
        is_left = entry and entry not in parameters and entry not in changed
        if is_left and _has_moved(sample["image"], changed.get("image")):
            raise ValueError(f"it moved the image, so it must also take `{entry}`, and return both in a dict")
        return sample | changed

    return apply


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


def _needs_a_tensor(transform: Any) -> bool:
    """Whether this is a torchvision v2 transform, which would pass a NumPy image on untouched.

    So would a subclass of one, and a container of such. Their `Lambda` does not count, since it is the user's own code.
    """
    if type(transform).__name__ == "Lambda":
        return False
    code = [transform.func] if isinstance(transform, partial) else [transform, *type(transform).__mro__]
    if any(str(getattr(part, "__module__", "")).startswith(V2) for part in code):
        return True
    inner = transform.children() if hasattr(transform, "children") else ()
    return any(map(_needs_a_tensor, [*inner, *getattr(transform, "transforms", ())]))


def _needs_pillow(transform: Any) -> bool:
    """Whether this is a transform of timm's, or an older one of torchvision's that takes no NumPy image."""
    kind = type(transform)
    if not kind.__module__.startswith("torchvision.transforms."):
        return is_timms(transform)
    if kind.__name__ == "Compose":
        return any(map(_needs_pillow, transform.transforms[:1]))
    if kind.__name__ == "Lambda":  # one from a config holds a `partial`, and gets the array like any callable there
        return inspect.isfunction(transform.lambd) and not kind.__module__.startswith(V2)
    return kind.__name__ not in ("ToPILImage", "ToTensor")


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
