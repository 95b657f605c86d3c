"""The field of an image for each row."""

import logging
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from headrace.cells.paths import FileVersions
from headrace.config.pipeline_settings import Snapshot
from headrace.config.shipped import defaults
from headrace.config.targets import as_plain, code_digests
from headrace.errors import BadRow, HeadraceError
from headrace.fields.base import Measure, derived, found, setting
from headrace.fields.files import FileField
from headrace.images import aspects, device_decode, lists, static
from headrace.images.annotations import Annotations
from headrace.images.augment import Augmenter
from headrace.images.cells import CellReader, image_files
from headrace.images.codecs.depth import BitDepth
from headrace.images.deep_tables import uses_16_bits
from headrace.images.evaluation import Transforms, like_training
from headrace.images.fast_path import fast_ops
from headrace.images.geometry import Geometry
from headrace.images.libraries import origin
from headrace.images.live import as_targets, expanded
from headrace.images.normalize import Normalize, split_off_normalize
from headrace.images.ops import Resize
from headrace.images.probe import probed_size
from headrace.images.refit import refitted
from headrace.imports import application
from headrace.kernel import jpeg, library
from headrace.lake.index import Index
from headrace.lake.schema import type_name
from headrace.order.draws import Keys, derive
from headrace.samples.base import Batch, Cost, Made, Normalization, SplitTable
from headrace.samples.rows import Rows
from headrace.urls import redact_url

log = logging.getLogger("headrace")

Reader = Callable[[Rows], tuple[Annotations, Any]]  # the second is for the task itself, such as bad rows

_PYTHON_SECONDS = 100e-6  # the most that the fast path spends on one image with the GIL held
_HINTED_BYTES = 2**15  # in a smaller JPEG, there is too little to skip for entry points to be worth their memory
_NOT_DECODED = "transforms images, which {task} does not decode. Leave it out, or use batch_steps."


