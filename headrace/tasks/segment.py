"""Semantic segmentation: `image`, and `mask` (int64, N×H×W) with a class number for each pixel."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import cv2
import numpy as np
import pyarrow as pa

from headrace.errors import BadRow, HeadraceError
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
from headrace.samples.base import Context, Cost, Made
from headrace.samples.rows import Rows
from headrace.samples.stage_clock import timing
from headrace.tasks.on_images import OnImages


class Segment(OnImages):
    """The data half of `task=segment`. `classes` is their number or their names, and `ignore` a value to leave out.

    `data.classes` takes the place of `classes`. The other arguments are explained at `MaskClasses`.
    """

    roles = ("image", "mask")
    padding: Mapping[str, Any] = {"image": 0, "mask": 255}
    narrow = ("mask",)

    def __init__(
        self,
        context: Context,
        classes: int | list[Label] | None = None,
        ignore: int | None = None,
        white_is_one: bool = False,
        levels: list[int] | None = None,
        soft_edges: bool = False,
    ) -> None:
        data = context.settings.data
        self._max_pixels, self._has_static_transforms = data.max_pixels, bool(context.settings.snapshot.steps)
        self._cells, self._is_a_source = CellReader.of(context, "mask"), data.is_a_source
        field = (context.source or context.index).schema.field(data.columns["mask"])
        self.classes: MaskClasses
        if isinstance(context.training, Segment):
            self.classes = context.training.classes
            if self.classes.is_white_open and data.val_path:  # another table may mark its objects with 255
                is_white = self._survey(context, mask_classes.GLANCED_MASKS).seen in ([0, WHITE], [WHITE])
                self.classes = replace(self.classes, white_is_one=self.classes.white_is_one or is_white)
        else:
            names = mask_classes.given_names(classes, data.classes)
            values = [label for label in data.classes or () if isinstance(label, int)]
            if len(values) == len(names or ()) and values != list(range(len(values))):
                levels = levels or values
            settled = mask_classes.settle(
                names,
                field,
                partial(self._survey, context),
                ignore=ignore,
                levels=levels,
                soft_edges=soft_edges,
                may_stop=not (context.source or white_is_one),  # a snapshot's source has passed already
            )
            self.classes = replace(settled, white_is_one=white_is_one or settled.white_is_one)
        self._renumbering = self.classes.renumbering(field)
        self.padding = {"image": 0, "mask": self.classes.ignored}
        super().__init__(context, evaluation=stretch, annotations=lambda rows: (self._masks(rows), None))
        pixels = self.images.size[0] * self.images.size[1]
        self.cost = Cost(2 * self.cost.seconds, self.cost.bytes + pixels * self.classes.dtype.itemsize)
        self.gil_share = 1.0

    def _survey(self, context: Context, count: int) -> MaskSurvey:
        """Surveys about `count` masks. JPEGs count only if there are no others, among which they are bad rows."""

        palettes: list[dict[str, int]] = []

        def masks(*, may_be_lossy: bool) -> Iterator[np.ndarray]:
            for rows in context.read_spread(context.settings.data.columns["mask"], count):
                for cell in self._cells(rows):
                    with suppress(BadRow):  # training reports that
                        yield read_mask(cell, self._max_pixels, may_be_lossy=may_be_lossy)
                        if len(palettes) < mask_classes.GLANCED_MASKS:
                            palettes.append(palette_numbers(cell, self._max_pixels))

        survey = MaskSurvey(masks(may_be_lossy=False))
        survey.compare_palettes(palettes)
        return survey if survey.seen else MaskSurvey(masks(may_be_lossy=True), are_lossy=True)

    def _read(self, cell: Cell) -> np.ndarray:
        return read_mask(cell, self._max_pixels, may_be_lossy=self.classes.soft_edges)

    def _masks(self, rows: Rows) -> Masks:
        cells = self._cells(rows)

        def read(place: int) -> np.ndarray:
            with timing("decode"):
                return self.classes.numbers(self._read(cells[place]), self._renumbering)

        return Masks(len(rows), read, self.classes.ignored)

    def make(self, rows: Rows, keys: Keys) -> Made:
        masks = self._masks(rows)
        images, bad = self.images.make(rows, keys, masks)
        return Made({**images, "mask": masks.stacked(self.images.size, self.classes.dtype, bad)}, bad)

    def static(self, rows: Rows) -> tuple[dict[str, pa.Array], dict[int, str]]:
        """Returns the snapshot's images, and the masks as PNGs of the same size, with the values that they had."""
        (images, scales, bad), cells, sizes = self.images.static(rows), self._cells(rows), self.images.sizes(rows)
        masks = Masks(len(rows), lambda place: self._read(cells[place]), self.classes.ignore)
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
        return {self.columns["image"]: images, self.columns["mask"]: encoded}, bad

    def static_recipe(self) -> dict[str, Any]:
        if self._has_static_transforms:
            raise HeadraceError("snapshot.steps would move images from under their masks. Use snapshot.size alone.")
        own = {"mask": self.columns["mask"]} | ({"soft_edges": True} if self.classes.soft_edges else {})
        return super().static_recipe() | own | self.images.files_recipe("mask files", self._cells)

    def facts(self) -> dict[str, Any]:
        classes = self.classes
        arguments = classes.as_arguments()
        if classes.is_white_open and not self._is_a_source:  # all sources must state the same facts
            del arguments["ignore"]
        own = {"classes": classes.names, "ignore": classes.ignored, "task_arguments": arguments}
        return super().facts() | own
