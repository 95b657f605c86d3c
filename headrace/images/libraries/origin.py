"""Recognises the libraries' image transforms by the names of their classes and modules, as no other module does.

A transform comes as an object, or as a *target*: a config's dict, which either names it or holds an object.
"""

import inspect
import math
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, Literal

from PIL.Image import Resampling

from headrace.config.section import Target
from headrace.config.targets import INSTANCE, arguments, instance, instantiate

# Each library, as the module under which a config names its transforms.
ALBUMENTATIONS, V2, V1, TIMM = "albumentations", "torchvision.transforms.v2", "torchvision.transforms", "timm.data"

# What some transforms are for, whichever library they are from.
Role = Literal["compose", "mix", "colour", "to floats", "normalize", "to tensor", "erase", "fit", "pad", "crop"]
_ROLES: dict[Role, tuple[str, ...]] = {
    "compose": ("Compose",),
    "mix": ("MixUp", "CutMix", "Mixup"),
    "colour": ("ColorJitter", "GaussianBlur", "Grayscale", "RandomGrayscale", "RandomSolarize", "RandomPosterize"),
    "to floats": ("ToTensor", "ToDtype", "ConvertImageDtype"),
    "normalize": ("Normalize",),
    "to tensor": ("ToTensorV2", "ToPureTensor"),
    "erase": ("RandomErasing",),
    "fit": ("LongestMaxSize",),
    "pad": ("PadIfNeeded",),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}


def _library_of_code(code: Any) -> str | None:
    module = f"{getattr(code, '__module__', '')}."
    return next((library for library in (ALBUMENTATIONS, V2, V1, TIMM) if module.startswith(f"{library}.")), None)


def library_of(transform: Any) -> str | None:
    """The library of an object's class. A user's subclass has none."""
    return _library_of_code(type(transform))


def albumentations_name(target: Target) -> str | None:
    """The class name of an albumentations target, or None for any other and for one that holds an object."""
    parts = str(target.get("_target_")).split(".")
    return parts[-1] if parts[0] == ALBUMENTATIONS and INSTANCE not in target else None


def torchvision_name(target: Target) -> str | None:
    """The same for a transform of torchvision's, v2 or older."""
    module, _, name = str(target.get("_target_")).rpartition(".")
    return name if module in (V2, V1) and INSTANCE not in target else None


def role(transform: Any) -> Role | None:
    """The role of an object, or of a target that names a class of albumentations or torchvision, or any crop."""
    if not isinstance(transform, dict):
        return _ROLE_OF.get(type(transform).__name__)
    name = albumentations_name(transform) or torchvision_name(transform) or ""
    return "crop" if "Crop" in str(transform.get("_target_")) else _ROLE_OF.get(name)


def needs_boxes(target: Target) -> bool:
    return "BBox" in (albumentations_name(target) or "")


def names_timm(target: Target) -> bool:
    return str(target.get("_target_")).startswith("timm.") and INSTANCE not in target


def recognised(target: Target) -> tuple[str | None, str, dict[str, Any]]:
    """The library, name and arguments by which the fast path knows a target.

    One of timm's, or of no library, has a single argument: `transform`, its object if that has been built.
    """
    if name := albumentations_name(target):
        return ALBUMENTATIONS, name, arguments(target)
    if name := torchvision_name(target):
        return V2, name, arguments(target) if target["_target_"].startswith(V2) else _as_v2(name, arguments(target))
    is_own = target.get("_target_") in ("headrace.Letterbox", "headrace.Cover")
    transform = instantiate(target, "augment") if is_own else instance(target)
    return TIMM if library_of(transform) == TIMM else None, type(transform).__name__, {"transform": transform}