@dataclass(frozen=True)
class Image(FileField):
    """Decodes and transforms an image, to uint8 N×H×W×3. `augment` and `val_augment` list transforms or their targets.

    Without `val_augment`, validation resizes and crops the centre. With `keeps_edges`, it crops only if training does.
    On a column of lists, it gives all of a batch's images end to end, and `NAME_offsets`.
    """

    augment: Any = setting("augment", refusal=_NOT_DECODED)
    val_augment: Any = setting("val_augment", refusal=_NOT_DECODED, needs_validation=True)
    _: KW_ONLY
    keeps_edges: bool = False
    image_size: int | tuple[int, int] = setting("image_size")
    fast_path: bool = setting("loader.fast_path")
    decode: str = setting("loader.decode")
    shape: tuple[int, int, int] | None = setting("data.image_shape")
    bits: int = setting("data.image_bits")
    max_pixels: int = setting("data.max_pixels", matters_if="max_bad_rows")  # as `confine_paths` does
    snapshot_size: int | None = setting("snapshot.size", matters_if="has_snapshot")
    snapshot_steps: Transforms = setting("snapshot.steps", matters_if="has_snapshot", refusal=_NOT_DECODED)
    snapshot_format: str = setting("snapshot.format", matters_if="has_snapshot")
    snapshot_quality: int = setting("snapshot.quality", matters_if="has_snapshot")
    has_snapshot: bool = setting("snapshot.enabled", is_shared=True)
    timeout_seconds: float = setting("loader.timeout_seconds", is_shared=True)

    cells: CellReader = found()
    has_lists: bool = found(False)  # whether each row has a list of images
    knows_bits: bool = found(False)  # whether `bits` is known to suit the table
    stored_bytes: float = found(0)  # of a row
    snapshot_source: Index | None = found()  # the rows of which a snapshot is to be made
    augmenters: list[Augmenter] = found()  # one for each view
    size: tuple[int, int] = found()  # the height and width that come out
    normalize: Normalize = found()
    asks_for_floats: bool = found(False)  # whether the list ends with the steps that `normalize` stands for
    transforms: Transforms = found(())  # this split's, up to the normalisation
    validation_transforms: Transforms = found(())

    usual_names = ("image",)
    sample_noun: ClassVar[str] = "An image"  # for reports
    may_crop: ClassVar[bool] = True  # whether validation may, without `val_augment`

    def open(self, table: SplitTable, training: Self | None) -> Self:
        may_have_lists = self.is_added or self.name != "image"  # a task's model takes one image
        has_lists = may_have_lists and lists.holds_lists(table.type_of(self.column))
        return replace(self, has_lists=has_lists).open_with(table, training, None)

    def open_with(self, table: SplitTable, training: Self | None, annotations: Reader | None) -> Self:
        """As `open`. `annotations` reads from rows whatever is to follow the images, such as boxes or masks."""
        field = self.with_cells(table, training)
        key, listed = ("val_augment", training.validation_transforms) if training else ("augment", field.augment)
        field = field.with_transforms(table, key, listed, annotations)
        field = field.at_size(table, key, table.image_size, annotations).with_validation(training)
        if not (training or table.source or table.image_size):
            field.check_given_size([field.size])
            field._warn_of_size()
        return field

    def with_cells(self, table: SplitTable, training: Self | None) -> Self:
        """The first step of opening: finds how the images are stored."""
        if self.decode == "device" and self.name != "image":
            raise HeadraceError(
                f"loader.decode=device decodes one image of a row, which is named `image`, and not fields.{self.name}. "
                "Rename that, with column=, or set loader.decode=actors."
            )
        if self.decode == "device" and self.has_lists:
            raise HeadraceError("loader.decode=device decodes one image of a row. Set loader.decode=actors.")
        shape = None if table.source else self.shape  # a snapshot's images record their own
        cells = self.cell_reader(table, self.column, self.name, shape)
        knows_bits = "bits" not in self.auto or bool(table.source)  # a snapshot's source has been checked
        training_does = bool(training and training.knows_bits)
        return replace(
            self.with_targets(),
            cells=cells,
            knows_bits=knows_bits or uses_16_bits(table, cells, self.max_pixels, training_does=training_does),
            stored_bytes=table.index.column("bytes").sum() / table.index.num_rows,
            snapshot_source=table.index if self.has_snapshot and not table.source else None,
        )

    def with_targets(self) -> Self:
        """A copy whose lists of transforms hold targets, in place of any objects."""
        return replace(
            self,
            augment=tuple(as_targets(self.augment, "augment")),
            val_augment=None if self.val_augment is None else tuple(as_targets(self.val_augment, "val_augment")),
            snapshot_steps=tuple(as_targets(self.snapshot_steps, "snapshot.steps")),
        )

    def cell_reader(self, table: SplitTable, column: str, role: str, shape: tuple[int, ...] | None) -> CellReader:
        kind = table.type_of(column)
        if lists.holds_lists(kind) and not self.has_lists:
            raise HeadraceError(
                f"data.columns.{role}={column} holds {type_name(kind)}, a list for each row, but the task takes one "
                f"image a row. For all of them, give fields.Image(column={column!r}) in `fields`."
            )
        files = self.named_files(table, image_files(self.max_pixels))
        return (lists.ListReader if self.has_lists else CellReader)(
            table.index.schema.field(column), files, role, shape
        )

    def with_transforms(self, table: SplitTable, key: str, transforms: Transforms, read: Reader | None = None) -> Self:
        """The second step: builds the transforms of the setting `key`, and finds the size that they give."""
        listed, normalize = split_off_normalize(given := expanded(transforms, key), key)
        entries = read(next(table.read_in_order(1))[1])[0].entries if read else ()
        if "bboxes" not in entries and any(map(origin.needs_boxes, listed)):
            raise HeadraceError(f"{key} crops around boxes, which only task=detect has. Choose another.")
        fast, depth = self.fast_path, BitDepth(self.bits)
        augmenter = Augmenter(listed, key, fast=fast, max_pixels=self.max_pixels, entries=entries, depth=depth)
        if self.decode == "device":
            device_decode.check(augmenter, key)
        size = augmenter.known_size() or self._probe_size(table, augmenter, read)
        learned: dict[str, Any] = {"size": size, "normalize": normalize, "asks_for_floats": len(listed) < len(given)}
        return replace(self, augmenters=[augmenter], transforms=listed, **learned)

    def at_size(self, table: SplitTable, key: str, size: tuple[int, int] | None, read: Reader | None = None) -> Self:
        """For a bucket that has a size of its own: fits the transforms to that."""
        if size is None:
            return self
        field = self.with_transforms(table, key, refitted(self.transforms, self.size, size), read)
        if field.size != size:
            raise HeadraceError(
                f"buckets.image_size has {list(size)}, but {key} still gives {list(field.size)}. Give it a resize or a "
                "crop of torchvision's or albumentations', whose size Headrace can change."
            )
        return replace(field, image_size=size, normalize=self.normalize, asks_for_floats=self.asks_for_floats)

    def with_validation(self, training: Self | None) -> Self:
        """The third step: settles what both splits share, which validation takes from training."""
        if training:
            shared: dict[str, Any] = {"normalize": training.normalize, "snapshot_size": training.snapshot_size}
            return replace(self, validation_transforms=self.transforms, **shared)
        validation, stored_size = self._for_validation(), self.snapshot_size
        if "snapshot_size" in self.auto:
            ops = [op for target in (*self.transforms, *validation) for op in fast_ops(target) or ()]
            resized = [int(np.max(op.size)) for op in ops if isinstance(op, Resize)]
            stored_size = max(stored_size or 0, *self.size, *resized)
        return replace(self, validation_transforms=validation, snapshot_size=stored_size)

    def _for_validation(self) -> Transforms:
        if self.val_augment is None:
            crops = self.may_crop and (not self.keeps_edges or "crop" in map(origin.role, self.transforms))
            return like_training(
                self.transforms, self.size, crops=crops, is_oblong=not isinstance(self.image_size, int)
            )
        given, normalize = expanded(self.val_augment, "val_augment"), self.normalize
        listed, own = split_off_normalize(given, "val_augment")
        if listed != given and not np.allclose(own, normalize):
            raise HeadraceError(
                f"val_augment normalises with mean {list(own.mean)} and std {list(own.std)}, but augment with "
                f"{list(normalize.mean)} and {list(normalize.std)}, and a model has one normalisation. End both "
                "lists with the same Normalize, or only augment."
            )
        return listed

    def check_given_size(self, sizes: list[tuple[int, int]]) -> None:
        """Raises if the field was given an `image_size` that is none of those that come out."""
        if "image_size" in self.given and not any(self.image_size in (*size, size) for size in sizes):
            raise HeadraceError(
                f"image_size={self.image_size} cannot act, since augment gives {sizes[0][1]}×{sizes[0][0]} pixels. "
                "Leave it out, or give the field transforms of that size."
            )

    def _warn_of_size(self) -> None:
        """Warns if `image_size` is not the size that comes out, or if a snapshot would have to be enlarged to it."""
        height, width = self.size
        is_chosen = self.image_size != defaults()["image_size"] and not application.is_bundled(self.path)
        if is_chosen and self.image_size not in (height, width, self.size):
            log.warning(f"image_size={self.image_size} has no effect, since augment gives {width}×{height} pixels.")
        if self.has_snapshot and (stored := self.snapshot_size) and stored < min(self.size):
            log.warning(
                f"snapshot.size={stored} shrinks the images, which are then enlarged to {width}×{height} for training. "
                f"To train on their real detail, set snapshot.size={min(self.size)} or more."
            )

    def _probe_size(self, table: SplitTable, augmenter: Augmenter, read: Reader | None) -> tuple[int, int]:
        """Finds the output size by transforming the first good row. That also checks the transforms before a launch."""
        single_rows = table.read_in_order(1)
        size = probed_size(
            lambda rows: self.first_image(rows, augmenter, read),
            (own for own in single_rows if not self.has_lists or len(own[1].column(self.column).flatten())),
            table.index,
            in_child=bool(augmenter.per_image_transforms),
            timeout_seconds=self.timeout_seconds,
            max_bad_rows=self.max_bad_rows,
            role=self.name,
        )
        # If no row has an image, any size will do.
        return size or ((self.image_size, self.image_size) if isinstance(self.image_size, int) else self.image_size)

    def first_image(self, rows: Rows, augmenter: Augmenter, read: Reader | None) -> np.ndarray | BadRow:
        """What the transforms make of a single row's image."""
        cells = self.cells(rows)[:1] if self.has_lists else self.cells(rows)
        ((_, image),) = augmenter.each(cells, derive("probe", np.arange(1)), read(rows)[0] if read else None)
        return image

    @derived
    def padding(self) -> dict[str, Any]:
        return {self.name: None if self.has_lists else 0}

    @derived
    def joined(self) -> tuple[str, ...]:
        return (self.name,) if self.has_lists else ()

    @property
    def augmenter(self) -> Augmenter:
        return self.augmenters[0]

    @derived
    def is_thread_safe(self) -> bool:
        """The per-image path seeds the global generators, and those that the libraries' objects hold."""
        return not any(augmenter.per_image_transforms for augmenter in self.augmenters)

    @property
    def _is_raw(self) -> bool:
        return self.has_snapshot and self.snapshot_format == "raw"

    @derived
    def cost(self) -> Cost:
        pixels = self.size[0] * self.size[1]
        transform_seconds = 200e-6 * len(self.augmenter.per_image_transforms)
        transform_seconds += sum(op.seconds for op in self.augmenter.ops) * pixels
        decode_seconds = 0 if self._is_raw else 5e-9 * self.stored_bytes
        return Cost(25e-6 + 6e-9 * pixels + decode_seconds + transform_seconds, 3 * pixels)

    @derived
    def gil_share(self) -> float:
        if self.decode == "device" or any(augmenter.per_image_transforms for augmenter in self.augmenters):
            return 1.0
        calls = sum(1 + sum(op.seconds > 0 for op in augmenter.ops) / 2 for augmenter in self.augmenters)
        return min(1.0, _PYTHON_SECONDS * calls / self.cost.seconds)

    @derived
    def hint_bytes(self) -> int:
        is_worth_hints = self.stored_bytes > _HINTED_BYTES and self.cells.embeds_files and self.fast_path
        is_worth_hints &= not self.has_lists  # a row has room for one image's
        # Only training crops at random, and a raw snapshot holds no JPEGs.
        keeps_hints = is_worth_hints and not self.is_validation and not self._is_raw and library.find()
        return jpeg.ENTRY_POINT_BYTES if keeps_hints else 0

    def make(self, rows: Rows, keys: Keys, annotations: Annotations | None = None) -> Made:
        """The `annotations` are moved to match. With `loader.decode=device`, the arrays are what the device needs."""
        if self.decode == "device":
            return Made(*device_decode.describe(self.augmenter, self.cells(rows), keys, annotations))
        if self.has_lists:
            own = lists.Lists.of(rows, self.column)
            with own.failures_by_row():
                images, bad = self.augmenter.batch(self.cells(rows), own.keys(keys), self.size)
            return Made({self.name: own.by_row(images)}, own.bad_rows(bad))
        images, bad = self.augmenter.batch(self.cells(rows), keys, self.size, annotations)
        return Made({self.name: images}, bad)

    def collate(self, batch: Batch) -> Batch:
        if not self.has_lists or f"{self.name}_offsets" in batch:
            return batch
        images, offsets = lists.joined(batch[self.name], self.size)
        return batch | {self.name: images, f"{self.name}_offsets": offsets}

    def measures(self) -> dict[str, Measure]:
        """`aspect` is an image's width over its height. So is its name, which on lists stands for their length."""
        aspect = Measure(self._aspects, aspects.PARTS)
        return {"aspect": aspect, self.name: Measure(self._counts) if self.has_lists else aspect}

    def _counts(self, rows: Rows) -> np.ndarray:
        return np.diff(lists.Lists.of(rows, self.column).offsets)

    def _aspects(self, rows: Rows) -> np.ndarray:
        if self.has_lists:
            raise HeadraceError(
                f"buckets.by=aspect needs one image a row. buckets.by={self.name} counts those of a list."
            )
        return aspects.in_parts(self.upright_sizes(rows))

    def upright_sizes(self, rows: Rows) -> np.ndarray:
        return aspects.upright_sizes(self.cells.one_by_one(rows), self.max_pixels, BitDepth(self.bits))

    def pictured(self, batch: Batch) -> np.ndarray:
        """A picture of each row of a batch, N×H×W×3."""
        return (
            lists.side_by_side(batch[self.name], batch[f"{self.name}_offsets"]) if self.has_lists else batch[self.name]
        )

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"image_size": list(self.size)}

    @property
    def _snapshot(self) -> Snapshot:
        return Snapshot.model_construct(
            size=self.snapshot_size,
            steps=self.snapshot_steps,
            format=self.snapshot_format,
            quality=self.snapshot_quality,
        )

    def shrunk(self, rows: Rows) -> tuple[pa.Array, Geometry, dict[int, str]]:
        return static.convert(self.cells(rows), self._snapshot, self.max_pixels, BitDepth(self.bits))

    def static(self, rows: Rows) -> Made:
        if self.has_lists:
            own = lists.Lists.of(rows, self.column)
            with own.failures_by_row():
                images, _, bad = self.shrunk(rows)
            return Made({self.column: pa.LargeListArray.from_arrays(own.offsets, images)}, own.bad_rows(bad))
        images, _, bad = self.shrunk(rows)
        return Made({self.column: images}, bad)

    def static_recipe(self) -> dict[str, Any]:
        static.refuse_random_transforms(self._snapshot)
        data = [self.column, self.shape, self.root and redact_url(self.root), self.max_pixels]
        return self.files_recipe("image files", self.cells) | {
            "image": self._snapshot.model_dump(include={"size", "steps", "format"}),
            "quality": self.snapshot_quality if self.snapshot_format == "jpeg" else None,
            "code": code_digests(self.snapshot_steps, "snapshot.steps"),
            "data": data if self.bits == 16 else [*data, self.bits],  # released snapshots lack the default
        }

    def stored_as(self, column: str) -> dict[str, Any]:
        return Image.static_recipe(self) if column == self.column else self.static_recipe()

    def files_recipe(self, name: str, cells: CellReader) -> dict[str, FileVersions]:
        """The part of a static recipe that changes with the files behind a column's paths. It is empty without any."""
        versions = self.snapshot_source and cells.file_versions(self.snapshot_source)
        return {name: versions} if versions else {}

    def static_bytes(self) -> float | None:
        raw_bytes = 4 * self.snapshot_size**2 if self.snapshot_size else 10 * self.stored_bytes
        return raw_bytes if self.snapshot_format == "raw" else raw_bytes / 10

    def facts(self) -> dict[str, Any]:
        (height, width), (mean, std) = self.size, self.normalize
        facts = {"image_size": height if height == width else [height, width], "mean": list(mean), "std": list(std)}
        if self.val_augment is not None:
            facts["val_augment"] = list(self.val_augment)
        if (plain := as_plain(self.validation_transforms)) is not None:
            facts["validation_transforms"] = plain
        # A model that has met no 16-bit image leaves their bits open. All sources must state the same facts.
        bits = self.bits if self.knows_bits or self.is_of_a_source else None
        return facts | {"decoding": {"fast_path": self.fast_path, "image_bits": bits}}

    def normalizations(self) -> dict[str, Normalization]:
        names = self.facts().get("views", [self.name])
        return dict.fromkeys(names, Normalization(*self.normalize, self.asks_for_floats))
