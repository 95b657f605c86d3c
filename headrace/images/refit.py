"""Fits a list of transforms to the height and width of a bucket, so that they stretch no image more than they did."""

from typing import Any

import cv2
import numpy as np

from headrace.config.section import Target
from headrace.config.targets import INSTANCE
from headrace.images.evaluation import Transforms
from headrace.images.libraries import origin

Size = tuple[int, int]  # height, width

_USUAL_RATIO = (3 / 4, 4 / 3)  # of a random resized crop, in both libraries
_TAKE_A_SIZE = ("Resize", "Letterbox", "Cover", "PadIfNeeded")  # as every crop does


def refitted(transforms: Transforms, before: Size, after: Size) -> Transforms:
    """Given transforms that give the size `before`, scales every size in them so that they give `after`."""
    return tuple(target if INSTANCE in target else _refitted(target, before, after) for target in transforms)


def _refitted(target: Target, before: Size, after: Size) -> Target:
    name, scale = str(target.get("_target_")).rpartition(".")[2], np.divide(after, before)

    def scaled(size: Any, factors: Any = scale) -> list[int]:
        return np.maximum(1, np.rint(np.multiply(size, factors))).astype(int).tolist()

    if isinstance(inner := target.get("transforms"), list | tuple):
        return {**target, "transforms": list(refitted(tuple(inner), before, after))}
    if side := _shorter_side(target, name):
        return {"_target_": "headrace.Cover", "size": scaled(after, side / min(before)), **_filter(target)}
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
