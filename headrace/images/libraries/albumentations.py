"""The transforms of albumentations that have a fast path."""

from functools import partialmethod
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from headrace.images import ops
from headrace.images.libraries.base import Always, Ascending, Fill, Library, Padding, Range, Share, colour, margins
from headrace.images.pixel_ops import Cutout

Interpolation = Literal[0, 1, 2, 3, 4, 5, 6]  # cv2.INTER_*
Border = Literal[0, 1, 2, 3, 4]  # cv2.BORDER_*


class Albumentations(Library):
    """A transform that is added here would draw other numbers, and so change the batches that a seed gives."""

    def RandomResizedCrop(
        self,
        size: tuple[PositiveInt, PositiveInt],
        scale: Annotated[tuple[Share, Share], Ascending] = (0.08, 1.0),
        ratio: Range = (3 / 4, 4 / 3),
        interpolation: Interpolation = 1,
        p: Always = 1,
    ) -> list[ops.Op]:
        return [ops.RandomResizedCrop(size, interpolation, scale, ratio)]

    def RandomSizedBBoxSafeCrop(
        self,
        height: PositiveInt,
        width: PositiveInt,
        erosion_rate: Annotated[float, Field(ge=0, le=0)] = 0,
        interpolation: Interpolation = 1,
        p: Always = 1,
    ) -> list[ops.Op]:
        return [ops.BoxSafeCrop((height, width), interpolation)]

    def Resize(
        self, height: PositiveInt, width: PositiveInt, interpolation: Interpolation = 1, p: Always = 1
    ) -> list[ops.Op]:
        return [ops.Resize((height, width), interpolation)]

    def SmallestMaxSize(self, max_size: PositiveInt, interpolation: Interpolation = 1, p: Always = 1) -> list[ops.Op]:
        return [ops.ResizeToFrame((max_size, max_size), interpolation, covers=True)]

    def _crop(
        self,
        random: bool,
        /,
        height: PositiveInt,
        width: PositiveInt,
        pad_if_needed: bool = False,
        border_mode: Border = 0,
        fill: Fill = 0,
        p: Always = 1,
    ) -> list[ops.Op]:
        padding = self.PadIfNeeded(height, width, border_mode=border_mode, fill=fill) if pad_if_needed else []
        return [*padding, ops.Crop(height, width, random)]

    RandomCrop, CenterCrop = partialmethod(_crop, True), partialmethod(_crop, False)
    HorizontalFlip, VerticalFlip = partialmethod(Library._flip, True), partialmethod(Library._flip, False)

    def Pad(self, padding: Padding = 0, fill: Fill = 0, border_mode: Border = 0, p: Always = 1) -> list[ops.Op]:
        return [ops.Pad(margins(padding), (0, 0), border_mode, colour(fill))]

    def PadIfNeeded(
        self,
        min_height: PositiveInt = 1024,
        min_width: PositiveInt = 1024,
        position: Literal["center"] = "center",
        border_mode: Border = 0,
        fill: Fill = 0,
        p: Always = 1,
    ) -> list[ops.Op]:
        return [ops.Pad((0, 0, 0, 0), (min_height, min_width), border_mode, colour(fill))]

    def CoarseDropout(
        self,
        num_holes_range: Annotated[tuple[PositiveInt, PositiveInt], Ascending] = (1, 2),
        hole_height_range: Range = (0.1, 0.2),
        hole_width_range: Range = (0.1, 0.2),
        fill: Fill = 0,
        p: Share = 0.5,
    ) -> list[ops.Op]:
        return [Cutout(num_holes_range, hole_height_range, hole_width_range, colour(fill), p)]
