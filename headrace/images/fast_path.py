"""Recognises the albumentations transforms that have a fast path, without importing albumentations.

Each registered function has the arguments and defaults of its transform, and returns the operations that do its work.
Its annotations accept only the values that those reproduce. Anything else, mistakes included, is left to
albumentations itself.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError, validate_call

from headrace.config.pipeline_settings import Target
from headrace.config.targets import INSTANCE, arguments
from headrace.errors import HeadraceError
from headrace.images import ops


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the range is reversed")
    return pair


Byte = Annotated[int, Field(ge=0, le=255)]
Share = Annotated[float, Field(ge=0, le=1)]
Always = Annotated[float, Field(ge=1, le=1)]  # a probability that must be 1
Ascending = AfterValidator(_ascending)
Range = Annotated[tuple[PositiveFloat, PositiveFloat], Ascending]
Fill = Byte | tuple[Byte, Byte, Byte]
Interpolation = Literal[0, 1, 2, 3, 4, 5, 6]  # cv2.INTER_*
Border = Literal[0, 1, 2, 3, 4]  # cv2.BORDER_*
Padding = (
    NonNegativeInt
    | tuple[NonNegativeInt, NonNegativeInt]
    | Annotated[list[NonNegativeInt], Field(min_length=4, max_length=4)]
)

_OpFactory = Callable[..., list[ops.Op]]
_OP_FACTORIES: dict[str, _OpFactory] = {}  # by the name of the albumentations class


def _stands_for(name: str) -> Callable[[_OpFactory], _OpFactory]:
    """Registers a function as the fast path of `albumentations.<name>`. Pydantic checks its arguments at each call."""
    return lambda function: _OP_FACTORIES.setdefault(name, validate_call(function))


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


def _crop_factory(random: bool) -> _OpFactory:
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


def _flip_factory(horizontal: bool) -> _OpFactory:
    def flip(p: Share = 0.5) -> list[ops.Op]:
        return [ops.Flip(horizontal, p)]

    return flip


_stands_for("RandomCrop")(_crop_factory(random=True))
_stands_for("CenterCrop")(_crop_factory(random=False))
_stands_for("HorizontalFlip")(_flip_factory(horizontal=True))
_stands_for("VerticalFlip")(_flip_factory(horizontal=False))


@_stands_for("Pad")
def _pad(padding: Padding = 0, fill: Fill = 0, border_mode: Border = 0, p: Always = 1) -> list[ops.Op]:
    if isinstance(padding, int):
        left = top = right = bottom = padding
    elif len(padding) == 2:
        left, top = right, bottom = padding
    else:
        left, top, right, bottom = padding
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
    """Returns the class name of an albumentations target, or None for any other and for one that holds an object."""
    parts = str(target.get("_target_")).split(".")
    return parts[-1] if parts[0] == "albumentations" and INSTANCE not in target else None


def fast_ops(target: Target) -> list[ops.Op] | None:
    """Returns the operations that do a transform's work, or None if it, or one of its arguments, has no fast path."""
    name = transform_name(target)
    if name not in _OP_FACTORIES:
        return None
    try:
        return _OP_FACTORIES[name](**arguments(target))
    except ValidationError:
        return None


class Normalize(NamedTuple):
    """The normalisation that runs on the device: `(pixel / 255 - mean) / std`, channel by channel."""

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
    """Reads the arguments of `albumentations.Normalize`, and rescales them for pixels that are divided by 255."""

    def per_channel(value: Any) -> tuple[float, ...]:
        values = (value,) if isinstance(value, float) else value
        if len(values) == 1:
            values = values * 3
        return tuple(channel * (max_pixel_value / 255) for channel in values)

    return Normalize(per_channel(mean), per_channel(std))


def split_off_normalize(transforms: tuple[Target, ...], setting: str) -> tuple[tuple[Target, ...], Normalize]:
    """Takes a closing `Normalize` and `ToTensorV2` off the list, since the device does their work.

    Returns the transforms that are left for the CPU, and the normalisation, which by default is ImageNet's.
    """
    normalize = _normalize()
    if transforms and transform_name(transforms[-1]) == "ToTensorV2":
        transforms = transforms[:-1]
    if transforms and transform_name(transforms[-1]) == "Normalize":
        try:
            transforms, normalize = transforms[:-1], _normalize(**arguments(transforms[-1]))
        except ValidationError as error:
            raise HeadraceError(
                f"{setting}: Normalize runs on the device, with a fixed mean and std and p=1; "
                f"it cannot take that `{error.errors()[0]['loc'][0]}`."
            ) from None
    if misplaced := {"Normalize", "ToTensorV2"} & set(map(transform_name, transforms)):
        raise HeadraceError(
            f"{setting}: {min(misplaced)} must close the list, since images travel as uint8. Move it there."
        )
    return transforms, normalize
