"""Tells which library an image transform is from, so that it can be put on the fast path or adapted."""

from functools import partial
from typing import Any

from headrace.config.section import Target
from headrace.config.targets import INSTANCE

# Each library, as the module under which a config names its transforms.
ALBUMENTATIONS, V2, V1, TIMM = "albumentations", "torchvision.transforms.v2", "torchvision.transforms", "timm.data"


def _library_of_code(code: Any) -> str | None:
    module = f"{getattr(code, '__module__', '')}."
    return next((library for library in (ALBUMENTATIONS, V2, V1, TIMM) if module.startswith(f"{library}.")), None)


def origin(transform: Any) -> tuple[str | None, str]:
    """The library and the name of an object's class. A user's subclass has no library."""
    return _library_of_code(type(transform)), type(transform).__name__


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


def albumentations_name(target: Target) -> str | None:
    """The class name of an albumentations target, or None for any other and for one that holds an object."""
    parts = str(target.get("_target_")).split(".")
    return parts[-1] if parts[0] == ALBUMENTATIONS and INSTANCE not in target else None


def torchvision_name(target: Target) -> str | None:
    """The same for a transform of torchvision's, v2 or older."""
    module, _, name = str(target.get("_target_")).rpartition(".")
    return name if module in (V2, V1) and INSTANCE not in target else None
