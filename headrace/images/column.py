"""Turns a task's image column into batches of pixels."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.config.mistakes import defaults
from headrace.config.pipeline_settings import Target
from headrace.config.targets import code_digests
from headrace.errors import HeadraceError
from headrace.images import device_decode, static
from headrace.images.augment import Augmenter
from headrace.images.boxes import Boxes
from headrace.images.cells import CellReader
from headrace.images.codecs.depth import BitDepth
from headrace.images.fast_path import Normalize, split_off_normalize, transform_name
from headrace.images.ops import TransformError
from headrace.images.stored import StoredImages
from headrace.imports import application
from headrace.kernel import jpeg, library
from headrace.order.draws import Keys, derive
from headrace.samples.base import Batch, Context, Cost, RowFailure
from headrace.samples.rows import Rows
from headrace.urls import redact_url

log = logging.getLogger("headrace")

_PYTHON_SECONDS = 100e-6  # the most that the fast path spends on one image with the GIL held
_PROBED_ROWS = 8
_HINTED_BYTES = 2**15  # in a smaller JPEG, there is too little to skip for entry points to be worth their memory


def fit(height: int, width: int) -> tuple[Target, ...]:
    """Returns validation transforms that resize the shorter side and crop the centre."""
    return (
        {"_target_": "albumentations.SmallestMaxSize", "max_size": max(height, width)},
        {"_target_": "albumentations.CenterCrop", "height": height, "width": width},
    )


def stretch(height: int, width: int) -> tuple[Target, ...]:
    """Returns validation transforms that resize the whole image, so that no box is cut away."""
    return ({"_target_": "albumentations.Resize", "height": height, "width": width},)


class ImageColumn:
    """The image part of a task's data half. Its methods serve those of the same names on `Samples`.

    The training split applies the setting `augment`. The validation split passes the training split's column as
    `training`, and applies `val_augment` or, if that is unset, `evaluation(height, width)` for the training size.
    A task with boxes passes `objects`, a function that reads them from rows.
    """

    def __init__(
        self,
        context: Context,
        training: "ImageColumn | None" = None,
        *,
        evaluation: Callable[[int, int], tuple[Target, ...]] = fit,
        objects: Callable[[Rows], tuple[Boxes, Any]] | None = None,
    ) -> None:
        settings = self._settings = context.settings
        field = context.index.schema.field(settings.data.columns["image"])
        self._cells = CellReader(field, settings.data, context.storage, context.index.root)
        self._setting = "val_augment" if training else "augment"
        if not training:
            transforms = settings.augment
        elif settings.val_augment is None:
            transforms = evaluation(*training.size)
        else:
            transforms = settings.val_augment
        transforms, normalize = split_off_normalize(transforms, self._setting)
        if not objects and any("BBox" in (transform_name(target) or "") for target in transforms):
            raise HeadraceError(f"{self._setting} crops around boxes, which only task=detect has. Choose another.")
        self.normalize: Normalize = training.normalize if training else normalize
        self._depth = BitDepth(settings.data.image_bits)
        self._augmenter = Augmenter(
            transforms,
            self._setting,
            fast=settings.loader.fast_path,
            max_pixels=settings.data.max_pixels,
            with_boxes=bool(objects),
            depth=self._depth,
        )
        if settings.loader.decode == "device":
            device_decode.check(self._augmenter, self._setting)
        self.size: tuple[int, int] = self._augmenter.known_size() or self._probe_size(context, objects)
        if not training and not context.source:
            self._warn_of_size()
        self._stored_bytes = context.index.column("bytes").sum() / context.index.num_rows
        self.cost = self._estimate_cost()
        decodes_in_c = not self._augmenter.per_image_transforms and settings.loader.decode == "actors"
        is_worth_hints = self._stored_bytes > _HINTED_BYTES and self._cells.embeds_files and settings.loader.fast_path
        # Only training crops at random, and a raw snapshot holds no JPEGs.
        keeps_hints = is_worth_hints and not training and not self._is_raw() and library.find()
        self.hint_bytes = jpeg.ENTRY_POINT_BYTES if keeps_hints else 0
        self.gil_share = min(1.0, _PYTHON_SECONDS / self.cost.seconds) if decodes_in_c else 1.0

    def _warn_of_size(self) -> None:
        """Warns if `image_size` is not the size that comes out, or if a snapshot would have to be enlarged to it."""
        settings, (height, width) = self._settings, self.size
        is_chosen = settings.image_size != defaults()["image_size"]
        if is_chosen and settings.image_size not in self.size and not application.is_bundled(settings.data.path):
            log.warning(f"image_size={settings.image_size} has no effect, since augment gives {width}×{height} pixels.")
        if settings.snapshot.enabled and (stored := settings.snapshot.size) and stored < min(self.size):
            log.warning(
                f"snapshot.size={stored} shrinks the images, which are then enlarged to {width}×{height} for training. "
                f"To train on their real detail, set snapshot.size={min(self.size)} or more."
            )

    def _is_raw(self) -> bool:
        return self._settings.snapshot.enabled and self._settings.snapshot.format == "raw"

    def _estimate_cost(self) -> Cost:
        output_bytes = 3 * self.size[0] * self.size[1]
        transform_seconds = 200e-6 * len(self._augmenter.per_image_transforms)
        decode_seconds = 0 if self._is_raw() else 5e-9 * self._stored_bytes
        return Cost(25e-6 + 2e-9 * output_bytes + decode_seconds + transform_seconds, output_bytes)

    def _probe_size(self, context: Context, read_boxes: Callable[[Rows], tuple[Boxes, Any]] | None) -> tuple[int, int]:
        """Finds the output size by transforming the first good row. That also checks the transforms before a launch."""
        reason = ""
        for first, rows in context.read_in_order(1):
            try:
                keys = derive("probe", np.arange(len(rows)))
                cells = self._cells(rows)
                boxes = read_boxes(rows)[0] if read_boxes else None
                for _, image in self._augmenter.each(cells, keys, boxes):
                    if isinstance(image, np.ndarray):
                        return image.shape[0], image.shape[1]
                    reason = reason or str(image)
            except TransformError as error:
                raise RowFailure(first + error.place, self._setting, str(error)).located(context.index) from None
            if first >= max(_PROBED_ROWS, self._settings.data.max_bad_rows):
                break
        file, row = context.index.locate(0)
        raise HeadraceError(
            f"Bad row {row} of {file}: {reason}. The rows after it are bad too, more than "
            f"data.max_bad_rows={self._settings.data.max_bad_rows}. Check data.columns.image."
        )

    def make(self, rows: Rows, keys: Keys, objects: Boxes | None = None) -> tuple[Batch, dict[int, str]]:
        """Returns `image` (uint8, N×H×W×3), and why each bad row is bad. The boxes in `objects` are moved to match.

        With `loader.decode=device`, the arrays are instead what the device needs to make `image`.
        """
        try:
            if self._settings.loader.decode == "device":
                return device_decode.describe(self._augmenter, self._cells(rows), keys, objects)
            images, bad = self._augmenter.batch(self._cells(rows), keys, self.size, objects)
        except TransformError as error:
            raise RowFailure(error.place, self._setting, str(error)) from error
        return {"image": images}, bad

    def sizes(self, rows: Rows) -> np.ndarray:
        """Returns the upright height and width of each stored image, N×2, with zeros where the header is bad."""
        sizes = np.zeros((len(rows), 2), np.int64)
        images = StoredImages(
            self._cells(rows), max_pixels=self._settings.data.max_pixels, fast=True, depth=self._depth
        )
        sizes[images.places] = images.sizes
        return sizes

    def recipe(self) -> dict[str, Any]:
        settings = self._settings
        code = code_digests([settings.augment, settings.val_augment], "augment")
        return {
            "image_size": list(self.size),
            "augment": settings.augment,
            "val_augment": settings.val_augment,
            "loader.fast_path": settings.loader.fast_path,
            "loader.decode": settings.loader.decode,
            "data.image_shape": settings.data.image_shape,
            **{f"data.{name}": getattr(settings.data, name) for name in ("image_root", "confine_paths", "image_bits")},
        } | {f"the code of {name}": digest for name, digest in code.items()}

    def static(self, rows: Rows) -> tuple[pa.Array, np.ndarray, dict[int, str]]:
        """Returns the images as a snapshot stores them, their scale factors and any bad rows: see `static.convert`."""
        try:
            return static.convert(
                self._cells(rows), self._settings.snapshot, max_pixels=self._settings.data.max_pixels, depth=self._depth
            )
        except TransformError as error:
            raise RowFailure(error.place, "snapshot.steps", str(error)) from error

    def static_recipe(self) -> dict[str, Any]:
        snapshot, data = self._settings.snapshot, self._settings.data
        static.refuse_random_transforms(snapshot)
        return {
            "image": snapshot.model_dump(include={"size", "steps", "format"}),
            "quality": snapshot.quality if snapshot.format == "jpeg" else None,
            "code": code_digests(snapshot.steps, "snapshot.steps"),
            "data": [
                data.columns["image"],
                data.image_shape,
                data.image_root and redact_url(data.image_root),
                data.max_pixels,
                *[data.image_bits] * (data.image_bits != 16),  # left out at their defaults, which older snapshots have
                *["confined"] * data.confine_paths,
            ],
        }

    def static_bytes(self) -> float:
        snapshot = self._settings.snapshot
        raw_bytes = 4 * snapshot.size**2 if snapshot.size else 10 * self._stored_bytes
        return raw_bytes if snapshot.format == "raw" else raw_bytes / 10

    def facts(self) -> dict[str, Any]:
        height, width = self.size
        mean, std = self.normalize
        facts: dict[str, Any] = {
            "image_size": height if height == width else [height, width],
            "mean": list(mean),
            "std": list(std),
        }
        if self._settings.val_augment is not None:
            facts["val_augment"] = list(self._settings.val_augment)
        return facts