def _as_v2(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which v2 does what an older transform does to a Pillow image, whose "nearest" is exact."""
    is_nearest = given.get("interpolation") in ("nearest", "NEAREST", Resampling.NEAREST)
    return given | {"interpolation": "nearest-exact"} if "Resize" in name and is_nearest else given


def as_named(transform: Any, as_targets: Callable[[list[Any]], list[Target]]) -> Target | None:
    """The target by which a config would name a library's object. `as_targets` converts any that this holds."""
    library, name = library_of(transform), type(transform).__name__
    if library == TIMM and name in ("MaybeToTensor", "MaybePILToTensor"):
        return {"_target_": f"{V2}.{name.removeprefix('Maybe')}"}
    if library in (None, TIMM):
        return None
    parameters = list(inspect.signature(type(transform).__init__).parameters.values())[1:]
    parameters = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    values = {p.name: getattr(transform, p.name, None) for p in parameters}
    if library in (V1, V2):  # undo what its constructors make of their arguments, and leave only plain values
        values = {key: _plain(value) for key, value in values.items()}
        if name == "RandomApply":
            values["transforms"] = as_targets(list(transform.transforms))
        elif name == "RandomCrop" and values["padding"] and library == V2:
            left, right, top, bottom = values["padding"]
            values["padding"] = [left, top, right, bottom]
        elif name == "RandomErasing" and values["value"] is None:
            values["value"] = "random"
        elif name == "SanitizeBoundingBoxes" and values["labels_getter"] is None:
            values["labels_getter"] = "default"
        elif "dtype" in values:
            values["dtype"] = str(values["dtype"])
        library, values = V2, _as_v2(name, values) if library == V1 else values
    changed = {p.name: values[p.name] for p in parameters if not _is_default(values[p.name], p)}
    return {"_target_": f"{library}.{name}", **changed}


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value.tolist() if hasattr(value, "tolist") else value


def _is_default(value: Any, parameter: inspect.Parameter) -> bool:
    is_plain = value is None or isinstance(value, int | float | str | tuple)
    return is_plain and value == _plain(parameter.default)


def erasing_arguments(target: Target) -> dict[str, Any] | None:
    """The arguments of torchvision's `RandomErasing`, if the target is that or timm's, which also has `counts`."""
    if library_of(transform := instance(target)) != TIMM or role(transform) != "erase":
        return arguments(target) if torchvision_name(target) == "RandomErasing" else None
    return {
        "counts": (transform.min_count, transform.max_count),
        "p": transform.probability,
        "scale": (transform.min_area, transform.max_area),
        "ratio": tuple(map(math.exp, transform.log_aspect_ratio)),
        "value": "random" if transform.per_pixel else "random colour" if transform.rand_color else 0,
    }


def divisor(target: Target) -> int | None:
    """If the transform is torchvision's step to floats, what it divides the levels by."""
    name = torchvision_name(target)
    if name and role(target) == "to floats" and "float" in str(target.get("dtype", "float32")):
        return 255 if target.get("scale", name != "ToDtype") else 1
    return None


def must_close(target: Target) -> bool:
    """Whether only the device runs this step. A config may name the older `ToTensor`, and convert back later."""
    is_to_floats = bool(divisor(target)) and target["_target_"].startswith(V2)
    return is_to_floats or role(target) == "normalize" or albumentations_name(target) == "ToTensorV2"


def is_conversion(target: Target) -> bool:
    """Whether this only changes an image's type."""
    return torchvision_name(target) in ("ToDtype", "PILToTensor", "ToPureTensor")


def is_built_on_v2(transform: Any) -> bool:
    """Whether this is a transform or a function of torchvision's v2, a subclass of one, or a container of such.

    Their `Lambda` does not count, since it is the user's own code.
    """
    if type(transform).__name__ == "Lambda":
        return False
    code = [transform.func] if isinstance(transform, partial) else [transform, *type(transform).__mro__]
    children = transform.children() if hasattr(transform, "children") else ()
    inner = [*children, *getattr(transform, "transforms", ())]
    return V2 in map(_library_of_code, code) or any(map(is_built_on_v2, inner))


def needs_pillow(transform: Any) -> bool:
    """Whether this is a transform of timm's, or an older one of torchvision's that takes no NumPy image."""
    library, name = library_of(transform), type(transform).__name__
    if library not in (V1, V2):
        return library == TIMM
    if name == "Compose":
        return any(map(needs_pillow, transform.transforms[:1]))
    if name == "Lambda":  # one from a config holds a `partial`, and gets the array like any callable there
        return inspect.isfunction(transform.lambd) and library == V1
    return name not in ("ToPILImage", "ToTensor")
