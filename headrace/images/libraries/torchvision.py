"""The transforms of torchvision that have a fast path. Those of v2 and the older ones take the same arguments."""

import math
from functools import partial, partialmethod
from typing import Annotated, Any, Literal

import cv2
from PIL.Image import Resampling
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from headrace.images import adjustments as adjust
from headrace.images import ops
from headrace.images.libraries.base import Ascending, Fill, Library, Padding, Range, Share, Shares, colour, margins
from headrace.images.pixel_ops import Choice, Erase, Jitter, Policy, Sometimes, Strength
from headrace.images.resize import ANTIALIASED

_BORDERS = {
    "constant": cv2.BORDER_CONSTANT,
    "edge": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT_101,
    "symmetric": cv2.BORDER_REFLECT,
}
PLAIN_FILTERS = {
    "nearest": cv2.INTER_NEAREST,
    "nearest-exact": cv2.INTER_NEAREST_EXACT,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
}


def filter_name(value: Any) -> str:
    """torchvision takes a name, an `InterpolationMode`, or Pillow's number."""
    return Resampling(value).name.lower() if isinstance(value, int) else str(getattr(value, "value", value)).lower()


def _alone(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _twice(value: Any) -> Any:
    value = _alone(value)
    return (value, value) if isinstance(value, int | float) else value


Size = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_twice)]
Filter = Annotated[Literal["nearest", "nearest-exact", "bilinear", "bicubic"], BeforeValidator(filter_name)]
LanczosFilter = Annotated[Literal["lanczos"], BeforeValidator(filter_name)]
WarpFilter = Annotated[Literal["nearest", "bilinear", "bicubic"], BeforeValidator(filter_name)]
Border = Literal["constant", "edge", "reflect", "symmetric"]
Factor = Annotated[float, Field(ge=0, le=30)]  # one more than this still fits the 16 bits of `pixels.recolour`
Factors = Factor | Annotated[tuple[Factor, Factor], Ascending] | None
Turn = Annotated[float, Field(ge=-0.5, le=0.5)]
Bins = Annotated[int, Field(ge=2)]


def resize_filter(name: str, antialias: bool | None = True) -> int:
    is_smooth = name in ("bilinear", "bicubic")
    return (
        ANTIALIASED + Resampling[name.upper()]
        if (antialias and is_smooth) or name == "lanczos"
        else PLAIN_FILTERS[name]
    )


def _sometimes(adjustment: adjust.Adjustment, amount: float, p: float) -> list[ops.Op]:
    return [Sometimes((Jitter(((adjustment, (amount, amount)),)),), p)]


def _choices(
    interpolation: str, fill: Fill | None, *, shear: float, shift: float, degrees: float, factor: float, bits: int
) -> tuple[Choice, ...]:
    """The fourteen choices of both policies, given the ends of their spans. A `shift` below 1 is a share of a side."""

    def warp(pose: adjust.Pose, span: float, **options: Any) -> Choice:
        adjustment = adjust.Warp(pose, PLAIN_FILTERS[interpolation], colour(fill or 0))
        return Choice((adjustment,), span=span, signed=True, **options)

    enhancements = adjust.brightness, adjust.saturation, adjust.contrast, adjust.sharpness
    return (
        *(Choice((adjustment,)) for adjustment in (adjust.identity, adjust.autocontrast, adjust.equalize)),
        *(Choice((adjustment,), 1, factor, signed=True) for adjustment in enhancements),
        Choice((adjust.posterize,), 8, -bits, rounding=round),
        Choice((adjust.solarize,), 255, -255),
        warp(adjust.shear_x, shear),
        warp(adjust.shear_y, shear),
        warp(adjust.shift_x, shift, side=1 if shift < 1 else None, rounding=int),
        warp(adjust.shift_y, shift, side=0 if shift < 1 else None, rounding=int),
        warp(adjust.rotate, degrees),
    )


