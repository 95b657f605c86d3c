"""The transforms of timm that have a fast path. They are read from built objects, since factories make most of them."""

from typing import Any

from headrace.images import adjustments as adjust
from headrace.images import ops
from headrace.images.libraries.base import Library, colour
from headrace.images.libraries.torchvision import PLAIN_FILTERS, filter_name, resize_filter
from headrace.images.pixel_ops import Choice, Policy, Strength

_FULL = 10  # the magnitude at the end of each span
_ENHANCEMENTS: dict[str, adjust.Adjustment] = {
    "Color": adjust.saturation,
    "Contrast": adjust.contrast,
    "Brightness": adjust.brightness,
    "Sharpness": adjust.sharpness,
}
_OF_COLOURS = {
    "AutoContrast": Choice((adjust.autocontrast,)),
    "Equalize": Choice((adjust.equalize,)),
    "Invert": Choice((adjust.invert,)),
    "Posterize": Choice((adjust.posterize,), 0, 4, rounding=int),
    "PosterizeIncreasing": Choice((adjust.posterize,), 4, -4, rounding=int),
    "Solarize": Choice((adjust.solarize,), 0, 256, rounding=int),
    "SolarizeIncreasing": Choice((adjust.solarize,), 256, -256, rounding=int),
    "SolarizeAdd": Choice((adjust.solarize_add,), 0, 110, rounding=int),
    **{name: Choice((adjustment,), 0.1, 1.8) for name, adjustment in _ENHANCEMENTS.items()},
    **{
        f"{name}Increasing": Choice((adjustment,), 1, 0.9, signed=True, least=0.1)
        for name, adjustment in _ENHANCEMENTS.items()
    },
}


def _filter_names(one_or_several: Any) -> list[str] | None:
    several = one_or_several if isinstance(one_or_several, list | tuple) else [one_or_several]
    names = list(map(filter_name, several))
    return names if set(names) <= PLAIN_FILTERS.keys() else None


def _choice(op: Any) -> Choice | None:
    shift = op.hparams.get("translate_pct", 0.45)
    warps = {
        "Rotate": (adjust.rotate, 30, None),
        "ShearX": (adjust.shear_x, 0.3, None),
        "ShearY": (adjust.shear_y, 0.3, None),
        "TranslateXRel": (adjust.shift_x, shift, 1),
        "TranslateYRel": (adjust.shift_y, shift, 0),
    }
    if op.name not in warps or not (names := _filter_names(op.kwargs["resample"])):
        return _OF_COLOURS.get(op.name)
    (pose, span, side), fill = warps[op.name], colour(op.kwargs["fillcolor"])
    adjustments = tuple(adjust.Warp(pose, PLAIN_FILTERS[name], fill) for name in names)
    return Choice(adjustments, span=span, signed=True, side=side)


class Timm(Library):
    def RandAugment(self, transform: Any) -> list[ops.Op] | None:
        choices = [choice for op in transform.ops if (choice := _choice(op))]
        settings = {(op.prob, op.magnitude, op.magnitude_std, op.magnitude_max or _FULL) for op in transform.ops}
        if len(choices) < len(transform.ops) or len(settings) != 1 or transform.choice_weights is not None:
            return None
        p, mean, std, most = settings.pop()
        strength = Strength(mean / _FULL, std / _FULL, most / _FULL)
        return [Policy(tuple(choices), transform.num_layers, strength, p)]

    def RandomResizedCropAndInterpolation(self, transform: Any) -> list[ops.Op] | None:
        if not (names := _filter_names(transform.interpolation)):
            return None
        filters = tuple(resize_filter("nearest-exact" if name == "nearest" else name) for name in names)  # as Pillow's
        return [ops.RandomResizedCrop(transform.size, filters, tuple(transform.scale), tuple(transform.ratio))]
