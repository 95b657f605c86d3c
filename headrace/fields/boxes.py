"""The field of an image and its bounding boxes, for object detection."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.fields.base import CLASSES, column_of, derived, found, setting
from headrace.fields.image import Image
from headrace.images import box_formats
from headrace.images.boxes import FORMATS, NO_BOX, Boxes, Format, extent
from headrace.images.static import refuse_moving_transforms
from headrace.kernel.columns import is_number
from headrace.lake.labels import Label
from headrace.lake.schema import is_list, type_name
from headrace.order.draws import Keys
from headrace.samples.base import Batch, Made, SplitTable
from headrace.samples.classes import NO_LABEL, ClassNumbers
from headrace.samples.rows import Rows, list_lengths

_PROBED_ROWS, _MOST_PROBES = 256, 16
# The names of the lists that flag some boxes. A crowd is no object, and a difficult object is one that no score counts.
_CROWDS = ("iscrowd", "is_crowd", "isCrowd", "IsCrowd", "is_group_of", "IsGroupOf")
_DIFFICULT = ("difficult", "is_difficult", "Difficult", "isDifficult")
_SET = ("1", "true", "yes")  # a flag, as text
_IGNORED = 2**20  # is added to the class number of a box that no score counts, while it goes through the transforms
_COUNTERS = ("clipped_boxes", "dropped_boxes")
_ARRAYS = {"boxes": "box_labels", "ignored_boxes": "ignored_labels"}


def _beside(boxes: str, names: tuple[str, ...]) -> list[str]:
    """The columns of these names that would belong to a column of boxes: its own fields, and its siblings."""
    parent = boxes[: boxes.rfind(".") + 1]
    return [prefix + name for prefix in (f"{boxes}.", parent) for name in names]


@dataclass(frozen=True, kw_only=True)
class ImageWithBoxes(Image):
    """Adds `boxes` (float32, N×M×4, xyxy pixels of the output) and `box_labels` (N×M, −1 pads) to the image.

    If the table marks crowds or difficult objects, validation has those apart, in `ignored_boxes` and `ignored_labels`.
    """

    boxes: str = column_of("boxes")
    label: str = column_of("label")
    box_format: Format = setting("data.box_format")
    classes: tuple[Label, ...] | None = setting(CLASSES, is_shared=True)
    numbers: ClassNumbers = found()
    box_fields: box_formats.Fields | None = found()  # if a box is a struct
    flags: tuple[str, ...] = found(())  # the columns that flag the boxes to set aside

    labels_in, may_crop = "label", False
    gil_share, is_thread_safe = 1.0, Image.is_thread_safe

    def columns_if_present(self) -> tuple[str, ...]:
        return tuple(_beside(self.boxes, _CROWDS + _DIFFICULT))

    def open(self, table: SplitTable, training: Self | None) -> Self:
        source = replace(table, index=table.source or table.index)  # a snapshot's boxes have lost their names
        field = replace(self, numbers=ClassNumbers(table.classes), box_fields=self._check_types(source))
        if field.box_fields and not self._given:
            spread = source.read_spread(self.boxes, _PROBED_ROWS * _MOST_PROBES)
            boxes = np.concatenate([field._coordinates(rows.column(self.boxes)) for rows in spread])
            usual = (training or self).box_format
            field = replace(field, box_format=box_formats.named_format(field.box_fields, boxes, usual))
        field = replace(field, flags=self._find_flags(source))
        field = field.open_with(table, training, field._read_boxes)
        if not table.source:
            field._check_format(table)
        return field

    @derived
    def padding(self) -> dict[str, Any]:
        padding = {"boxes": 0, "box_labels": NO_BOX, **dict.fromkeys(_COUNTERS, 0)}
        # All sources must give the same arrays, though only some may have flags.
        if self.is_validation and (self.flags or self.is_of_a_source):
            padding |= {"ignored_boxes": 0, "ignored_labels": NO_BOX}
        return {self.name: 0} | {self.own(name): value for name, value in padding.items()}

    @derived
    def counters(self) -> tuple[str, ...]:
        return tuple(map(self.own, _COUNTERS))

    @property
    def _given(self) -> Format | None:
        return None if "box_format" in self.auto else self.box_format

    def _check_types(self, table: SplitTable) -> box_formats.Fields | None:
        """Checks the types of the box and label columns. Returns a box's fields if it is a struct, else None."""
        boxes, labels = table.type_of(self.boxes), table.type_of(self.label)
        roles = self.roles(optional=False)
        if not is_list(labels) or pa.types.is_nested(labels.value_type):
            raise HeadraceError(
                f"{self.quoted(roles['label'])} holds {type_name(labels)}, not a list "
                "with a label for each box. Dots reach into a list of structs: objects.category."
            )
        if is_list(boxes):
            box = boxes.value_type
            if box == pa.null() or (is_list(box) and (box.value_type == pa.null() or is_number(box.value_type))):
                return None
            if pa.types.is_struct(box) and (fields := box_formats.fields_of(box.names, self._given)):
                return fields
        raise HeadraceError(
            f"{self.quoted(roles['boxes'])} holds {type_name(boxes)}, not lists of four numbers. "
            "Dots reach into a list of structs: objects.bbox."
        )

    def _find_flags(self, table: SplitTable) -> tuple[str, ...]:
        """Training learns from difficult objects like any others."""
        schema, boxes = table.index.schema, self.boxes
        names = _beside(boxes, _CROWDS + _DIFFICULT if self.is_validation else _CROWDS)
        lists = [name for name in names if name in schema.names and is_list(schema.field(name).type)]
        if not lists:
            return ()
        _, rows = next(replace(table, index=table.index.only([boxes, *lists])).read_in_order(_PROBED_ROWS))
        counts, lengths = list_lengths(rows.column(boxes)), {name: list_lengths(rows.column(name)) for name in lists}
        # Flags that mostly differ from these boxes in number belong to another column of boxes.
        return tuple(name for name, own in lengths.items() if 2 * (own != counts)[own > 0].sum() <= (own > 0).sum())

    def _check_format(self, table: SplitTable) -> None:
        """Raises HeadraceError if the boxes of the first rows that have any seem not to be in their format."""
        for _, rows in islice(table.read_in_order(_PROBED_ROWS), _MOST_PROBES):
            boxes = self._read_boxes(rows)[0]
            if (boxes.labels != NO_BOX).any():
                images = self.augmenter.open(self.cells(rows))
                numbers, slots = np.nonzero(boxes.labels[images.places] != NO_BOX)
                stored, sizes = boxes.stored[images.places[numbers], slots], images.sizes[numbers]
                is_turned = np.array([image.is_turned for image in images], bool)[numbers]
                box_formats.check_upright(stored[is_turned], sizes[is_turned], self.box_format)
                # Any other format that was not given is a saved model's.
                is_assumed = not self._given and (bool(self.box_fields) or self.box_format == "coco")
                box_formats.check(stored, sizes, self.box_format, self.box_fields, is_assumed=is_assumed)
                return

    def _coordinates(self, lists: pa.Array) -> np.ndarray:
        """Returns the boxes of all rows, one after another, as K×4. A box that is not four numbers has NaN."""
        boxes = lists.flatten()
        if self.box_fields and pa.types.is_struct(boxes.type):
            parts = [pc.struct_field(boxes, name).cast(pa.float64()) for name in self.box_fields.names]
            return np.stack([part.to_numpy(zero_copy_only=False) for part in parts], axis=1)
        coordinates = np.full((len(boxes), 4), np.nan)
        if is_list(boxes.type):
            has_four = list_lengths(boxes) == 4
            values = boxes.filter(has_four).flatten().cast(pa.float64())
            coordinates[has_four] = values.to_numpy(zero_copy_only=False).reshape(-1, 4)
        return coordinates

    def _read_boxes(self, rows: Rows) -> tuple[Boxes, dict[int, str]]:
        """Returns the rows' boxes with their class numbers, and why each bad row is bad. A bad row gets no boxes."""
        boxes, labels = rows.column(self.boxes), rows.column(self.label)
        counts, label_counts = list_lengths(boxes), list_lengths(labels)
        slots = np.arange(max(counts.max(), label_counts.max()))
        has_box, has_label = slots < counts[:, None], slots < label_counts[:, None]
        stored, numbers = np.full((*has_box.shape, 4), np.nan), np.full(has_box.shape, NO_BOX)
        stored[has_box], numbers[has_label] = self._coordinates(boxes), self.numbers(labels.flatten())
        checks = {
            "a box of it has no label": (has_label & (numbers == NO_LABEL)).any(axis=1),
            "a box of it is not four numbers": (has_box & ~np.isfinite(stored).all(axis=2)).any(axis=1),
            "its boxes and their labels differ in number": counts != label_counts,
        }
        is_flagged = np.zeros_like(has_box)
        for name in self.flags:
            flags = rows.column(name)
            fits = list_lengths(flags) == counts
            checks[f"its boxes and its {name} differ in number"] = ~fits & (list_lengths(flags) > 0)
            values = pc.is_in(pc.utf8_lower(flags.filter(fits).flatten().cast(pa.string())), pa.array(_SET))
            is_flagged[has_box & fits[:, None]] |= values.to_numpy(zero_copy_only=False)
        if self.is_validation:
            numbers[is_flagged] += _IGNORED
        else:
            stored[is_flagged], numbers[is_flagged] = np.nan, NO_BOX
        bad = {place: reason for reason, is_bad in checks.items() for place in np.flatnonzero(is_bad).tolist()}
        stored[list(bad)], numbers[list(bad)] = np.nan, NO_BOX
        return Boxes(stored, numbers, self.box_format), bad

    def make(self, rows: Rows, keys: Keys) -> Made:  # type: ignore[override]
        boxes, bad_boxes = self._read_boxes(rows)
        images, bad_images = super().make(rows, keys, boxes)
        arrays = {}
        if self.own("ignored_boxes") in self.padding:
            corners, labels = boxes.packed(lambda labels: labels >= _IGNORED)
            arrays = {"ignored_boxes": corners, "ignored_labels": np.maximum(labels - _IGNORED, NO_BOX)}
        arrays["boxes"], arrays["box_labels"] = boxes.packed((lambda labels: labels < _IGNORED) if arrays else None)
        arrays |= {"clipped_boxes": boxes.clipped, "dropped_boxes": boxes.dropped}
        return Made(images | {self.own(name): array for name, array in arrays.items()}, bad_boxes | bad_images)

    @derived
    def ragged(self) -> tuple[str, ...]:
        return tuple(name for pair in _ARRAYS.items() for name in map(self.own, pair) if name in self.padding)

    def collate(self, batch: Batch) -> Batch:
        """Trims the padding to the row that has the most boxes in this rank's batch."""
        for boxes, labels in (map(self.own, pair) for pair in _ARRAYS.items()):
            if boxes in self.padding:
                most = int((batch[labels] != NO_BOX).sum(axis=1).max())
                batch = batch | {boxes: batch[boxes][:, :most], labels: batch[labels][:, :most]}
        return batch

    def static(self, rows: Rows) -> Made:
        """Returns the snapshot's images, and the boxes scaled to match. Fractions need no scaling."""
        images, geometry, bad = self.shrunk(rows)
        lists = rows.column(self.boxes)
        coordinates = self._coordinates(lists)
        if not FORMATS[self.box_format].in_fractions:
            scales = extent(geometry.resized / geometry.source[:, 2:])[:, 0]
            coordinates = coordinates * np.repeat(scales, list_lengths(lists), axis=0)
        boxes = pa.FixedSizeListArray.from_arrays(coordinates.ravel(), 4).cast(pa.large_list(pa.float64()))
        boxes = pa.LargeListArray.from_arrays(np.cumsum([0, *list_lengths(lists)]), boxes)
        return Made({self.column: images, self.boxes: boxes}, bad)

    def static_recipe(self) -> dict[str, Any]:
        refuse_moving_transforms(self.snapshot_steps, "boxes")
        return super().static_recipe() | {"boxes": [self.boxes, self.box_format]}

    def stored_as(self, column: str) -> dict[str, Any]:
        return {} if column == self.label else super().stored_as(column)

    def recipe(self) -> dict[str, Any]:
        recipe = super().recipe()
        if self.box_fields and not self._given:  # the table decides the format, so it is no setting to keep
            del recipe["data.box_format"]
        return recipe

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"box_format": self._given}