class Torchvision(Library):
    def ToImage(self) -> list[ops.Op]:
        return []

    # These too have nothing to do: images are always uint8 RGB, and empty boxes are always dropped.
    ToPureTensor = PILToTensor = RGB = Identity = SanitizeBoundingBoxes = ToImage

    def ToDtype(self, dtype: Literal["uint8", "torch.uint8"], scale: bool = False) -> list[ops.Op]:
        return []

    def RandomResizedCrop(
        self,
        size: Size,
        scale: Shares = (0.08, 1.0),
        ratio: Range = (3 / 4, 4 / 3),
        interpolation: Filter = "bilinear",
        antialias: bool | None = True,
    ) -> list[ops.Op]:
        return [ops.RandomResizedCrop(size, resize_filter(interpolation, antialias), scale, ratio)]

    def Resize(
        self,
        size: Annotated[PositiveInt | tuple[PositiveInt, PositiveInt] | None, BeforeValidator(_alone)],
        interpolation: Filter = "bilinear",
        max_size: PositiveInt | None = None,
        antialias: bool | None = True,
    ) -> list[ops.Op] | None:
        kind = resize_filter(interpolation, antialias)
        if isinstance(size, tuple):
            return None if max_size else [ops.Resize(size, kind)]
        makes_sense = (size or 0) < max_size if max_size else size
        return [ops.ResizeSides(size or 0, kind, max_size)] if makes_sense else None

    def CenterCrop(self, size: Size) -> list[ops.Op]:
        padding = ops.PadForCrop((0, 0, 0, 0), size, cv2.BORDER_CONSTANT, (0, 0, 0))
        return [padding, ops.Crop(*size, random=False, rounds_to_even=True)]

    def RandomCrop(
        self,
        size: Size,
        padding: Padding | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: Border = "constant",
    ) -> list[ops.Op] | None:
        if padding and pad_if_needed and padding_mode != "constant":
            return None
        pads = self.Pad(padding, fill, padding_mode) if padding else []
        if pad_if_needed:
            pads.append(ops.PadForCrop((0, 0, 0, 0), size, _BORDERS[padding_mode], colour(fill), random=True))
        return [*pads, ops.Crop(*size, random=True)]

    def Pad(self, padding: Padding, fill: Fill = 0, padding_mode: Border = "constant") -> list[ops.Op]:
        return [ops.Pad(margins(padding), (0, 0), _BORDERS[padding_mode], colour(fill))]

    RandomHorizontalFlip, RandomVerticalFlip = partialmethod(Library._flip, True), partialmethod(Library._flip, False)

    def ColorJitter(
        self,
        brightness: Factors = None,
        contrast: Factors = None,
        saturation: Factors = None,
        hue: Annotated[Turn, Field(ge=0)] | Annotated[tuple[Turn, Turn], Ascending] | None = None,
    ) -> list[ops.Op]:
        factors = {adjust.brightness: brightness, adjust.contrast: contrast, adjust.saturation: saturation}
        ranges: dict[adjust.Adjustment, tuple[float, float]] = {
            adjustment: value if isinstance(value, tuple) else (max(0, 1 - value), 1 + value)
            for adjustment, value in factors.items()
            if value
        }
        if hue:
            ranges[adjust.hue] = hue if isinstance(hue, tuple) else (-hue, hue)
        return [Jitter(tuple(ranges.items()))] if ranges else []

    def RandomGrayscale(self, p: Share = 0.1) -> list[ops.Op]:
        return _sometimes(adjust.saturation, 0, p)

    def RandomSolarize(self, threshold: Annotated[float, Field(ge=0, le=255)], p: Share = 0.5) -> list[ops.Op]:
        return _sometimes(adjust.solarize, threshold, p)

    def GaussianBlur(
        self,
        kernel_size: Size,
        sigma: Annotated[tuple[PositiveFloat, PositiveFloat], BeforeValidator(_twice), Ascending] = (0.1, 2.0),
    ) -> list[ops.Op] | None:
        blur = partial(adjust.gaussian_blur, most_taps=kernel_size)
        return [Jitter(((blur, sigma),))] if all(taps % 2 for taps in kernel_size) else None

    def RandomErasing(
        self,
        p: Share = 0.5,
        scale: Shares = (0.02, 0.33),
        ratio: Range = (0.3, 3.3),
        value: Annotated[Fill, BeforeValidator(_alone)] = 0,
        inplace: bool = False,
    ) -> list[ops.Op]:
        """Only as it acts on uint8 pixels. `normalize.py` has the case in which it follows a `Normalize`."""
        return [Erase(p, scale, ratio, colour(value))]

    def RandAugment(
        self,
        num_ops: NonNegativeInt = 2,
        magnitude: NonNegativeInt = 9,
        num_magnitude_bins: Bins = 31,
        interpolation: WarpFilter = "nearest",
        fill: Fill | None = None,
    ) -> list[ops.Op] | None:
        choices = _choices(interpolation, fill, shear=0.3, shift=150 / 331, degrees=30, factor=0.9, bits=4)
        strength = Strength(magnitude / (num_magnitude_bins - 1))
        return [Policy(choices, num_ops, strength)] if magnitude < num_magnitude_bins else None

    def TrivialAugmentWide(
        self, num_magnitude_bins: Bins = 31, interpolation: WarpFilter = "nearest", fill: Fill | None = None
    ) -> list[ops.Op]:
        choices = _choices(interpolation, fill, shear=0.99, shift=32, degrees=135, factor=0.99, bits=6)
        return [Policy(choices, 1, Strength(1, math.inf, bins=num_magnitude_bins))]
