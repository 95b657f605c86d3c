"""Holds settings to two rules: a boolean is not a number, and a quoted number is one."""

import inspect
import re
from collections.abc import Callable
from typing import Any

_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*)")
_DECIMAL = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
# The arguments of optimizers, schedules, transforms and models that are known to be numbers, whatever takes them.
_NUMERIC_ARGUMENT = re.compile(r"lr|weight_decay|momentum|eps|betas|warmup|gamma|size|height|width|p|dropout|.+_rate")
_NUMERIC_TYPE = re.compile(r"(int|float)( \| (int|float|None))*")
NOT_A_NUMBER = "it takes a number, not true or false"


def took_boolean_for_number(given: Any, validated: Any) -> bool:
    """Whether validation has turned a `true` or a `false`, perhaps inside a list or a dict, into 1 or 0."""
    if isinstance(given, list | tuple) and isinstance(validated, list | tuple):
        return any(map(took_boolean_for_number, given, validated))
    if isinstance(given, dict) and isinstance(validated, dict):
        return any(map(took_boolean_for_number, given.values(), validated.values()))
    return isinstance(given, bool) and not isinstance(validated, bool)


def with_numbers(value: Any, name: str = "", *, is_number: bool = False) -> Any:
    """The arguments of a library's class, with quoted numbers made numbers. Raises for a boolean in place of one."""
    if isinstance(value, dict):
        return {key: with_numbers(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item, name) for item in value]
    if isinstance(value, bool) and (is_number or _NUMERIC_ARGUMENT.fullmatch(str(name))):
        raise ValueError(f"{name} is {str(value).lower()}, but {NOT_A_NUMBER}")
    if isinstance(value, str) and _INTEGER.fullmatch(value.strip()):
        return int(value)
    return float(value) if isinstance(value, str) and _DECIMAL.fullmatch(value.strip()) else value


def as_declared(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with both rules applied to those that the function's signature declares to be numbers."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # compiled code may have no signature
        return arguments
    # Postponed annotations come in quotes.
    types = {name: inspect.formatannotation(own.annotation).strip("'") for name, own in parameters.items()}
    numeric = [name for name in arguments if _NUMERIC_TYPE.fullmatch(types.get(name, ""))]
    return arguments | {name: with_numbers(arguments[name], name, is_number=True) for name in numeric}
