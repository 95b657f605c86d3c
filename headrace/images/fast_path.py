"""Recognises the transforms that have a fast path. `libraries/` lists them."""

from typing import Any

from headrace.config.section import Target
from headrace.config.targets import INSTANCE, arguments, instantiate
from headrace.images.framing import OwnTransform
from headrace.images.libraries import albumentations, timm, torchvision
from headrace.images.ops import Op
from headrace.images.pixel_ops import PixelOp, Sometimes

V2 = "torchvision.transforms.v2"
_OWN = ("headrace.Letterbox", "headrace.Cover")


def transform_name(target: Target) -> str | None:
    """Returns the class name of an albumentations target, or None for any other and for one that holds an object."""
    parts = str(target.get("_target_")).split(".")
    return parts[-1] if parts[0] == "albumentations" and INSTANCE not in target else None


def torchvision_name(target: Target) -> str | None:
    """The same for a transform of torchvision's, v2 or older."""
    module, _, name = str(target.get("_target_")).rpartition(".")
    return name if module in (V2, "torchvision.transforms") and INSTANCE not in target else None


def is_timms(transform: Any) -> bool:
    return type(transform).__module__.startswith("timm.data.")


def fast_ops(target: Target) -> list[Op] | None:
    """Returns the operations that do a transform's work, or None if it, or one of its arguments, has no fast path."""
    if name := transform_name(target):
        return albumentations.REGISTRY.ops(name, arguments(target))
    if name := torchvision_name(target):
        given = arguments(target) if target["_target_"].startswith(V2) else torchvision.as_v2(name, arguments(target))
        return _sometimes(target) if name == "RandomApply" else torchvision.REGISTRY.ops(name, given)
    transform = instantiate(target, "augment") if target.get("_target_") in _OWN else target.get(INSTANCE)
    if isinstance(transform, OwnTransform):
        return transform.ops
    return timm.ops_of(transform) if is_timms(transform) else None


def _sometimes(target: Target) -> list[Op] | None:
    """torchvision's `RandomApply`, if all that it holds keeps the size."""
    given = {"p": 0.5} | arguments(target)
    inner, p = given.get("transforms"), given["p"]
    if len(given) != 2 or not isinstance(inner, list) or not (isinstance(p, int | float) and 0 <= p <= 1):
        return None
    each = [fast_ops(own) if isinstance(own, dict) else None for own in inner]
    ops = [op for own in each for op in own or ()]
    return None if None in each or not all(isinstance(op, PixelOp) for op in ops) else [Sometimes(tuple(ops), p)]
