"""The field of an image and its mask, for semantic segmentation."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import cv2
import numpy as np
import pyarrow as pa

from headrace.errors import BadRow
from headrace.fields.base import column_of, derived, found, setting
from headrace.fields.image import Image
from headrace.images import mask_classes
from headrace.images.cells import CellReader
from headrace.images.codecs.decode import BAD_ROW_MARK, Cell
from headrace.images.codecs.masks import palette_numbers, read_mask
from headrace.images.evaluation import stretch
from headrace.images.geometry import Geometry, whole
from headrace.images.mask_classes import MaskClasses
from headrace.images.mask_survey import WHITE, MaskSurvey
from headrace.images.masks import Masks
from headrace.lake.labels import Label
from headrace.order.draws import Keys
from headrace.samples.base import Cost, Made, SplitTable
from headrace.samples.rows import Rows
from headrace.samples.stage_clock import timing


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

    narrow = ("mask",)
    gil_share, is_thread_safe = 1.0, Image.is_thread_safe

    def open(self, table: SplitTable, training: Self | None) -> Self:
        field = replace(self, mask_cells=self.cell_reader(table, self.mask, "mask"))
        meaning = field._as_in_training(table, training.meaning) if training else field._settle(table)
        field = replace(field, meaning=meaning, renumbering=meaning.renumbering(table.source_field(self.mask)))
        return field.open_with(table, training, stretch, lambda rows: (field._masks(rows), None))

    def _settle(self, table: SplitTable) -> MaskClasses:
        names = mask_classes.given_names(self.classes, self.pinned_classes)
        values = [label for label in self.pinned_classes or () if isinstance(label, int)]
        are_levels = len(values) == len(names or ()) and values != list(range(len(values)))
        settled = mask_classes.settle(
            names,
            table.source_field(self.mask),
            partial(self._survey, table),
            ignore=self.ignore,
            levels=self.levels or (values if are_levels else None),
            soft_edges=self.soft_edges,
            may_stop=not (table.source or self.white_is_one),  # a snapshot's source has passed already
        )
        return replace(settled, white_is_one=self.white_is_one or settled.white_is_one)

    def _as_in_training(self, table: SplitTable, meaning: MaskClasses) -> MaskClasses:
        if not (meaning.is_white_open and self.val_path):  # only another table may mark its objects with 255
            return meaning
        is_white = self._survey(table, mask_classes.GLANCED_MASKS).seen in ([0, WHITE], [WHITE])
        return replace(meaning, white_is_one=meaning.white_is_one or is_white)

    @derived
    def padding(self) -> dict[str, Any]:
        return {self.name: 0, "mask": self.meaning.ignored if self.meaning else WHITE}

    @derived
    def cost(self) -> Cost:
        seconds, size = self.image_cost
        return Cost(2 * seconds, size + self.size[0] * self.size[1] * self.meaning.dtype.itemsize)

    def _survey(self, table: SplitTable, count: int) -> MaskSurvey:
        """Surveys about `count` masks. JPEGs count only if there are no others, among which they are bad rows."""
        palettes: list[dict[str, int]] = []

        def masks(*, may_be_lossy: bool) -> Iterator[np.ndarray]:
            for rows in table.read_spread(self.mask, count):
                for cell in self.mask_cells(rows):
                    with suppress(BadRow):  # training reports that
                        yield read_mask(cell, self.max_pixels, may_be_lossy=may_be_lossy)
                        if len(palettes) < mask_classes.GLANCED_MASKS:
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
        return Made({**images, "mask": masks.stacked(self.size, self.meaning.dtype, bad)}, bad)

    def static(self, rows: Rows) -> tuple[dict[str, pa.Array], dict[int, str]]:
        """Returns the snapshot's images, and the masks as PNGs of the same size, with the values that they had."""
        (images, scales, bad), cells, (_, sizes) = self.shrunk(rows), self.mask_cells(rows), self.headers(rows)
        masks = Masks(len(rows), lambda place: self._read(cells[place]), self.meaning.ignore)
        masks.start(list(range(len(rows))), sizes)
        masks.follow(Geometry.of(whole(sizes), np.rint(sizes * scales[:, ::-1]).astype(np.int64)))

        def stored(place: int) -> bytes:
            try:
                if place not in bad:
                    return cv2.imencode(".png", masks.sample(place)["mask"])[1].tobytes()
            except BadRow as error:
                bad[place] = str(error)
            return BAD_ROW_MARK + bad[place].encode()

        encoded = pa.array(map(stored, range(len(rows))), pa.large_binary())
        return {self.column: images, self.mask: encoded}, bad

    def static_recipe(self) -> dict[str, Any]:
        self.refuse_moving_snapshot_steps("masks")
        own = {"mask": self.mask} | ({"soft_edges": True} if self.meaning.soft_edges else {})
        return super().static_recipe() | own | self.files_recipe("mask files", self.mask_cells)

    def facts(self) -> dict[str, Any]:
        classes = self.meaning
        arguments = classes.as_arguments()
        if classes.is_white_open and not self.is_of_a_source:  # all sources must state the same facts
            del arguments["ignore"]
        own = {"classes": classes.names, "ignore": classes.ignored, "task_arguments": arguments}
        return super().facts() | own
