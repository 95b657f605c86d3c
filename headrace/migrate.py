"""Brings what an earlier release stored to today's form."""

import pkgutil
from typing import Any

from headrace.imports.aliases import _look_up


def current_names(value: Any) -> Any:
    """A JSON value with every released dotted name in it replaced by today's, so that two can be compared."""
    if isinstance(value, dict):
        return {key: current_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return [current_names(item) for item in value]
    if isinstance(value, str) and _look_up(value.replace(":", ".").rpartition(".")[0])[0]:
        try:
            named = pkgutil.resolve_name(value)
            return f"{named.__module__}.{named.__qualname__}"
        except (ImportError, AttributeError, ValueError):  # it only looks like one
            return value
    return value
