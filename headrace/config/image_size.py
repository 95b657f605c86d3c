"""Fits the transforms that a config wrote for `${image_size}` to another size."""

from typing import Any

_SIZES = (
    "size",
    "height",
    "width",
    "min_height",
    "min_width",
    "max_size",
    "input_size",
)  # the arguments that may be an image_size


def with_sides(value: Any, size: list[int]) -> Any:
    """Lets transforms that were written for a square `${image_size}` serve a height and a width too.

    Each argument that holds the whole pair `size` gets its own part of it.
    """
    if isinstance(value, list):
        return size if value == [size, size] else [with_sides(item, size) for item in value]
    if not isinstance(value, dict):
        return value
    name = str(value.get("_target_"))
    if name == "albumentations.SmallestMaxSize" and value == {"_target_": name, "max_size": size}:
        return {"_target_": "headrace.Cover", "size": size}
    if name == "albumentations.LongestMaxSize" and value.get("max_size") == size:
        return value | {"max_size": None, "max_size_hw": size}
    sides = dict(zip(("height", "width"), size, strict=True))
    return {
        key: sides.get(str(key).removeprefix("min_"), own) if own == size else with_sides(own, size)
        for key, own in value.items()
    }


def resized(transforms: Any, before: int | tuple[int, int], after: int | tuple[int, int]) -> Any:
    """The transforms, with `after` for each size that was `before`."""
    if not isinstance(before, int):
        return _oblong_resized(transforms, list(before), [after, after] if isinstance(after, int) else list(after))
    size = after if isinstance(after, int) else list(after)

    def changed(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: changed(own, name) for name, own in value.items()}
        if isinstance(value, list | tuple):
            return [changed(item, key) for item in value]
        return size if key in _SIZES and value == before else value

    return changed(transforms) if isinstance(size, int) else with_sides(changed(transforms), size)


def _oblong_resized(value: Any, before: list[int], after: list[int]) -> Any:
    if isinstance(value, list | tuple):
        return after if list(value) == before else [_oblong_resized(item, before, after) for item in value]
    if not isinstance(value, dict):
        return value
    changed = {key: _oblong_resized(own, before, after) for key, own in value.items()}
    for sides in (("height", "width"), ("min_height", "min_width")):
        if [value.get(side) for side in sides] == before:
            changed |= dict(zip(sides, after, strict=True))
    return changed
