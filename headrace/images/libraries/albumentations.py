"""The transforms of albumentations that have a fast path.

A transform that is added here would draw other numbers than before, and so change the batches that a seed gives.
"""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from headrace.images import ops
from headrace.images.libraries.registry import (
    Always,
    Ascending,
    Factories,
    Fill,
    Padding,
    Range,
    Share,
    colour,
    flip,
    margins,
)
from headrace.images.pixel_ops import Cutout

FACTORIES = Factories()
Interpolation = Literal[0, 1, 2, 3, 4, 5, 6]  # cv2.INTER_*
Border = Literal[0, 1, 2, 3, 4]  # cv2.BORDER_*


@FACTORIES.stands_for("RandomResizedCrop")
def _random_resized_crop(
    size: tuple[PositiveInt, PositiveInt],
    scale: Annotated[tuple[Share, Share], Ascending] = (0.08, 1.0),
    ratio: Range = (3 / 4, 4 / 3),
    interpolation: Interpolation = 1,
    p: Always = 1,
) -> list[ops.Op]:
    return [ops.RandomResizedCrop(size, interpolation, scale, ratio)]


@FACTORIES.stands_for("RandomSizedBBoxSafeCrop")
def _box_safe_crop(
    height: PositiveInt,
    width: PositiveInt,
    erosion_rate: Annotated[float, Field(ge=0, le=0)] = 0,
    interpolation: Interpolation = 1,
    p: Always = 1,
) -> list[ops.Op]:
    return [ops.BoxSafeCrop((height, width), interpolation)]


@FACTORIES.stands_for("Resize")
def _resize(height: PositiveInt, width: PositiveInt, interpolation: Interpolation = 1, p: Always = 1) -> list[ops.Op]:
    return [ops.Resize((height, width), interpolation)]


@FACTORIES.stands_for("SmallestMaxSize")
def _smallest_max_size(max_size: PositiveInt, interpolation: Interpolation = 1, p: Always = 1) -> list[ops.Op]:
    return [ops.Resize(max_size, interpolation)]


@FACTORIES.stands_for("RandomCrop", True)
@FACTORIES.stands_for("CenterCrop", False)
def _crop(
    random: bool,
    /,
    height: PositiveInt,
    width: PositiveInt,
    pad_if_needed: bool = False,
    border_mode: Border = 0,
    fill: Fill = 0,
    p: Always = 1,
) -> list[ops.Op]:
    padding = _pad_if_needed(height, width, border_mode=border_mode, fill=fill) if pad_if_needed else []
    return [*(padding or []), ops.Crop(height, width, random)]


FACTORIES.stands_for("HorizontalFlip", True)(flip)
FACTORIES.stands_for("VerticalFlip", False)(flip)


@FACTORIES.stands_for("Pad")
def _pad(padding: Padding = 0, fill: Fill = 0, border_mode: Border = 0, p: Always = 1) -> list[ops.Op]:
    return [ops.Pad(margins(padding), (0, 0), border_mode, colour(fill))]


@FACTORIES.stands_for("PadIfNeeded")
def _pad_if_needed(
    min_height: PositiveInt = 1024,
    min_width: PositiveInt = 1024,
    position: Literal["center"] = "center",
    border_mode: Border = 0,
    fill: Fill = 0,
    p: Always = 1,
) -> list[ops.Op]:
    return [ops.Pad((0, 0, 0, 0), (min_height, min_width), border_mode, colour(fill))]


@FACTORIES.stands_for("CoarseDropout")
def _coarse_dropout(
    num_holes_range: Annotated[tuple[PositiveInt, PositiveInt], Ascending] = (1, 2),
    hole_height_range: Range = (0.1, 0.2),
    hole_width_range: Range = (0.1, 0.2),
    fill: Fill = 0,
    p: Share = 0.5,
) -> list[ops.Op]:
    return [Cutout(num_holes_range, hole_height_range, hole_width_range, colour(fill), p)]
