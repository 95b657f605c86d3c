"""Finds the operations that do a transform's work on the fast path. `libraries/` lists the transforms that have any."""

from typing import Annotated

from pydantic import Strict, ValidationError

from headrace.config.section import Target
from headrace.images.framing import OwnTransform
from headrace.images.libraries import origin
from headrace.images.libraries.albumentations import Albumentations
from headrace.images.libraries.base import Share, stand_in
from headrace.images.libraries.timm import Timm
from headrace.images.libraries.torchvision import Torchvision
from headrace.images.ops import Op
from headrace.images.pixel_ops import PixelOp, Sometimes


class _NestingTorchvision(Torchvision):
    def RandomApply(self, transforms: Annotated[list[Target], Strict()], p: Share = 0.5) -> list[Op] | None:
        """It has a fast path if all that it holds has one, and keeps the size."""
        each = [fast_ops(target) for target in transforms]
        ops = [op for own in each for op in own or ()]
        return None if None in each or not all(isinstance(op, PixelOp) for op in ops) else [Sometimes(tuple(ops), p)]


_LIBRARIES = {origin.ALBUMENTATIONS: Albumentations, origin.V2: _NestingTorchvision, origin.TIMM: Timm}


def fast_ops(target: Target) -> list[Op] | None:
    """Returns the operations that do a transform's work, or None if it, or one of its arguments, has no fast path."""
    library, name, given = origin.recognised(target)
    if library is None:
        return own.ops if isinstance(own := given["transform"], OwnTransform) else None
    try:
        return method(**given) if (method := stand_in(_LIBRARIES[library], name)) else None
    except ValidationError:
        return None
