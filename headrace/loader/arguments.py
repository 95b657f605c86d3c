"""Checks the values that a user gives to a loader."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from headrace.errors import HeadraceError


def checked_integer(name: str, number: Any) -> int:
    """Python's own integer for one of NumPy or Torch, which a state could not hold."""
    try:
        return operator.index(number)
    except TypeError:
        raise HeadraceError(f"{name}={number!r} must be an integer.") from None


def checked_device(device: torch.device | str | int) -> torch.device:
    try:
        checked = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cpu")
    except (RuntimeError, TypeError):
        raise HeadraceError(f'device={device!r} is no device. Give one such as "cuda" or "cpu".') from None
    if checked.type == "cuda" and (checked.index or 0) >= (gpus := torch.cuda.device_count()):
        raise HeadraceError(f"device={device!r} is not here: Torch sees {gpus} GPU(s). Leave it out for the CPU.")
    return checked


def checked_names(names: Sequence[str]) -> tuple[str, ...]:
    is_list = isinstance(names, Sequence) and not isinstance(names, str)
    if not (is_list and names and all(isinstance(name, str) for name in names)):
        raise HeadraceError(f'as_tuple={names!r} must list names in the batch, as ("image", "label") does.')
    return tuple(names)
