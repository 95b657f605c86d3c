"""Takes the scaling to floats off the end of a list of transforms, since images travel as uint8."""

from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import PositiveFloat, PositiveInt, ValidationError, validate_call

from headrace.config.section import Target
from headrace.config.targets import INSTANCE, arguments
from headrace.errors import HeadraceError
from headrace.images.fast_path import fast_ops
from headrace.images.framing import OwnTransform
from headrace.images.libraries import origin
from headrace.images.libraries.base import Always, Range, Share, Shares
from headrace.images.pixel_ops import Erase, EraseSeveral
from headrace.transforms.base import Transform

_Levels = float | tuple[float] | tuple[float, float, float]
_Spreads = PositiveFloat | tuple[PositiveFloat] | tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class Normalize(NamedTuple):
    """The normalisation that runs on the device: `(pixel / 255 - mean) / std`, channel by channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@validate_call
def _normalize(
    mean: _Levels = (0.485, 0.456, 0.406),
    std: _Spreads = (0.229, 0.224, 0.225),
    max_pixel_value: PositiveFloat = 255,
    normalization: Literal["standard"] = "standard",
    p: Always = 1,
) -> Normalize:
    """Reads the arguments of `albumentations.Normalize`, and rescales them for pixels that are divided by 255."""
    scaled = (np.broadcast_to(value, 3) * (max_pixel_value / 255) for value in (mean, std))
    return Normalize(*(tuple(channels.tolist()) for channels in scaled))


@validate_call
def _erase_normalised(
    normalize: Normalize,
    p: Share = 0.5,
    scale: Shares = (0.02, 0.33),
    ratio: Range = (0.3, 3.3),
    value: _Levels | Literal["random", "random colour"] = 0,
    inplace: bool = False,
    counts: tuple[PositiveInt, PositiveInt] = (1, 1),
) -> Target:
    """The transform of uint8 pixels that does what torchvision's `RandomErasing` does to normalised ones."""
    mean, std, is_noise = 255 * np.array(normalize.mean), 255 * np.array(normalize.std), isinstance(value, str)
    fill = mean if isinstance(value, str) else mean + std * value
    op = Erase(p, scale, ratio, tuple(fill.tolist()), tuple((std * is_noise).tolist()), per_pixel=value == "random")
    erasing: Any = OwnTransform(op if counts == (1, 1) else EraseSeveral(op, *counts))
    return {"_target_": "RandomErasing", INSTANCE: Transform("RandomErasing", erasing)}


def _ignores_scale(target: Target) -> bool:
    """Whether a transform does to floats what the fast path does to levels."""
    has_level = any(target.get(name) for name in ("fill", "threshold", "value", "transforms"))
    return bool(origin.torchvision_name(target)) and not has_level and fast_ops(target) is not None


def _refuse_misplaced(rest: list[Target], setting: str) -> None:
    """Raises if a step to floats is left among the CPU's, since those after it would get levels all the same."""
    for number, target in enumerate(rest):
        if origin.must_close(target):
            later = [own for own in rest[number + 1 :] if origin.role(own) != "normalize"]
            others = [own for own in later if not _ignores_scale(own)] or later or [{"_target_": "Normalize"}]
            closing, name = (own["_target_"].rpartition(".")[2] for own in (target, others[0]))
            raise HeadraceError(
                f"{setting}: {closing} must close the list, since images travel as uint8, but {name} follows "
                f"it. Put {name} before it, where it gets levels from 0 to 255."
            )


def split_off_normalize(transforms: tuple[Target, ...], setting: str) -> tuple[tuple[Target, ...], Normalize]:
    """Takes the closing steps to a normalised tensor off the list, since the device does their work.

    Returns the transforms that are left for the CPU, and the normalisation, which by default is ImageNet's. Random
    erasing may follow those steps, and is then moved before them.
    """
    rest, erasings = list(transforms), list[Target]()
    while rest and (origin.role(rest[-1]) == "to tensor" or origin.erasing_arguments(rest[-1]) is not None):
        if origin.role(last := rest.pop()) != "to tensor":
            erasings.insert(0, last)
    closing = rest.pop() if rest and origin.role(rest[-1]) == "normalize" else None
    first = next((n for n, target in enumerate(rest) if origin.divisor(target)), len(rest))
    divisor = origin.divisor(rest.pop(first)) if rest[first:] and all(map(_ignores_scale, rest[first + 1 :])) else None
    _refuse_misplaced(rest, setting)
    try:
        normalize = _normalize()
        if closing and origin.albumentations_name(closing):
            normalize = _normalize(**arguments(closing))
        elif closing or divisor:
            given = arguments(closing) if closing else {"mean": 0, "std": 1}
            given.pop("inplace", None)
            normalize = _normalize(**given, max_pixel_value=divisor or 255)
        for target in erasings:
            given = origin.erasing_arguments(target) or {}
            is_normalised = closing or divisor or INSTANCE in target or isinstance(given.get("value"), str)
            rest.append(_erase_normalised(normalize, **given) if is_normalised else target)
    except ValidationError as error:
        normalize_is = "Normalize runs on the device, with a fixed mean and std and p=1; it"
        subject = "RandomErasing" if "erase" in error.title else normalize_is
        raise HeadraceError(f"{setting}: {subject} cannot take that `{error.errors()[0]['loc'][0]}`.") from None
    return tuple(rest), normalize
