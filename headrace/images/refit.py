"""Fits a list of transforms to the height and width of a bucket, so that they stretch no image more than they did."""

from typing import Any

import cv2
import numpy as np

from headrace.config.section import Target
from headrace.config.targets import INSTANCE, instance, live_target
from headrace.errors import HeadraceError
from headrace.images.evaluation import Transforms
from headrace.images.libraries import origin

Size = tuple[int, int]  # height, width

_USUAL_RATIO = (3 / 4, 4 / 3)  # of a random resized crop, in both libraries
_TAKE_A_SIZE = ("Resize", "Letterbox", "Cover", "PadIfNeeded")  # as every crop does
_COVERS_FILTERS = (cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_AREA)


def refitted(transforms: Transforms, before: Size, after: Size) -> Transforms:
    """Given transforms that give the size `before`, scales every size in them so that they give `after`."""
    return tuple(_refitted(target, before, after) for target in transforms)


def _refitted(target: Target, before: Size, after: Size, *, is_inner: bool = False) -> Target:
    name, scale = str(target.get("_target_")).rpartition(".")[2], np.divide(after, before)

    def scaled(size: Any, factors: Any = scale) -> list[int]:
        return np.maximum(1, np.rint(np.multiply(size, factors))).astype(int).tolist()

    if INSTANCE in target:  # a library's object is built anew, but only if it has a size to change
        named = _named(instance(target))
        return changed if named and (changed := _refitted(named, before, after, is_inner=is_inner)) != named else target
    if name == "ScaleJitter":  # which takes the width first
        return {**target, "target_size": scaled(target["target_size"], scale[::-1])}
    if name in ("RandomShortestSize", "RandomResize"):
        sizes = [key for key in ("min_size", "max_size") if target.get(key)]
        return target | {key: scaled(target[key], max(after) / max(before)) for key in sizes}
    if isinstance(inner := target.get("transforms"), list | tuple):
        return {**target, "transforms": [_refitted(own, before, after, is_inner=True) for own in inner]}
    if side := _shorter_side(target, name):
        frame = scaled(after, side / min(before))
        can_cover = not is_inner and target.get("interpolation", cv2.INTER_LINEAR) in _COVERS_FILTERS
        if name == "SmallestMaxSize" and not can_cover:
            return {**target, "max_size": None, "max_size_hw": frame}
        if is_inner:  # no library can call a `Cover`
            raise HeadraceError(
                f"buckets.image_size cannot fit Resize({side}) to each bucket, since it is inside another transform. "
                "Take it out of that, or give it a height and a width."
            )
        return {"_target_": "headrace.Cover", "size": frame, **_filter(target)}
    if origin.role(target) == "fit" and isinstance(target.get("max_size"), int):
        return {**target, "max_size": None, "max_size_hw": scaled(target["max_size"])}
    if origin.role(target) != "crop" and name not in _TAKE_A_SIZE:
        return target
    changed = dict(target)
    if target.get("size"):
        changed["size"] = scaled(target["size"])
    for sides in (("height", "width"), ("min_height", "min_width")):
        if all(map(target.get, sides)):
            changed |= dict(zip(sides, scaled([target[side] for side in sides]), strict=True))
    if name == "RandomResizedCrop":
        changed["ratio"] = (np.array(target.get("ratio", _USUAL_RATIO)) * scale[1] / scale[0]).tolist()
    return changed


def _named(transform: Any) -> Target | None:
    """A target that builds a library's object, with one for each transform inside it."""
    if not origin.library_of(transform):
        return None
    named = origin.as_named(transform, list)
    if named and isinstance(inner := named.get("transforms"), list | tuple):
        return {**named, "transforms": [own if isinstance(own, dict) else live_target(own) for own in inner]}
    return named


def _shorter_side(target: Target, name: str) -> int | None:
    """The length to which a transform brings an image's shorter side, if that is all that it does."""
    if name == "SmallestMaxSize":
        size = target.get("max_size")
    else:
        size = (
            target.get("size") if origin.torchvision_name(target) == "Resize" and not target.get("max_size") else None
        )
    return int(np.ravel(size)[0]) if size and np.size(size) == 1 else None


def _filter(target: Target) -> dict[str, Any]:
    """The arguments with which `Cover` resizes as a library's transform does."""
    if origin.torchvision_name(target):
        return {"antialias": True} | {key: target[key] for key in ("interpolation", "antialias") if key in target}
    given = target.get("interpolation")
    return {
        "interpolation": "bicubic" if given == cv2.INTER_CUBIC else "bilinear",
        "antialias": given == cv2.INTER_AREA,
    }
