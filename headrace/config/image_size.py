"""Lets a list of transforms that was written for a square `${image_size}` serve a height and a width too."""

from typing import Any


def with_height_and_width(value: Any, size: list[int]) -> Any:
    """A config value in which each transform's argument that holds the whole pair `size` has its own part of it."""
    if isinstance(value, list):
        return size if value == [size, size] else [with_height_and_width(item, size) for item in value]
    if not isinstance(value, dict):
        return value
    name = str(value.get("_target_"))
    if name == "albumentations.SmallestMaxSize" and value == {"_target_": name, "max_size": size}:
        return {"_target_": "headrace.Cover", "size": size}
    if name == "albumentations.LongestMaxSize" and value.get("max_size") == size:
        return value | {"max_size": None, "max_size_hw": size}
    sides = dict(zip(("height", "width"), size, strict=True))
    return {
        key: sides.get(str(key).removeprefix("min_"), own) if own == size else with_height_and_width(own, size)
        for key, own in value.items()
    }
