"""Turns transform objects into targets, the form in which a config lists transforms."""

import inspect
from enum import Enum
from typing import Any

from headrace.config.section import Target
from headrace.config.targets import INSTANCE, arguments, instantiate, live_target, resolve
from headrace.errors import HeadraceError
from headrace.images.fast_path import fast_ops
from headrace.images.libraries.origin import ALBUMENTATIONS, TIMM, V1, V2, origin, torchvision_name
from headrace.images.libraries.torchvision import as_v2

_BOX_FILTERS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")
_RUN_ON_THE_DEVICE = ("Normalize", "ToTensorV2", "ToTensor", "ToDtype", "ConvertImageDtype", "RandomErasing")


def as_targets(transforms: Any, setting: str) -> list[Target]:
    """`transforms` is one transform or a list. Each is a callable, a `Compose`, or a dict with a `_target_`."""
    return [_as_target(transform, setting) for transform in _flattened(transforms)]


def expanded(transforms: tuple[Target, ...], setting: str) -> tuple[Target, ...]:
    """A config's list, with the transforms of torchvision's `Compose` and of timm's factories each listed alone."""
    listed: list[Target] = []
    for target in transforms:
        if torchvision_name(target) == "Compose" and list(arguments(target)) == ["transforms"]:
            listed += expanded(tuple(as_targets(target["transforms"], setting)), setting)
        elif str(target.get("_target_")).startswith("timm.") and INSTANCE not in target:
            listed += as_targets(_built_by_timm(target, setting), setting)
        else:
            listed.append(target)
    return tuple(listed)


def _built_by_timm(target: Target, setting: str) -> Any:
    built = instantiate(target, setting)
    try:
        return built if inspect.isclass(resolve(target, setting)) else built()
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        raise HeadraceError(f"{setting}: cannot build {target['_target_']}: {error!r}") from None


def _flattened(transforms: Any) -> list[Any]:
    if isinstance(transforms, list | tuple):
        return [inner for transform in transforms for inner in _flattened(transform)]
    library, name = origin(transforms)
    if library == ALBUMENTATIONS:
        _refuse_box_filters(transforms)
    always_runs = name == "Compose" and (library in (V1, V2) or (library == ALBUMENTATIONS and transforms.p == 1))
    return _flattened(transforms.transforms) if always_runs else [transforms]  # the task gives box parameters


def _refuse_box_filters(transform: Any) -> None:
    boxes = getattr(transform, "processors", {}).get("bboxes")
    for name in _BOX_FILTERS:
        if boxes and getattr(boxes.params, name, None):
            raise HeadraceError(
                f"BboxParams({name}=…) cannot act, since the task moves the boxes. Leave it out. To drop small boxes, "
                f"end the list with {V2}.SanitizeBoundingBoxes."
            )


def _as_target(transform: Any, setting: str) -> Target:
    if isinstance(transform, dict):
        return transform
    target = _by_arguments(transform, setting) or live_target(transform)
    if inspect.isclass(transform) or not (callable(transform) or fast_ops(target)):
        raise HeadraceError(f"{setting} must list transform objects or functions, but holds {transform!r}.")
    return target


def _by_arguments(transform: Any, setting: str) -> Target | None:
    """The target that a config would have, if the transform is one that Headrace runs itself. So both draw alike."""
    library, name = origin(transform)
    if library == TIMM and name in ("MaybeToTensor", "MaybePILToTensor"):
        return {"_target_": f"{V2}.{name.removeprefix('Maybe')}"}
    if library in (None, TIMM):
        return None
    parameters = list(inspect.signature(type(transform).__init__).parameters.values())[1:]
    parameters = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    values = {p.name: getattr(transform, p.name, None) for p in parameters}
    if library in (V1, V2):
        library, values = V2, _as_given_to_torchvision(transform, values, setting)
    changed = {p.name: values[p.name] for p in parameters if not _is_default(values[p.name], p)}
    target = {"_target_": f"{library}.{name}", **changed}
    return target if name in _RUN_ON_THE_DEVICE or fast_ops(target) is not None else None


def _as_given_to_torchvision(transform: Any, values: dict[str, Any], setting: str) -> dict[str, Any]:
    """Undoes what torchvision's constructors make of their arguments, and leaves only plain values."""
    (library, name), values = origin(transform), {key: _plain(value) for key, value in values.items()}
    if library == V1:
        values = as_v2(name, values)
    if name == "RandomApply":
        values["transforms"] = as_targets(list(transform.transforms), setting)
    elif name == "RandomCrop" and values["padding"] and library == V2:
        left, right, top, bottom = values["padding"]
        values["padding"] = [left, top, right, bottom]
    elif name == "RandomErasing" and values["value"] is None:
        values["value"] = "random"
    elif name == "SanitizeBoundingBoxes" and values["labels_getter"] is None:
        values["labels_getter"] = "default"
    elif "dtype" in values:
        values["dtype"] = str(values["dtype"])
    return values


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value.tolist() if hasattr(value, "tolist") else value


def _is_default(value: Any, parameter: inspect.Parameter) -> bool:
    is_plain = value is None or isinstance(value, int | float | str | tuple)
    return is_plain and value == _plain(parameter.default)
