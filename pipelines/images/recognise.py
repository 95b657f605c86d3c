"""Recognises the albumentations transforms that have a fast path, without importing albumentations.

Each function has the name, arguments and defaults of its transform, and accepts only the values that it
reproduces. Anything else, mistakes included, is left to albumentations itself.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError, validate_call

from pipelines.core.errors import HeadraceError
from pipelines.images import ops
from pipelines.settings import Target
from pipelines.targets import arguments


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the range is reversed")
    return pair


Byte = Annotated[int, Field(ge=0, le=255)]
Share = Annotated[float, Field(ge=0, le=1)]
Always = Annotated[float, Field(ge=1, le=1)]
Ascending = AfterValidator(_ascending)
Range = Annotated[tuple[PositiveFloat, PositiveFloat], Ascending]
Fill = Byte | tuple[Byte, Byte, Byte]
Interpolation = Literal[0, 1, 2, 3, 4, 5, 6]
Border = Literal[0, 1, 2, 3, 4]
Padding = (
    NonNegativeInt
    | tuple[NonNegativeInt, NonNegativeInt]
    | Annotated[list[NonNegativeInt], Field(min_length=4, max_length=4)]
)

_FAST: dict[str, Callable[..., list[ops.Op]]] = {}


def _stands_for(name: str) -> Callable[[Callable[..., list[ops.Op]]], Callable[..., list[ops.Op]]]:
    return lambda function: _FAST.setdefault(name, validate_call(function))


def _colour(fill: Fill) -> ops.Colour:
    return (fill, fill, fill) if isinstance(fill, int) else fill


@_stands_for("RandomResizedCrop")
def _random_resized_crop(
    size: tuple[PositiveInt, PositiveInt],
    scale: Annotated[tuple[Share, Share], Ascending] = (0.08, 1.0),
    ratio: Range = (3 / 4, 4 / 3),
    interpolation: Interpolation = 1,
    p: Always = 1,
) -> list[ops.Op]:
    return [ops.RandomResizedCrop(size, interpolation, scale, ratio)]


@_stands_for("RandomSizedBBoxSafeCrop")
def _box_safe_crop(
    height: PositiveInt,
    width: PositiveInt,
    erosion_rate: Annotated[float, Field(ge=0, le=0)] = 0,
    interpolation: Interpolation = 1,
    p: Always = 1,
) -> list[ops.Op]:
    return [ops.BoxSafeCrop((height, width), interpolation)]


@_stands_for("Resize")
def _resize(height: PositiveInt, width: PositiveInt, interpolation: Interpolation = 1, p: Always = 1) -> list[ops.Op]:
    return [ops.Resize((height, width), interpolation)]


@_stands_for("SmallestMaxSize")
def _smallest_max_size(max_size: PositiveInt, interpolation: Interpolation = 1, p: Always = 1) -> list[ops.Op]:
    return [ops.Resize(max_size, interpolation)]


def _crop(random: bool) -> Callable[..., list[ops.Op]]:
    def crop(
        height: PositiveInt,
        width: PositiveInt,
        pad_if_needed: bool = False,
        border_mode: Border = 0,
        fill: Fill = 0,
        p: Always = 1,
    ) -> list[ops.Op]:
        padding = _pad_if_needed(height, width, border_mode=border_mode, fill=fill) if pad_if_needed else []
        return [*padding, ops.Crop(height, width, random)]

    return crop


def _flip(horizontal: bool) -> Callable[..., list[ops.Op]]:
    def flip(p: Share = 0.5) -> list[ops.Op]:
        return [ops.Flip(horizontal, p)]

    return flip


_stands_for("RandomCrop")(_crop(random=True))
_stands_for("CenterCrop")(_crop(random=False))
_stands_for("HorizontalFlip")(_flip(horizontal=True))
_stands_for("VerticalFlip")(_flip(horizontal=False))


@_stands_for("Pad")
def _pad(padding: Padding = 0, fill: Fill = 0, border_mode: Border = 0, p: Always = 1) -> list[ops.Op]:
    left, top, right, bottom = ([padding] * 4 if isinstance(padding, int) else [*padding, *padding])[:4]
    return [ops.Pad((top, bottom, left, right), (0, 0), border_mode, _colour(fill))]


@_stands_for("PadIfNeeded")
def _pad_if_needed(
    min_height: PositiveInt = 1024,
    min_width: PositiveInt = 1024,
    position: Literal["center"] = "center",
    border_mode: Border = 0,
    fill: Fill = 0,
    p: Always = 1,
) -> list[ops.Op]:
    return [ops.Pad((0, 0, 0, 0), (min_height, min_width), border_mode, _colour(fill))]


@_stands_for("CoarseDropout")
def _coarse_dropout(
    num_holes_range: Annotated[tuple[PositiveInt, PositiveInt], Ascending] = (1, 2),
    hole_height_range: Range = (0.1, 0.2),
    hole_width_range: Range = (0.1, 0.2),
    fill: Fill = 0,
    p: Share = 0.5,
) -> list[ops.Op]:
    return [ops.Cutout(num_holes_range, hole_height_range, hole_width_range, _colour(fill), p)]


def transform_name(target: Target) -> str | None:
    """The class name, if the target is one of albumentations' own."""
    package, *_, name = f"{target.get('_target_')}".split(".") * 2
    return name if package == "albumentations" else None


def fast_ops(target: Target) -> list[ops.Op] | None:
    try:
        return _FAST[name](**arguments(target)) if (name := transform_name(target)) in _FAST else None
    except ValidationError:
        return None


class Normalize(NamedTuple):
    """The device step: `(pixel / 255 - mean) / std`, channel by channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@validate_call
def _normalize(
    mean: float | tuple[float] | tuple[float, float, float] = (0.485, 0.456, 0.406),
    std: PositiveFloat | tuple[PositiveFloat] | tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (
        0.229,
        0.224,
        0.225,
    ),
    max_pixel_value: PositiveFloat = 255,
    normalization: Literal["standard"] = "standard",
    p: Always = 1,
) -> Normalize:
    def scaled(value: Any) -> tuple[float, ...]:
        return tuple(
            part * (max_pixel_value / 255) for part in ([value] * 3 if isinstance(value, float) else value * 3)[:3]
        )

    return Normalize(scaled(mean), scaled(std))


def split_device_step(steps: tuple[Target, ...], setting: str) -> tuple[tuple[Target, ...], Normalize]:
    """The steps that run on the CPU, and what a closing `Normalize` and `ToTensorV2` ask of the device."""
    normalize = _normalize()
    if steps and transform_name(steps[-1]) == "ToTensorV2":
        steps = steps[:-1]
    if steps and transform_name(steps[-1]) == "Normalize":
        try:
            steps, normalize = steps[:-1], _normalize(**arguments(steps[-1]))
        except ValidationError as error:
            raise HeadraceError(
                f"{setting}: Normalize runs on the device, with a fixed mean and std and p=1; "
                f"it cannot take that `{error.errors()[0]['loc'][0]}`."
            ) from None
    if early := {"Normalize", "ToTensorV2"} & set(map(transform_name, steps)):
        raise HeadraceError(
            f"{setting}: {min(early)} must close the list, since images travel as uint8. Move it there."
        )
    return steps, normalize
