"""Turns the transform objects of a user's script into targets, the form in which a config lists transforms."""

import inspect
from typing import Any

from headrace.config.pipeline_settings import Target
from headrace.config.targets import INSTANCE
from headrace.errors import HeadraceError
from headrace.images.fast_path import fast_ops

_RUN_ON_THE_DEVICE = ("Normalize", "ToTensorV2")


def as_targets(transforms: Any, setting: str) -> list[Target]:
    """`transforms` is one transform or a list. Each is a callable, a `Compose`, or a dict with a `_target_`."""
    rest, normalize = _split_off_torchvision_scaling(_flattened(transforms))
    return [*(_as_target(transform, setting) for transform in rest), *normalize]


def _flattened(transforms: Any) -> list[Any]:
    if isinstance(transforms, list | tuple):
        return [inner for transform in transforms for inner in _flattened(transform)]
    always_runs = _albumentations_name(transforms) == "Compose" and transforms.p == 1  # the task gives box parameters
    return _flattened(transforms.transforms) if always_runs or _v2_name(transforms) == "Compose" else [transforms]


def _split_off_torchvision_scaling(transforms: list[Any]) -> tuple[list[Any], list[Target]]:
    """Turns the usual end of a torchvision list, to float and then normalised, into a `Normalize` for the device."""
    rest, arguments = list(transforms), None

    def last_name() -> str | None:
        return _v2_name(rest[-1]) if rest else None

    if last_name() == "ToPureTensor":
        rest.pop()
    if last_name() == "Normalize":
        normalize = rest.pop()
        arguments = {"mean": list(map(float, normalize.mean)), "std": list(map(float, normalize.std))}
    to_float = last_name() == "ToDtype" and rest[-1].scale and str(rest[-1].dtype) == "torch.float32"
    if to_float or last_name() == "ToTensor":
        rest.pop()
        arguments = arguments or {"mean": [0.0] * 3, "std": [1.0] * 3}
    return rest, [{"_target_": "albumentations.Normalize", **arguments}] if arguments else []


def _as_target(transform: Any, setting: str) -> Target:
    if isinstance(transform, dict):
        return transform
    if not callable(transform) or inspect.isclass(transform):
        raise HeadraceError(f"{setting} must list transform objects or functions, but holds {transform!r}.")
    code = transform if inspect.isroutine(transform) else type(transform)
    module = str(code.__module__).replace("__mp_main__", "__main__")  # a script's name in a spawned process
    return _by_arguments(transform) or {"_target_": f"{module}.{code.__qualname__}", INSTANCE: transform}


def _v2_name(transform: Any) -> str | None:
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("torchvision.transforms.v2") else None


def _albumentations_name(transform: Any) -> str | None:
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("albumentations.") else None


def _by_arguments(transform: Any) -> Target | None:
    """The target that a config would have, if the transform is one that Headrace runs itself. So both draw alike."""
    if not (name := _albumentations_name(transform)):
        return None
    parameters = inspect.signature(type(transform).__init__).parameters
    arguments = {key: getattr(transform, key, None) for key in list(parameters)[1:]}
    changed = {key: value for key, value in arguments.items() if not _is_default(value, parameters[key])}
    target = {"_target_": f"albumentations.{name}", **changed}
    return target if name in _RUN_ON_THE_DEVICE or fast_ops(target) else None


def _is_default(value: Any, parameter: inspect.Parameter) -> bool:
    is_plain = value is None or isinstance(value, int | float | str | tuple)
    return is_plain and value == parameter.default
