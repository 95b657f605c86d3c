"""Separates the overrides that sweep over values, in Hydra's own grammar, from those that fix one."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from hydra.core.override_parser.types import Glob, Override

from app.overrides import parse
from pipelines.core.errors import HeadraceError


def split(typed: Iterable[str]) -> tuple[list[str], dict[str, Override]]:
    fixed, swept = [], {}
    for override in typed:
        key, _, value = override.partition("=")
        if (parsed := parse(key, value)) and parsed.is_sweep_override():
            swept[key] = parsed
        else:
            fixed.append(override)
    return fixed, swept


def choices(key: str, sweep: Override) -> list[str]:
    """Each value as it would be typed."""
    if not sweep.is_discrete_sweep() or isinstance(sweep.value(), Glob):
        raise HeadraceError(f"{key} must list its values, as a,b or range(a,b), to be tried one by one.")
    return list(sweep.sweep_string_iterator())


def grid(swept: dict[str, Override]) -> Iterator[list[str]]:
    for values in itertools.product(*(choices(key, sweep) for key, sweep in swept.items())):
        yield as_overrides(dict(zip(swept, values, strict=True)))


def as_overrides(values: dict[str, Any]) -> list[str]:
    return [f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={value}" for key, value in values.items()]
