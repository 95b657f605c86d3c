"""Object detection: `image`, `boxes` (float32, N×M×4, xyxy pixels of the output) and `box_labels` (N×M, −1 pads)."""

from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.images.boxes import NO_BOX, Boxes, Format, implausible, to_corners
from headrace.images.evaluation import stretch
from headrace.lake.schema import is_list, type_name
from headrace.order.draws import Keys
from headrace.samples.base import Batch, Context, Made
from headrace.samples.label_column import NO_LABEL, ClassNumbers
from headrace.samples.rows import Rows
from headrace.tasks.on_images import OnImages

_PROBED_ROWS = 256
# The field names by which a struct is known as a box. `data.box_format` still says what the four numbers mean.
_BOX_FIELD_NAMES = [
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


class Detect(OnImages):
    """The data half of `task=detect`. Boxes follow their image through the transforms."""

    roles = ("image", "boxes", "label")
    padding: Mapping[str, Any] = {"image": 0, "boxes": 0, "box_labels": NO_BOX, "clipped_boxes": 0, "dropped_boxes": 0}
    counters = ("clipped_boxes", "dropped_boxes")

    def __init__(self, context: Context) -> None:
        self.columns, self._format = context.settings.data.columns, context.settings.data.box_format
        self._has_static_transforms = bool(context.settings.snapshot.steps)
        self._class_numbers = ClassNumbers(context.classes)
        self._box_fields = self._check_types(context.index.schema)
        super().__init__(context, evaluation=stretch, annotations=self._read_boxes)
        self.gil_share = 1.0
        self._check_format(next(context.read_in_order(_PROBED_ROWS))[1])

    def _check_types(self, schema: pa.Schema) -> tuple[str, ...] | None:
        """Checks the types of the box and label columns. Returns a box's field names if it is a struct, else None."""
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
        if fields := next((fields for fields in _BOX_FIELD_NAMES if names >= set(fields)), None):
            return fields
        raise HeadraceError(
            f"data.columns.boxes={self.columns['boxes']} holds {type_name(boxes)}, not lists of four numbers. "
            "Dots reach into a list of structs: objects.bbox."
        )

    def _check_format(self, rows: Rows) -> None:
        """Raises HeadraceError if these rows' boxes seem not to be in `data.box_format`. A few may be off."""
        boxes, sizes = self._read_boxes(rows)[0], self.images.sizes(rows)
        present = (boxes.labels != NO_BOX) & sizes.all(axis=1, keepdims=True)
        wrong_by_format = {
            name: int((implausible(to_corners(boxes.stored, sizes, name), sizes) & present).sum())
            for name in get_args(Format)
        }
        wrong, total = wrong_by_format[self._format], int(present.sum())
        best = min(wrong_by_format, key=wrong_by_format.__getitem__)
        another_fits = wrong_by_format[best] < wrong / 4
        enough_to_judge = wrong >= 4 or 0 < wrong == total
        too_many = wrong > total / 2 or (another_fits and wrong > total / 8)
        if enough_to_judge and too_many:
            advice = (
                f"They fit data.box_format={best}." if another_fits else "There are: coco (xywh), voc (xyxy), yolo."
            )
            raise HeadraceError(
                f"data.box_format={self._format}: {wrong} of the first {total} boxes are empty or outside their "
                f"images. {advice}"
            )

    def _coordinates(self, lists: pa.Array) -> np.ndarray:
        """Returns the boxes of all rows, one after another, as K×4. A box that is not four numbers has NaN."""
        boxes = lists.flatten()
        if self._box_fields:
            parts = [pc.struct_field(boxes, name).cast(pa.float64()) for name in self._box_fields]
            return np.stack([part.to_numpy(zero_copy_only=False) for part in parts], axis=1)
        coordinates = np.full((len(boxes), 4), np.nan)
        if is_list(boxes.type):
            has_four = _lengths(boxes) == 4
            values = boxes.filter(has_four).flatten().cast(pa.float64())
            coordinates[has_four] = values.to_numpy(zero_copy_only=False).reshape(-1, 4)
        return coordinates

    def _read_boxes(self, rows: Rows) -> tuple[Boxes, dict[int, str]]:
        """Returns the rows' boxes with their class numbers, and why each bad row is bad. A bad row gets no boxes."""
        boxes, labels = (rows.column(self.columns[role]) for role in ("boxes", "label"))
        counts, label_counts = _lengths(boxes), _lengths(labels)
        slots = np.arange(max(counts.max(), label_counts.max()))
        has_box, has_label = slots < counts[:, None], slots < label_counts[:, None]
        stored, numbers = np.full((*has_box.shape, 4), np.nan), np.full(has_box.shape, NO_BOX)
        stored[has_box], numbers[has_label] = self._coordinates(boxes), self._class_numbers(labels.flatten())
        checks = {
            "a box of it has no label": (has_label & (numbers == NO_LABEL)).any(axis=1),
            "a box of it is not four numbers": (has_box & ~np.isfinite(stored).all(axis=2)).any(axis=1),
            "its boxes and their labels differ in number": counts != label_counts,
        }
        bad = {place: reason for reason, is_bad in checks.items() for place in np.flatnonzero(is_bad).tolist()}
        stored[list(bad)], numbers[list(bad)] = np.nan, NO_BOX
        return Boxes(stored, numbers, self._format), bad

    def make(self, rows: Rows, keys: Keys) -> Made:
        boxes, bad_boxes = self._read_boxes(rows)
        images, bad_images = self.images.make(rows, keys, boxes)
        corners, labels = boxes.packed()
        counts = {"clipped_boxes": boxes.clipped, "dropped_boxes": boxes.dropped}
        return Made({**images, "boxes": corners, "box_labels": labels, **counts}, bad_boxes | bad_images)

    def collate(self, batch: Batch) -> Batch:
        """Trims the padding to the row that has the most boxes in this rank's batch."""
        most = int((batch["box_labels"] != NO_BOX).sum(axis=1).max())
        return batch | {"boxes": batch["boxes"][:, :most], "box_labels": batch["box_labels"][:, :most]}

    def static(self, rows: Rows) -> tuple[dict[str, pa.Array], dict[int, str]]:
        """Returns the snapshot's images, and the boxes scaled to match. YOLO's are relative, so need no scaling."""
        images, scales, bad = self.images.static(rows)
        lists = rows.column(self.columns["boxes"])
        coordinates = self._coordinates(lists)
        if self._format != "yolo":
            coordinates = coordinates * np.repeat(np.tile(scales, 2), _lengths(lists), axis=0)
        boxes = pa.FixedSizeListArray.from_arrays(coordinates.ravel(), 4).cast(pa.large_list(pa.float64()))
        boxes = pa.LargeListArray.from_arrays(np.cumsum([0, *_lengths(lists)]), boxes)
        return {self.columns["image"]: images, self.columns["boxes"]: boxes}, bad

    def static_recipe(self) -> dict[str, Any]:
        if self._has_static_transforms:
            raise HeadraceError("snapshot.steps would move images from under their boxes. Use snapshot.size alone.")
        return self.images.static_recipe() | {"boxes": [self.columns["boxes"], self._format]}

    def recipe(self) -> dict[str, Any]:
        return self.images.recipe() | {"data.box_format": self._format}

    def facts(self) -> dict[str, Any]:
        return self.images.facts() | {"box_format": self._format}
