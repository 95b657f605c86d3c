"""Object detection: `image`, `boxes` (float32, N×M×4, xyxy pixels of the output) and `box_labels` (N×M, −1 pads)."""

from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.core.draws import Keys
from pipelines.core.errors import HeadraceError
from pipelines.images.column import ImageColumn, stretch
from pipelines.images.objects import NO_BOX, Format, Objects, implausible, to_corners
from pipelines.lake.schema import is_list, type_name
from pipelines.rows import Rows
from pipelines.tasks.base import Batch, Context, Made, Samples
from pipelines.tasks.labels import NO_LABEL, ClassNumbers

_PROBED_ROWS = 256
_COORDINATES = [
    ("x", "y", "w", "h"),
    ("x", "y", "width", "height"),
    ("cx", "cy", "w", "h"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x_min", "y_min", "x_max", "y_max"),
    ("x1", "y1", "x2", "y2"),
]


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_null(kind)


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


class Detect(Samples):
    roles = ("image", "boxes", "label")
    padding: Mapping[str, Any] = {"image": 0, "boxes": 0, "box_labels": NO_BOX, "clipped_boxes": 0, "dropped_boxes": 0}
    counters = ("clipped_boxes", "dropped_boxes")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._format, self._has_static_steps = context.settings.data.box_format, bool(context.settings.snapshot.steps)
        self._numbers = ClassNumbers(context.classes)
        self._fields = self._check_types(context.index.schema)
        training = getattr(context.training, "images", None)
        self.images: ImageColumn = ImageColumn(context, training, evaluation=stretch, objects=self._objects)
        self.cost = self.images.cost
        self._check_format(next(context.read_in_order(_PROBED_ROWS))[1])

    def _check_types(self, schema: pa.Schema) -> tuple[str, ...] | None:
        """The names of the coordinates, if a box is a struct."""
        boxes, labels = (schema.field(self.columns[role]).type for role in ("boxes", "label"))
        if not is_list(labels) or pa.types.is_nested(labels.value_type):
            raise HeadraceError(
                f"data.columns.label={self.columns['label']} holds {type_name(labels)}, but task=detect needs a list "
                "with a label for each box. Dots reach into a list of structs: objects.category."
            )
        box = boxes.value_type if is_list(boxes) else None
        if box is not None and (pa.types.is_null(box) or (is_list(box) and _is_number(box.value_type))):
            return None
        names = set(box.names) if box is not None and pa.types.is_struct(box) else set()
        if fields := next((fields for fields in _COORDINATES if names >= set(fields)), None):
            return fields
        raise HeadraceError(
            f"data.columns.boxes={self.columns['boxes']} holds {type_name(boxes)}, not lists of four numbers. "
            "Dots reach into a list of structs: objects.bbox."
        )

    def _check_format(self, rows: Rows) -> None:
        """A few boxes may be off; if many are, they are in another format."""
        objects, sizes = self._objects(rows)[0], self.images.sizes(rows)
        present = (objects.labels != NO_BOX) & sizes.all(axis=1, keepdims=True)
        wrong = {
            name: int((implausible(to_corners(objects.stored, sizes, name), sizes) & present).sum())
            for name in get_args(Format)
        }
        own, total, best = wrong[self._format], int(present.sum()), min(wrong, key=wrong.__getitem__)
        another_fits = wrong[best] < own / 4
        if own and (own == total or own >= 4) and (own > total / 2 or (another_fits and own > total / 8)):
            raise HeadraceError(
                f"data.box_format={self._format}: {own} of the first {total} boxes are empty or outside their images. "
                + (f"They fit data.box_format={best}." if another_fits else "There are: coco (xywh), voc (xyxy), yolo.")
            )

    def _coordinates(self, lists: pa.Array) -> np.ndarray:
        """Of all rows' boxes, K×4. NaN where a box is not four numbers."""
        boxes = lists.flatten()
        if self._fields:
            parts = [pc.struct_field(boxes, name).cast(pa.float64()) for name in self._fields]
            return np.stack([part.to_numpy(zero_copy_only=False) for part in parts], axis=1)
        coordinates = np.full((len(boxes), 4), np.nan)
        if is_list(boxes.type):
            whole = _lengths(boxes) == 4
            values = boxes.filter(whole).flatten().cast(pa.float64())
            coordinates[whole] = values.to_numpy(zero_copy_only=False).reshape(-1, 4)
        return coordinates

    def _objects(self, rows: Rows) -> tuple[Objects, dict[int, str]]:
        boxes, labels = (rows.column(self.columns[role]) for role in ("boxes", "label"))
        counts, label_counts = _lengths(boxes), _lengths(labels)
        slots = np.arange(max(counts.max(), label_counts.max()))
        has_box, has_label = slots < counts[:, None], slots < label_counts[:, None]
        stored, numbers = np.full((*has_box.shape, 4), np.nan), np.full(has_box.shape, NO_BOX)
        stored[has_box], numbers[has_label] = self._coordinates(boxes), self._numbers(labels.flatten())
        faults = {
            "a box of it has no label": (has_label & (numbers == NO_LABEL)).any(axis=1),
            "a box of it is not four numbers": (has_box & ~np.isfinite(stored).all(axis=2)).any(axis=1),
            "its boxes and their labels differ in number": counts != label_counts,
        }
        bad = {place: reason for reason, found in faults.items() for place in np.flatnonzero(found).tolist()}
        stored[list(bad)], numbers[list(bad)] = np.nan, NO_BOX
        return Objects(stored, numbers, self._format), bad

    def make(self, rows: Rows, keys: Keys) -> Made:
        objects, bad_boxes = self._objects(rows)
        images, bad = self.images.make(rows, keys, objects)
        boxes, labels = objects.packed()
        counts = {"clipped_boxes": objects.clipped, "dropped_boxes": objects.dropped}
        return Made({**images, "boxes": boxes, "box_labels": labels, **counts}, bad_boxes | bad)

    def collate(self, batch: Batch) -> Batch:
        most = int((batch["box_labels"] != NO_BOX).sum(axis=1).max())
        return batch | {"boxes": batch["boxes"][:, :most], "box_labels": batch["box_labels"][:, :most]}

    def static(self, rows: Rows) -> tuple[dict[str, pa.Array], dict[int, str]]:
        images, scales, bad = self.images.static(rows)
        lists = rows.column(self.columns["boxes"])
        coordinates = self._coordinates(lists)
        if self._format != "yolo":
            coordinates = coordinates * np.repeat(np.tile(scales, 2), _lengths(lists), axis=0)
        boxes = pa.FixedSizeListArray.from_arrays(coordinates.ravel(), 4).cast(pa.large_list(pa.float64()))
        boxes = pa.LargeListArray.from_arrays(np.cumsum([0, *_lengths(lists)]), boxes)
        return {self.columns["image"]: images, self.columns["boxes"]: boxes}, bad

    def static_recipe(self) -> dict[str, Any]:
        if self._has_static_steps:
            raise HeadraceError("snapshot.steps would move images from under their boxes. Use snapshot.size alone.")
        return self.images.static_recipe() | {"boxes": [self.columns["boxes"], self._format]}

    def static_bytes(self) -> float:
        return self.images.static_bytes()

    def recipe(self) -> dict[str, Any]:
        return self.images.recipe() | {"data.box_format": self._format}

    def facts(self) -> dict[str, Any]:
        return self.images.facts()
