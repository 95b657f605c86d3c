"""Holds settings to two rules: a boolean is not a number, and a quoted number is one."""

import re
from typing import Any

_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*)")
_DECIMAL = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
# The arguments of optimizers, schedules, transforms and models that are known to be numbers, whatever takes them.
_NUMERIC_ARGUMENTS = frozenset(
    {"lr", "weight_decay", "momentum", "eps", "betas", "warmup", "gamma", "size", "height", "width", "p"}
)
NOT_A_NUMBER = "it takes a number, not true or false"


def took_boolean_for_number(given: Any, validated: Any) -> bool:
    """Whether validation has turned a `true` or a `false`, perhaps inside a list or a dict, into 1 or 0."""
    if isinstance(given, list | tuple) and isinstance(validated, list | tuple):
        return any(map(took_boolean_for_number, given, validated))
    if isinstance(given, dict) and isinstance(validated, dict):
        return any(map(took_boolean_for_number, given.values(), validated.values()))
    return isinstance(given, bool) and not isinstance(validated, bool)


def with_numbers(value: Any, name: str = "") -> Any:
    """The arguments of a library's class, with quoted numbers made numbers. Raises for a boolean in place of one."""
    if isinstance(value, dict):
        return {key: with_numbers(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item, name) for item in value]
    if isinstance(value, bool) and name in _NUMERIC_ARGUMENTS:
        raise ValueError(f"{name} is {str(value).lower()}, but {NOT_A_NUMBER}")
    if isinstance(value, str) and _INTEGER.fullmatch(value.strip()):
        return int(value)
    return float(value) if isinstance(value, str) and _DECIMAL.fullmatch(value.strip()) else value
