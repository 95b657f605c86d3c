"""Separates the overrides that sweep over values, in Hydra's own grammar, from those that fix one."""

from collections.abc import Iterable

from hydra.core.override_parser.types import Glob, Override

from headrace.config.overrides import parse
from headrace.errors import HeadraceError


def split(typed: Iterable[str]) -> tuple[list[str], dict[str, Override]]:
    """Returns the fixed overrides as they were typed, and the sweeps, parsed, by key."""
    fixed, swept = [], {}
    for override in typed:
        key, _, value = override.partition("=")
        if (parsed := parse(key, value)) and parsed.is_sweep_override():
            swept[key] = parsed
        else:
            fixed.append(override)
    return fixed, swept


def choices(key: str, sweep: Override) -> list[str]:
    """Returns each value of a sweep as it would be typed. Raises if the sweep does not list its values."""
    if not sweep.is_discrete_sweep() or isinstance(sweep.value(), Glob):
        raise HeadraceError(f"{key} must list its values, as a,b or range(a,b), to be tried one by one.")
    return list(sweep.sweep_string_iterator())
