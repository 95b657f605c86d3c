"""Turns a task's image column into batches of pixels."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.config.mistakes import defaults
from headrace.config.pipeline_settings import Snapshot
from headrace.config.section import Target
from headrace.config.targets import as_plain, code_digests
from headrace.errors import HeadraceError
from headrace.images import device_decode, static
from headrace.images.annotations import Annotations
from headrace.images.augment import Augmenter
from headrace.images.cells import CellReader
from headrace.images.codecs.depth import BitDepth
from headrace.images.deep_tables import uses_16_bits
from headrace.images.evaluation import Evaluation, fit, like_training
from headrace.images.fast_path import fast_ops, transform_name
from headrace.images.live import expanded
from headrace.images.normalize import Normalize, split_off_normalize
from headrace.images.ops import Resize, TransformError
from headrace.images.paths import FileVersions
from headrace.images.stored import StoredImages
from headrace.imports import application
from headrace.kernel import jpeg, library
from headrace.order.draws import Keys, derive
from headrace.samples.base import Batch, Context, Cost, RowFailure
from headrace.samples.rows import Rows
from headrace.urls import redact_url

log = logging.getLogger("headrace")

ReadAnnotations = Callable[[Rows], tuple[Annotations, Any]]  # the second is for the task itself, such as bad rows

_PYTHON_SECONDS = 100e-6  # the most that the fast path spends on one image with the GIL held
_PROBED_ROWS = 8
_HINTED_BYTES = 2**15  # in a smaller JPEG, there is too little to skip for entry points to be worth their memory


class ImageColumn:
    """The image part of a task's data half. Its methods serve those of the same names on `Samples`.

    The training split applies the setting `augment`. The validation split passes the training split's column as
    `training`, and applies `val_augment` or, if that is unset, `evaluation(height, width)` for the training size.
    A task with boxes or masks passes `annotations`, a function that reads them from rows. One with lists of its own
    passes `transforms`: the name of a setting, and its list. For each list after the first, it also passes the first's
    column as `sibling`.
    """

    def __init__(
        self,
        context: Context,
        training: "ImageColumn | None" = None,
        *,
        evaluation: Evaluation = fit,
        annotations: ReadAnnotations | None = None,
        transforms: tuple[str, tuple[Target, ...]] | None = None,
        sibling: "ImageColumn | None" = None,
    ) -> None:
        settings = self._settings = context.settings
        self.cells = CellReader.of(context, "image")
        default = ("val_augment", training.validation_transforms) if training else ("augment", settings.augment)
        self._setting, listed = transforms or default
        listed, normalize = split_off_normalize(expanded(listed, self._setting), self._setting)
        entries = annotations(next(context.read_in_order(1))[1])[0].entries if annotations else ()
        if "bboxes" not in entries and any("BBox" in (transform_name(target) or "") for target in listed):
            raise HeadraceError(f"{self._setting} crops around boxes, which only task=detect has. Choose another.")
        self.normalize: Normalize = training.normalize if training else normalize
        self._depth = BitDepth(settings.data.image_bits)
        # Whether `data.image_bits` is known to suit the table. A snapshot's source has been checked already.
        self._knows_bits: bool = (
            not settings.data.is_auto("image_bits")
            or bool(context.source or sibling)
            or uses_16_bits(context, self.cells, training_does=bool(training and training._knows_bits))
        )
        self.augmenter = Augmenter(
            listed,
            self._setting,
            fast=settings.loader.fast_path,
            max_pixels=settings.data.max_pixels,
            entries=entries,
            depth=self._depth,
        )
        if settings.loader.decode == "device":
            device_decode.check(self.augmenter, self._setting)
        self.size: tuple[int, int] = self.augmenter.known_size() or self._probe_size(context, annotations)
        self.transforms = listed
        self.validation_transforms: tuple[Target, ...] = listed
        if not training and settings.val_augment is None:
            is_oblong = not isinstance(settings.image_size, int)
            self.validation_transforms = like_training(listed, self.size, evaluation, is_oblong=is_oblong)
        elif not training:
            given = expanded(settings.val_augment or (), "val_augment")
            self.validation_transforms, own = split_off_normalize(given, "val_augment")
            if self.validation_transforms != given and not np.allclose(own, normalize):
                raise HeadraceError(
                    f"val_augment normalises with mean {list(own.mean)} and std {list(own.std)}, but augment with "
                    f"{list(normalize.mean)} and {list(normalize.std)}, and a model has one normalisation. End both "
                    "lists with the same Normalize, or only augment."
                )
        self._snapshot: Snapshot = training._snapshot if training else settings.snapshot
        self._snapshot_source = context.index if settings.snapshot.enabled and not context.source else None
        if not training:
            side = max(*self.size, *map(_longest_resize, (listed, self.validation_transforms)))
            (sibling or self)._enlarge_snapshot(side)
        if not training and not context.source and not transforms:
            self._warn_of_size()
        self._stored_bytes = context.index.column("bytes").sum() / context.index.num_rows
        self.cost = self._estimate_cost()
        decodes_in_c = not self.augmenter.per_image_transforms and settings.loader.decode == "actors"
        is_worth_hints = self._stored_bytes > _HINTED_BYTES and self.cells.embeds_files and settings.loader.fast_path
        # Only training crops at random, and a raw snapshot holds no JPEGs.
        keeps_hints = is_worth_hints and not training and not self._is_raw() and library.find()
        self.hint_bytes = jpeg.ENTRY_POINT_BYTES if keeps_hints else 0
        python_seconds = _PYTHON_SECONDS * (1 + sum(op.seconds > 0 for op in self.augmenter.ops) / 2)
        self.gil_share = min(1.0, python_seconds / self.cost.seconds) if decodes_in_c else 1.0

    def _enlarge_snapshot(self, side: int) -> None:
        """Makes the snapshot's images at least this large, unless the user chose their size."""
        if self._settings.snapshot.is_auto("size"):
            self._snapshot = self._snapshot.model_copy(update={"size": max(side, self._snapshot.size or 0)})

    def _warn_of_size(self) -> None:
        """Warns if `image_size` is not the size that comes out, or if a snapshot would have to be enlarged to it."""
        settings, (height, width) = self._settings, self.size
        is_chosen = settings.image_size != defaults()["image_size"]
        is_met = settings.image_size in (*self.size, self.size)
        if is_chosen and not is_met and not application.is_bundled(settings.data.path):
            log.warning(f"image_size={settings.image_size} has no effect, since augment gives {width}×{height} pixels.")
        if settings.snapshot.enabled and (stored := self._snapshot.size) and stored < min(self.size):
            log.warning(
                f"snapshot.size={stored} shrinks the images, which are then enlarged to {width}×{height} for training. "
                f"To train on their real detail, set snapshot.size={min(self.size)} or more."
            )

    def _is_raw(self) -> bool:
        return self._settings.snapshot.enabled and self._settings.snapshot.format == "raw"

    def _estimate_cost(self) -> Cost:
        output_bytes = 3 * self.size[0] * self.size[1]
        transform_seconds = 200e-6 * len(self.augmenter.per_image_transforms)
        transform_seconds += sum(op.seconds for op in self.augmenter.ops) * self.size[0] * self.size[1]
        decode_seconds = 0 if self._is_raw() else 5e-9 * self._stored_bytes
        return Cost(25e-6 + 2e-9 * output_bytes + decode_seconds + transform_seconds, output_bytes)

    def _probe_size(self, context: Context, read: ReadAnnotations | None) -> tuple[int, int]:
        """Finds the output size by transforming the first good row. That also checks the transforms before a launch."""
        reason = ""
        for first, rows in context.read_in_order(1):
            try:
                keys = derive("probe", np.arange(len(rows)))
                cells = self.cells(rows)
                for _, image in self.augmenter.each(cells, keys, read(rows)[0] if read else None):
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

    def make(self, rows: Rows, keys: Keys, annotations: Annotations | None = None) -> tuple[Batch, dict[int, str]]:
        """Returns `image` (uint8, N×H×W×3), and why each bad row is bad. The `annotations` are moved to match.

        With `loader.decode=device`, the arrays are instead what the device needs to make `image`.
        """
        try:
            if self._settings.loader.decode == "device":
                return device_decode.describe(self.augmenter, self.cells(rows), keys, annotations)
            images, bad = self.augmenter.batch(self.cells(rows), keys, self.size, annotations)
        except TransformError as error:
            raise RowFailure(error.place, self._setting, str(error)) from error
        return {"image": images}, bad

    def sizes(self, rows: Rows) -> np.ndarray:
        """Returns the upright height and width of each stored image, N×2, with zeros where the header is bad."""
        sizes = np.zeros((len(rows), 2), np.int64)
        images = StoredImages(self.cells(rows), max_pixels=self._settings.data.max_pixels, fast=True, depth=self._depth)
        sizes[images.places] = images.sizes
        return sizes

    def are_turned(self, rows: Rows) -> np.ndarray:
        """Marks the images whose EXIF orientation swaps their stored height and width."""
        marks = np.zeros(len(rows), bool)
        images = StoredImages(self.cells(rows), max_pixels=self._settings.data.max_pixels, fast=True, depth=self._depth)
        marks[images.places] = [images[number].is_turned for number in range(len(images))]
        return marks

    def recipe(self) -> dict[str, Any]:
        settings = self._settings
        code = code_digests([settings.augment, settings.val_augment], "augment")
        recipe = {
            "image_size": list(self.size),
            "augment": settings.augment,
            "val_augment": settings.val_augment,
            "loader.fast_path": settings.loader.fast_path,
            "loader.decode": settings.loader.decode,
            "data.image_shape": settings.data.image_shape,
            "data.image_root": settings.data.image_root,
            "data.image_bits": settings.data.image_bits,
        }
        if settings.snapshot.enabled:
            recipe["snapshot.size"] = self._snapshot.size
        return recipe | {f"the code of {name}": digest for name, digest in code.items()}

    def static(self, rows: Rows) -> tuple[pa.Array, np.ndarray, dict[int, str]]:
        """Returns the images as a snapshot stores them, their scale factors and any bad rows: see `static.convert`."""
        try:
            return static.convert(
                self.cells(rows), self._snapshot, max_pixels=self._settings.data.max_pixels, depth=self._depth
            )
        except TransformError as error:
            raise RowFailure(error.place, "snapshot.steps", str(error)) from error

    def static_recipe(self) -> dict[str, Any]:
        snapshot, data = self._snapshot, self._settings.data
        static.refuse_random_transforms(snapshot)
        return self.files_recipe("image files", self.cells) | {
            "image": snapshot.model_dump(include={"size", "steps", "format"}),
            "quality": snapshot.quality if snapshot.format == "jpeg" else None,
            "code": code_digests(snapshot.steps, "snapshot.steps"),
            "data": [
                data.columns["image"],
                data.image_shape,
                data.image_root and redact_url(data.image_root),
                data.max_pixels,
                *[data.image_bits] * (data.image_bits != 16),  # left out at its default, which older snapshots have
            ],
        }

    def files_recipe(self, name: str, cells: CellReader) -> dict[str, FileVersions]:
        """The part of a static recipe that changes with the files behind a column's paths. It is empty without any."""
        versions = self._snapshot_source and cells.file_versions(self._snapshot_source)
        return {name: versions} if versions else {}

    def static_bytes(self) -> float:
        snapshot = self._snapshot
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
        if (plain := as_plain(self.validation_transforms)) is not None:
            facts["validation_transforms"] = plain
        data, fast_path = self._settings.data, self._settings.loader.fast_path
        # A model that has met no 16-bit image leaves their bits open. All sources must state the same facts.
        bits = data.image_bits if self._knows_bits or data.is_a_source else None
        return facts | {"decoding": {"fast_path": fast_path, "image_bits": bits}}


def _longest_resize(transforms: tuple[Target, ...]) -> int:
    """The longest side that any of these transforms is known to resize an image to, or 0."""
    resizes = [op for target in transforms for op in fast_ops(target) or () if isinstance(op, Resize)]
    return max((int(np.max(op.size)) for op in resizes), default=0)
