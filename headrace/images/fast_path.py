"""Recognises the transforms that have a fast path. `libraries/` lists them."""

from typing import Annotated

from pydantic import Strict, ValidationError, validate_call

from headrace.config.section import Target
from headrace.config.targets import arguments, instance, instantiate
from headrace.images.framing import OwnTransform
from headrace.images.libraries import albumentations, timm, torchvision
from headrace.images.libraries.origin import TIMM, V2, albumentations_name, origin, torchvision_name
from headrace.images.libraries.registry import Share
from headrace.images.ops import Op
from headrace.images.pixel_ops import PixelOp, Sometimes


def fast_ops(target: Target) -> list[Op] | None:
    """Returns the operations that do a transform's work, or None if it, or one of its arguments, has no fast path."""
    given = arguments(target)
    if name := albumentations_name(target):
        factory = albumentations.FACTORIES.get(name)
    elif name := torchvision_name(target):
        factory = _random_apply if name == "RandomApply" else torchvision.FACTORIES.get(name)
        given = given if target["_target_"].startswith(V2) else torchvision.as_v2(name, given)
    else:
        is_own = target.get("_target_") in ("headrace.Letterbox", "headrace.Cover")
        transform = instantiate(target, "augment") if is_own else instance(target)
        if isinstance(transform, OwnTransform):
            return transform.ops
        library, name = origin(transform)
        factory, given = timm.FACTORIES.get(name) if library == TIMM else None, {"transform": transform}
    try:
        return factory(**given) if factory else None
    except ValidationError:
        return None


@validate_call
def _random_apply(transforms: Annotated[list[Target], Strict()], p: Share = 0.5) -> list[Op] | None:
    """torchvision's `RandomApply`, if all that it holds keeps the size."""
    each = [fast_ops(target) for target in transforms]
    ops = [op for own in each for op in own or ()]
    return None if None in each or not all(isinstance(op, PixelOp) for op in ops) else [Sometimes(tuple(ops), p)]
