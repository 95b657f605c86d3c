"""Settles what the values in a table's masks mean: how many classes there are, and which value is ignored."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from headrace.errors import BadRow, HeadraceError
from headrace.images.codecs.masks import MOST_VALUES
from headrace.lake.labels import Label
from headrace.lake.schema import CLASS_NAMES

log = logging.getLogger("headrace")

_COUNTED_MASKS, _GLANCED_MASKS = 2048, 64
_WHITE, _WIDE_WHITE = 255, MOST_VALUES - 1


@dataclass(frozen=True)
class MaskClasses:
    names: list[Label]  # by class number
    ignore: int
    white_is_one: bool = False  # the masks are black and white, so 255 stands for class 1

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(max(self.ignore, len(self.names) - 1))

    def numbers(self, values: np.ndarray) -> np.ndarray:
        """The class numbers of a stored mask. Raises BadRow if it holds a value that is no class."""
        if self.white_is_one:
            values = np.where(values == _WHITE, 1, values)
        if values.max() >= len(self.names) and (stray := (values >= len(self.names)) & (values != self.ignore)).any():
            raise BadRow(
                f"its mask holds {values[stray].max()}, but there are {len(self.names)} classes and {self.ignore} is "
                "ignored (see task.samples.classes and task.samples.ignore)"
            )
        return values.astype(self.dtype, copy=False)


def settle(
    classes: int | list[Label] | None,
    ignore: int | None,
    white_is_one: bool,
    field: pa.Field,
    some_masks: Callable[[int], Iterator[np.ndarray]],
) -> MaskClasses:
    """Takes what the settings leave open from the column's metadata, or else from the masks of `some_masks(count)`."""
    is_count = isinstance(classes, int) and 1 < classes < MOST_VALUES
    if not (classes is None or is_count or (isinstance(classes, list) and 1 < len(classes) < MOST_VALUES)):
        raise HeadraceError(f"task.samples.classes={classes} must be the number of classes, 2 or more, or their names.")
    if ignore is not None and not (isinstance(ignore, int) and 0 <= ignore < MOST_VALUES):
        raise HeadraceError(f"task.samples.ignore={ignore} must be a value of the masks, from 0 to {_WIDE_WHITE}.")
    names: list[Label] | None = list(range(classes)) if isinstance(classes, int) else classes or _stored_names(field)
    is_seen = np.zeros(MOST_VALUES, bool)
    for mask in some_masks(_GLANCED_MASKS if names else _COUNTED_MASKS) if ignore is None or not names else ():
        is_seen[np.flatnonzero(np.bincount(mask.ravel()))] = True
    seen = np.flatnonzero(is_seen).tolist()
    if ignore is None and seen in ([0, _WHITE], [_WHITE]) and len(names or "01") == 2:
        log.info("The masks are black and white, so 255 is taken for class 1. task.samples.ignore=255 would ignore it.")
        return MaskClasses(names or [0, 1], _WHITE, white_is_one=True)
    if ignore is None:
        ignore = _WIDE_WHITE if max(len(names or ()) - 1, *seen, 0) > _WHITE else _WHITE
    return MaskClasses(names or list(range(max({1, *seen} - {ignore}, default=1) + 1)), ignore, white_is_one)


def check_numbering(classes: MaskClasses, field: pa.Field) -> None:
    """Raises if a column names one of the classes too, but gives it another number."""
    numbers = {str(name): number for number, name in enumerate(classes.names) if isinstance(name, str)}
    stored = _stored_names(field) or []
    for number, name in enumerate(stored):
        if stored.count(name) == 1 and numbers.get(str(name), number) != number:
            raise HeadraceError(
                f"A table's masks have {name} as class {number}, but the model has it as {numbers[str(name)]}. "
                "Pack both with one list of classes."
            )


def _stored_names(field: pa.Field) -> list[Label] | None:
    with suppress(ValueError):
        names = json.loads((field.metadata or {}).get(CLASS_NAMES, b""))
        if isinstance(names, list) and 1 < len(names) < MOST_VALUES:
            return list(map(str, names))
    return None
