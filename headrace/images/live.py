"""Turns transform objects into targets, the form in which a config lists transforms."""

import inspect
from typing import Any

from headrace.config.section import Target
from headrace.config.targets import arguments, instantiate, live_target, resolve
from headrace.errors import HeadraceError
from headrace.images.fast_path import fast_ops
from headrace.images.libraries import origin

_BOX_FILTERS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")
_RUN_ON_THE_DEVICE = ("to floats", "normalize", "to tensor", "erase")


def as_targets(transforms: Any, setting: str) -> list[Target]:
    """`transforms` is one transform or a list. Each is a callable, a `Compose`, or a dict with a `_target_`."""
    return [_as_target(transform, setting) for transform in _flattened(transforms)]


def expanded(transforms: tuple[Target, ...], setting: str) -> tuple[Target, ...]:
    """A config's list, with the transforms of torchvision's `Compose` and of timm's factories each listed alone."""
    listed: list[Target] = []
    for target in transforms:
        is_compose = origin.torchvision_name(target) and origin.role(target) == "compose"
        if is_compose and list(arguments(target)) == ["transforms"]:
            listed += expanded(tuple(as_targets(target["transforms"], setting)), setting)
        elif origin.names_timm(target):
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
    library = origin.library_of(transforms)
    if library == origin.ALBUMENTATIONS:
        _refuse_box_filters(transforms)  # the task gives box parameters
    always_runs = library and origin.role(transforms) == "compose" and getattr(transforms, "p", 1) == 1
    return _flattened(transforms.transforms) if always_runs else [transforms]


def _refuse_box_filters(transform: Any) -> None:
    boxes = getattr(transform, "processors", {}).get("bboxes")
    for name in _BOX_FILTERS:
        if boxes and getattr(boxes.params, name, None):
            raise HeadraceError(
                f"BboxParams({name}=…) cannot act, since the task moves the boxes. Leave it out. To drop small boxes, "
                f"end the list with {origin.V2}.SanitizeBoundingBoxes."
            )


def _as_target(transform: Any, setting: str) -> Target:
    """A transform that Headrace runs itself gets the target that a config would have, so that both draw alike."""
    if isinstance(transform, dict):
        return transform
    target = origin.as_named(transform, lambda inner: as_targets(inner, setting))
    if not target or (origin.role(target) not in _RUN_ON_THE_DEVICE and fast_ops(target) is None):
        target = live_target(transform)
    if inspect.isclass(transform) or not (callable(transform) or fast_ops(target)):
        raise HeadraceError(f"{setting} must list transform objects or functions, but holds {transform!r}.")
    return target
