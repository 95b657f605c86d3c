"""Headrace's own two transforms, which bring an image of any shape to one size without stretching it."""

from typing import Literal

import cv2
from pydantic import validate_call

from headrace.images import ops
from headrace.images.libraries.base import Fill, colour
from headrace.images.libraries.torchvision import Filter, LanczosFilter, Size, resize_filter


class OwnTransform:
    """A transform that is nothing but operations of the fast path. They also run when that is switched off."""

    def __init__(self, *own_ops: ops.Op) -> None:
        self.ops = list(own_ops)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.ops})"


class Letterbox(OwnTransform):
    """Resizes an image to just fit inside `size`, a side or a height and a width, and pads it to that with `fill`."""

    @validate_call
    def __init__(
        self,
        size: Size,
        fill: Fill = 114,
        position: Literal["center", "top_left"] = "center",
        interpolation: Filter = "bilinear",
        antialias: bool = False,
    ) -> None:
        super().__init__(
            ops.ResizeToFrame(size, resize_filter(interpolation, antialias), covers=False),
            ops.Pad((0, 0, 0, 0), size, cv2.BORDER_CONSTANT, colour(fill), centred=position == "center"),
        )


class Cover(OwnTransform):
    """Resizes an image to just cover `size`, a side or a height and a width. A crop must follow."""

    @validate_call
    def __init__(self, size: Size, interpolation: Filter | LanczosFilter = "bilinear", antialias: bool = False) -> None:
        super().__init__(ops.ResizeToFrame(size, resize_filter(interpolation, antialias), covers=True))
