"""The field of an image and its mask, for semantic segmentation."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import cv2
import numpy as np
import pyarrow as pa

from headrace.errors import BadRow, HeadraceError
from headrace.fields.base import column_of, derived, found, setting
from headrace.fields.image import Image
from headrace.images.cells import CellReader
from headrace.images.codecs.decode import BAD_ROW_MARK, Cell
from headrace.images.codecs.masks import MOST_VALUES, palette_numbers, read_mask
from headrace.images.mask_classes import NOISE, WHITE, WIDE_WHITE, MaskClasses, MaskSurvey, stored_names
from headrace.images.masks import Masks
from headrace.images.static import refuse_moving_transforms
from headrace.lake.labels import Label
from headrace.order.draws import Keys
from headrace.samples import buffers
from headrace.samples.base import Cost, Made, SplitTable
from headrace.samples.rows import Rows
from headrace.samples.stage_clock import timing

log = logging.getLogger("headrace")

_COUNTED_MASKS, _GLANCED_MASKS = 2048, 64
_BLACK_AND_WHITE = ([0, WHITE], [WHITE])


@dataclass(frozen=True, kw_only=True)
class ImageWithMask(Image):
    """Adds `mask` (int64, N×H×W), with a class number for each pixel, to the image.

    `classes` is their number or their names, unless `data.classes` gives them, and `ignore` is a value to leave out.
    The other arguments are explained at `MaskClasses`.
    """

    mask: str = column_of("mask")
    classes: int | list[Label] | None = None
    ignore: int | None = None
    white_is_one: bool = False
    levels: list[int] | None = None
    soft_edges: bool = False
    pinned_classes: tuple[Label, ...] | None = setting("data.classes", is_shared=True)
    mask_cells: CellReader = found()
    meaning: MaskClasses = found()
    renumbering: np.ndarray | None = found()

    may_crop = False
    gil_share, is_thread_safe = 1.0, Image.is_thread_safe

    def open(self, table: SplitTable, training: Self | None) -> Self:
        field = replace(self, mask_cells=self.cell_reader(table, self.mask, self.own("mask"), None))
        meaning = training.meaning if training else field._settle(table)
        # Only another table may mark its objects with 255.
        may_be_white = training and meaning.is_white_open and self.val_path
        if may_be_white and field._survey(table, _GLANCED_MASKS).seen in _BLACK_AND_WHITE:
            meaning = replace(meaning, white_is_one=True)
        field = replace(field, meaning=meaning, renumbering=meaning.renumbering(table.source_field(self.mask)))
        return field.open_with(table, training, lambda rows: (field._masks(rows), None))

    def _given_names(self) -> list[Label] | None:
        """`classes` and `data.classes` may both be given, if one has the names and the other their number or values."""
        given, pinned = self.classes, list(self.pinned_classes or ())
        names: Any = list(range(given)) if isinstance(given, int) and given < MOST_VALUES else given
        if not (names is None or (isinstance(names, list) and 1 < len(names) < MOST_VALUES)):
            raise HeadraceError(
                f"task.samples.classes={given} must be the number of classes, 2 or more, or their names."
            )
        named = [own for own in (names, pinned) if own and any(isinstance(name, str) for name in own)]
        if pinned and names and (len(pinned) != len(names) or named != named[::-1]):
            raise HeadraceError(f"data.classes={pinned} differs from task.samples.classes={given}. Leave it out.")
        if pinned and not 1 < len(set(pinned)) == len(pinned):
            raise HeadraceError("data.classes must list two classes or more, the background too, and each only once.")
        return named[0] if named else pinned or names

    def _settle(self, table: SplitTable) -> MaskClasses:
        """Takes what the settings leave open from the column's metadata, or else from a survey of the masks."""
        names, ignore = self._given_names(), self.ignore
        values = [label for label in self.pinned_classes or () if isinstance(label, int)]
        are_levels = len(values) == len(names or ()) and values != list(range(len(values)))
        levels = self.levels or (values if are_levels else None)
        if ignore is not None and not (isinstance(ignore, int) and 0 <= ignore < MOST_VALUES):
            raise HeadraceError(f"task.samples.ignore={ignore} must be a value of the masks, from 0 to {WIDE_WHITE}.")
        if levels and not all(0 <= level < MOST_VALUES for level in levels):
            raise HeadraceError(f"The numbers in data.classes are values of the masks, so from 0 to {WIDE_WHITE}.")
        names = names or stored_names(table.source_field(self.mask))
        survey = self._survey(table, _GLANCED_MASKS if names else _COUNTED_MASKS)
        if names and not {*(levels or range(len(names))), WHITE, ignore} >= set(survey.seen):
            survey = self._survey(table, _COUNTED_MASKS)
        seen, is_soft = survey.seen, self.soft_edges or survey.has_soft_edges
        if ignore is None and not self.white_is_one and not table.source:  # a snapshot's source has passed already
            self._refuse_doubtful(survey, names, is_soft=is_soft)
        may_be_binary = ignore is None and len(names) in (0, 2) and not levels
        if may_be_binary and seen in _BLACK_AND_WHITE and not is_soft:
            log.info(
                "The masks are black and white, so 255 is taken for class 1. task.samples.ignore=255 would ignore it."
            )
            return MaskClasses(names or [0, 1], WHITE, white_is_one=True)
        regions = [level for level in survey.levels if level != ignore]
        if (is_soft or survey.has_grey_levels) and names and not levels and len(regions) == len(names):
            levels = regions  # the classes count from dark to light
        if ignore is None:
            ignore = WIDE_WHITE if max(len(names) - 1, *seen, 0) > WHITE else WHITE
        names = names or list(range(max({1, *seen} - {ignore}, default=1) + 1))
        if levels:  # values that lie close together are class numbers, of which those that are not listed are no edges
            is_soft = self.soft_edges or (is_soft and min(np.diff(sorted(levels))) > NOISE)
            return MaskClasses(names, ignore, self.white_is_one, levels, soft_edges=bool(is_soft))
        if self.soft_edges:
            raise HeadraceError("task.samples.soft_edges needs the value of each class, as in data.classes=[0,255].")
        return MaskClasses(names, ignore, self.white_is_one, is_white_open=may_be_binary and set(seen) <= {0, 1})

    def _refuse_doubtful(self, survey: MaskSurvey, names: list[Label], *, is_soft: bool) -> None:
        """Raises for masks whose values may not be class numbers."""
        if survey.moving_colour:
            raise HeadraceError(
                f"The masks in column {self.mask} have different palettes: the colour {survey.moving_colour} has one "
                "number in some, and another in others. Save them all with one palette or, if the numbers are the "
                "classes whatever their colours, set task.samples.ignore=255."
            )
        if survey.mixes_one_and_white and len(names) in (0, 2):
            raise HeadraceError(
                f"Some masks in column {self.mask} hold 0 and 1, and the others 0 and 255. Set "
                "+task.samples.white_is_one=true if both mark the object, or task.samples.ignore=255 to ignore 255."
            )
        if (is_soft or survey.has_grey_levels) and not names:
            kind = "have soft edges, as resizing or JPEG leaves them" if is_soft else "hold grey levels"
            otherwise = " If they are class numbers, and 255 is to be ignored, set task.samples.ignore=255."
            raise HeadraceError(
                f"The masks in column {self.mask} {kind}, so their {len(survey.seen)} values may not be class numbers. "
                f"List the value of each class, as in data.classes=[{','.join(map(str, survey.levels))}]."
                f"{'' if survey.are_lossy else otherwise}"
            )

    @derived
    def padding(self) -> dict[str, Any]:
        return {self.name: 0, self.own("mask"): self.meaning.ignored if self.meaning else WHITE}

    @derived
    def narrow(self) -> tuple[str, ...]:
        return (self.own("mask"),)

    @derived
    def cost(self) -> Cost:
        seconds, size = super().cost
        return Cost(2 * seconds, size + self.size[0] * self.size[1] * self.meaning.dtype.itemsize)

    def _survey(self, table: SplitTable, count: int) -> MaskSurvey:
        """Surveys about `count` masks. JPEGs count only if there are no others, among which they are bad rows."""
        palettes: list[dict[str, int]] = []

        def masks(*, may_be_lossy: bool) -> Iterator[np.ndarray]:
            for rows in table.read_spread(self.mask, count):
                for cell in self.mask_cells(rows):
                    with suppress(BadRow):  # training reports that
                        yield read_mask(cell, self.max_pixels, may_be_lossy=may_be_lossy)
                        if len(palettes) < _GLANCED_MASKS:
                            palettes.append(palette_numbers(cell, self.max_pixels))

        survey = MaskSurvey(masks(may_be_lossy=False))
        survey.compare_palettes(palettes)
        return survey if survey.seen else MaskSurvey(masks(may_be_lossy=True), are_lossy=True)

    def _read(self, cell: Cell) -> np.ndarray:
        return read_mask(cell, self.max_pixels, may_be_lossy=self.meaning.soft_edges)

    def _masks(self, rows: Rows) -> Masks:
        cells = self.mask_cells(rows)

        def read(place: int) -> np.ndarray:
            with timing("decode"):
                return self.meaning.numbers(self._read(cells[place]), self.renumbering)

        return Masks(len(rows), read, self.meaning.ignored)

    def make(self, rows: Rows, keys: Keys) -> Made:  # type: ignore[override]
        masks = self._masks(rows)
        images, bad = super().make(rows, keys, masks)
        stacked = buffers.empty((len(rows), *self.size), self.meaning.dtype)
        for place, mask in masks.each(bad):
            stacked[place] = mask
        stacked[list(bad)] = self.meaning.ignored
        return Made(images | {self.own("mask"): stacked}, bad)

    def static(self, rows: Rows) -> Made:
        """Returns the snapshot's images, and the masks as PNGs of the same size, with the values that they had."""
        (images, geometry, bad), cells = self.shrunk(rows), self.mask_cells(rows)
        masks = Masks(len(rows), lambda place: self._read(cells[place]), self.meaning.ignore)
        masks.start(list(range(len(rows))), geometry.source[:, 2:])
        masks.follow(geometry)
        files = {place: cv2.imencode(".png", mask)[1].tobytes() for place, mask in masks.each(bad)}
        files |= {place: BAD_ROW_MARK + reason.encode() for place, reason in bad.items()}
        encoded = pa.array([files[place] for place in range(len(rows))], pa.large_binary())
        return Made({self.column: images, self.mask: encoded}, bad)

    def static_recipe(self) -> dict[str, Any]:
        refuse_moving_transforms(self.snapshot_steps, "masks")
        own = {"mask": self.mask} | ({"soft_edges": True} if self.meaning.soft_edges else {})
        return super().static_recipe() | own | self.files_recipe("mask files", self.mask_cells)

    def facts(self) -> dict[str, Any]:
        classes = self.meaning
        arguments = {"classes": classes.names, "ignore": classes.ignore, "white_is_one": classes.white_is_one}
        if classes.levels:
            arguments |= {"levels": list(classes.levels), "soft_edges": classes.soft_edges}
        if classes.is_white_open and not self.is_of_a_source:  # all sources must state the same facts
            del arguments["ignore"]
        own = {"classes": classes.names, "ignore": classes.ignored, "task_arguments": arguments}
        return super().facts() | own
