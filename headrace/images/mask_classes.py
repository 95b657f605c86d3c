"""Settles what the values in a table's masks mean: the class of each, and which value is ignored."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.errors import BadRow, HeadraceError
from headrace.images.codecs.masks import MOST_VALUES
from headrace.images.mask_survey import WHITE, WIDE_WHITE, MaskSurvey
from headrace.lake.labels import Label
from headrace.lake.schema import CLASS_NAMES

log = logging.getLogger("headrace")

_COUNTED_MASKS, GLANCED_MASKS = 2048, 64
_NO_CLASS = -1
_NOISE = 8  # how far from its class's level a pixel of a soft mask may be, if there are more than two classes


@dataclass(frozen=True)
class MaskClasses:
    """The fields are the arguments of `task.samples`, as a saved model gives them again."""

    names: list[Label]  # by class number
    ignore: int  # the stored value that is left out, unless it is white and one of `levels`
    white_is_one: bool = False  # the masks are black and white, so 255 stands for class 1
    levels: Sequence[int] | None = None  # the stored value of each class, if that is not its number
    soft_edges: bool = False  # a value between two levels is an edge, and no mistake
    is_white_open: bool = False  # no argument: there are two classes, and no mask or setting has said what 255 is

    @property
    def ignored(self) -> int:
        """The value that ignored pixels have in a batch."""
        if self.levels is None or self.ignore >= len(self.names):
            return self.ignore
        return WHITE if len(self.names) <= WHITE else WIDE_WHITE

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(max(self.ignored, len(self.names) - 1))

    def as_arguments(self) -> dict[str, Any]:
        arguments = {"classes": self.names, "ignore": self.ignore, "white_is_one": self.white_is_one}
        return arguments | ({"levels": list(self.levels), "soft_edges": self.soft_edges} if self.levels else {})

    @cached_property
    def _number_of_value(self) -> np.ndarray:
        levels = np.array(self.levels or range(len(self.names)))
        numbers = np.full(MOST_VALUES, _NO_CLASS, np.int32)
        if self.soft_edges:
            distances = np.abs(np.arange(MOST_VALUES)[:, None] - levels)
            numbers[:] = distances.argmin(axis=1)
            if len(levels) > 2:  # an edge between the darkest and the lightest class passes the levels of the others
                numbers[distances.min(axis=1) > _NOISE] = self.ignored
        numbers[levels] = np.arange(len(levels))
        is_white_a_class = self.ignore in (WHITE, WIDE_WHITE) and abs(levels - self.ignore).min() <= (
            _NOISE if self.soft_edges else 0
        )
        if not is_white_a_class:
            numbers[self.ignore] = self.ignored
        if self.white_is_one:
            numbers[WHITE] = 1
        return numbers

    def numbers(self, values: np.ndarray, renumbering: np.ndarray | None = None) -> np.ndarray:
        """The class numbers of a stored mask. Raises BadRow if it holds a value that is no class.

        `renumbering` is that of the mask's column, if it has one.
        """
        if renumbering is None and not self.levels and not self.white_is_one:  # the values are the numbers already
            is_stray = values.max() >= len(self.names) and (values >= len(self.names)) & (values != self.ignore)
            numbers = values
        else:
            numbers = (self._number_of_value if renumbering is None else renumbering).take(values)
            is_stray = numbers == _NO_CLASS
        if np.any(is_stray):
            raise BadRow(
                f"its mask holds {values[is_stray].max()}, but there are {len(self.names)} classes and {self.ignore} "
                "is ignored (see data.classes and task.samples.ignore; for soft edges, +task.samples.soft_edges=true)"
            )
        return numbers.astype(self.dtype, copy=False)

    def renumbering(self, field: pa.Field) -> np.ndarray | None:
        """The class number of each stored value, if a column names these classes too, but numbers them otherwise."""
        numbers = {name: number for number, name in enumerate(self.names) if isinstance(name, str)}
        stored = _stored_names(field) or []
        if all(numbers.get(name, value) == value or stored.count(name) > 1 for value, name in enumerate(stored)):
            return None
        renumbering = np.full(MOST_VALUES, _NO_CLASS, np.int32)
        renumbering[: len(stored)] = [numbers.get(name, _NO_CLASS) for name in stored]
        if self.ignore >= len(stored):
            renumbering[self.ignore] = self.ignored
        return renumbering


def given_names(classes: Any, pinned: Sequence[Label] | None) -> list[Label] | None:
    """The classes of `task.samples.classes`, or those that `data.classes` has `pinned`, or None.

    Both may be given if one has the names and the other their number or their values in the masks.
    """
    names = list(range(classes)) if isinstance(classes, int) and classes < MOST_VALUES else classes
    if not (names is None or (isinstance(names, list) and 1 < len(names) < MOST_VALUES)):
        raise HeadraceError(f"task.samples.classes={classes} must be the number of classes, 2 or more, or their names.")
    named = [list(own) for own in (names, pinned) if own and any(isinstance(name, str) for name in own)]
    if pinned and names and (len(pinned) != len(names) or named != named[::-1]):
        raise HeadraceError(f"data.classes={list(pinned)} differs from task.samples.classes={classes}. Leave it out.")
    if pinned and not 1 < len(set(pinned)) == len(pinned):
        raise HeadraceError("data.classes must list two classes or more, the background too, and each only once.")
    return named[0] if named else list(pinned) if pinned else names


def settle(
    names: list[Label] | None,
    field: pa.Field,
    survey_of: Callable[[int], MaskSurvey],
    *,
    ignore: int | None,
    levels: Sequence[int] | None,
    soft_edges: bool,
    may_stop: bool,
) -> MaskClasses:
    """Takes what the settings leave open from the column's metadata, or else from `survey_of(count)` masks.

    If it `may_stop`, it raises for masks whose values may not be class numbers, unless a setting says what they are.
    """
    if ignore is not None and not (isinstance(ignore, int) and 0 <= ignore < MOST_VALUES):
        raise HeadraceError(f"task.samples.ignore={ignore} must be a value of the masks, from 0 to {WIDE_WHITE}.")
    if levels and not all(0 <= level < MOST_VALUES for level in levels):
        raise HeadraceError(f"The numbers in data.classes are values of the masks, so from 0 to {WIDE_WHITE}.")
    names = names or list(_stored_names(field) or ()) or None
    survey = survey_of(GLANCED_MASKS if names else _COUNTED_MASKS)
    if names and not {*(levels or range(len(names))), WHITE, ignore} >= set(survey.seen):
        survey = survey_of(_COUNTED_MASKS)
    seen, is_soft = survey.seen, soft_edges or survey.has_soft_edges
    if may_stop and ignore is None and survey.moving_colour:
        raise HeadraceError(
            f"The masks in column {field.name} have different palettes: the colour {survey.moving_colour} has one "
            "number in some, and another in others. Save them all with one palette or, if the numbers are the classes "
            "whatever their colours, set task.samples.ignore=255."
        )
    is_black_and_white = seen in ([0, WHITE], [WHITE]) and not is_soft
    if ignore is None and is_black_and_white and len(names or "01") == 2 and not levels:
        log.info("The masks are black and white, so 255 is taken for class 1. task.samples.ignore=255 would ignore it.")
        return MaskClasses(names or [0, 1], WHITE, white_is_one=True)
    if may_stop and ignore is None and survey.mixes_one_and_white and len(names or "01") == 2:
        raise HeadraceError(
            f"Some masks in column {field.name} hold 0 and 1, and the others 0 and 255. Set "
            "+task.samples.white_is_one=true if both mark the object, or task.samples.ignore=255 to ignore 255."
        )
    is_picture = is_soft or survey.has_grey_levels
    if is_picture and may_stop and not names and ignore is None:
        raise HeadraceError(_undecided(field.name, survey, is_soft=is_soft))
    found = [level for level in survey.levels if level != ignore]
    if is_picture and names and not levels and len(found) == len(names):
        levels = found  # the classes count from dark to light
    is_white_open = ignore is None and not levels and len(names or "01") == 2 and set(seen) <= {0, 1}
    if ignore is None:
        ignore = WIDE_WHITE if max(len(names or ()) - 1, *seen, 0) > WHITE else WHITE
    classes = MaskClasses(names or list(range(max({1, *seen} - {ignore}, default=1) + 1)), ignore)
    if soft_edges and not levels:
        raise HeadraceError("task.samples.soft_edges needs the value of each class, as in data.classes=[0,255].")
    # Values that lie close together are class numbers, of which those that are not listed are no edges.
    is_soft = soft_edges or (is_soft and min(np.diff(sorted(levels or [0, 0]))) > _NOISE)
    if levels:
        return replace(classes, levels=levels, soft_edges=bool(is_soft))
    return replace(classes, is_white_open=is_white_open)


def _undecided(column: str, survey: MaskSurvey, *, is_soft: bool) -> str:
    levels = ",".join(map(str, survey.levels))
    kind = "have soft edges, as resizing or JPEG leaves them" if is_soft else "hold grey levels"
    otherwise = " If they are class numbers, and 255 is to be ignored, set task.samples.ignore=255."
    return (
        f"The masks in column {column} {kind}, so their {len(survey.seen)} values may not be class numbers. List the "
        f"value of each class, as in data.classes=[{levels}].{'' if survey.are_lossy else otherwise}"
    )


def _stored_names(field: pa.Field) -> list[str] | None:
    with suppress(ValueError):
        names = json.loads((field.metadata or {}).get(CLASS_NAMES, b""))
        if isinstance(names, list) and 1 < len(names) < MOST_VALUES:
            return list(map(str, names))
    return None
