"""What the fields of sounds and of videos have in common: each takes a clip out of a longer file."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np

from headrace.errors import BadRow, HeadraceError
from headrace.fields.base import Field
from headrace.order.draws import Keys, derive, uniform

TICKS = 48_000  # in a second: a duration is measured in these


def check_positive(field: Field, *, whole: Sequence[str], optional: Sequence[str]) -> None:
    """Raises unless these arguments are positive numbers: some whole ones, and some that may also be None."""
    for name in (*whole, *optional):
        value, kind = getattr(field, name), Integral if name in whole else Real
        is_positive = isinstance(value, kind) and not isinstance(value, bool) and 0 < float(value) < math.inf
        if not is_positive and (value is not None or name in whole):
            wanted = "a whole number" if name in whole else "a number"
            raise HeadraceError(f"task.samples.{name}={value!r} must be {wanted} above 0.")


def check_seconds(noun: str, seconds: float, most: float) -> None:
    if seconds > most:
        raise BadRow(f"its {noun} lasts {seconds:,.1f} s, more than task.samples.max_seconds={most:g}")


def clip_positions(keys: Keys, *, is_validation: bool) -> list[float]:
    """Where each row's clip lies among those that its file has room for, from 0 to below 1."""
    return (np.full(len(keys), 0.5) if is_validation else uniform(derive(keys, "clip"), 1)[:, 0]).tolist()


def ticks(seconds: float) -> int:
    return min(round(seconds * TICKS), 2**31 - 1)
