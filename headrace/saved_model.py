"""Opens a `model.pt` in a user's own script: the module, and the preprocessing that it was validated with."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from headrace.config.compose import load_settings
from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import BadRow, HeadraceError
from headrace.images.augment import Augmenter
from headrace.images.codecs import pillow
from headrace.images.codecs.decode import UPRIGHT, Cell, StoredImage, may_have_16_bits
from headrace.images.codecs.depth import BitDepth, WatchedDepth
from headrace.images.evaluation import fit
from headrace.images.live import as_targets, expanded
from headrace.images.normalize import split_off_normalize
from headrace.imports import application
from headrace.loader.images import Normalizer
from headrace.order.draws import derive
from headrace.samples.base import RowFailure
from headrace.text.vocabulary import load_tokenizer


class Preprocess:
    """Turns an image into a 3×H×W tensor, or a list of them into N×3×H×W, as validation did.

    An image is a path, a file's bytes, a Pillow image or an H×W×3 array. `texts` serves the models that take text.
    """

    def __init__(self, settings: PipelineSettings, facts: Mapping[str, Any]) -> None:
        self.classes: list[Any] = facts["classes"]  # the label of each of the model's outputs
        self._settings, self._task, self._size = settings, facts.get("task"), facts.get("image_size", 0)
        if not (size := self._size):
            return
        listed = fit(*np.broadcast_to(size, 2).tolist()) if settings.val_augment is None else settings.val_augment
        self._augmenter = Augmenter(
            split_off_normalize(expanded(listed, "val_augment"), "val_augment")[0],
            "val_augment",
            fast=settings.loader.fast_path,
            max_pixels=settings.data.max_pixels,
            depth=BitDepth(settings.data.image_bits),
        )
        self._normalizer = Normalizer(facts["mean"], facts["std"])

    def __call__(self, images: Any) -> torch.Tensor:
        if not self._size:
            raise HeadraceError(f"A model of task={self._task} takes no images. See preprocess.texts.")
        if isinstance(images, list | tuple):
            if not images:
                raise HeadraceError("Cannot preprocess an empty list of images.")
            return torch.stack([self(image) for image in images])
        try:
            ((_, pixels),) = self._augmenter.each([self._as_cell(images)], derive("preprocess"))
            if isinstance(pixels, BadRow):
                raise pixels
        except (BadRow, RowFailure) as error:
            raise HeadraceError(f"Cannot preprocess that image: {error}.") from None
        return self._normalizer.contiguous(torch.tensor(pixels[None]))[0]

    def _as_cell(self, image: Any) -> Cell:
        """Raises BadRow for a dim 16-bit image, unless the user or the training table has settled `data.image_bits`."""
        data, watched = self._settings.data, WatchedDepth()
        is_open = data.is_auto("image_bits")
        cell = _as_cell(image, data.max_pixels, watched if is_open else BitDepth(data.image_bits))
        if is_open and may_have_16_bits(cell):
            stored = StoredImage(cell, max_pixels=data.max_pixels, fast=True, depth=watched)
            stored.crop((0, 0, stored.height, stored.width))
        if watched.is_dim:
            raise BadRow(f"it has 16 bits but no value above {watched.largest}. {watched.advice.rstrip('.')}")
        may_be_reduced = _was_jpeg(image) and self._settings.loader.fast_path
        if may_be_reduced and isinstance(cell, np.ndarray) and min(cell.shape[:2]) >= 2 * np.min(self._size):
            # The file would be decoded at a reduced scale, which averages pixels that a resize alone would skip.
            Image.fromarray(cell).save(content := io.BytesIO(), "JPEG", quality=100, subsampling=0)
            return memoryview(content.getvalue())
        return cell

    def texts(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, torch.Tensor]:
        """Returns `input_ids` and `attention_mask`, and for pairs `token_type_ids`."""
        config = self._settings.text
        if not config.tokenizer:
            raise HeadraceError("This model was trained without a text.tokenizer.")
        if not hasattr(self, "_tokenizer"):
            self._tokenizer = load_tokenizer(config.tokenizer)
            self._tokenizer.pad_token_id = config.pad_id or 0
        options = {"padding": True, "truncation": True, "max_length": config.max_length, "return_tensors": "pt"}
        return dict(self._tokenizer(texts, pairs, return_token_type_ids=bool(pairs), **options))


def _as_cell(image: Any, max_pixels: int, depth: BitDepth) -> Cell:
    if isinstance(image, Image.Image):
        if content := pillow.unread_file(image):
            return memoryview(content)
        pixels, orientation = pillow.as_rgb(image, max_pixels, depth), pillow.orientation_in(image.info)
        return pixels if orientation == 1 else UPRIGHT[orientation](pixels)
    if isinstance(image, str | os.PathLike):
        return memoryview(Path(image).read_bytes())
    return memoryview(image) if isinstance(image, bytes | bytearray | memoryview) else np.asarray(image)


def _was_jpeg(image: Any) -> bool:
    """`convert` and `copy` forget an image's format, but keep its `info`."""
    if not isinstance(image, Image.Image) or image.mode not in ("RGB", "L"):
        return False
    return image.format in ("JPEG", "MPO") or (image.format is None and bool(image.info.keys() & {"jfif", "mp"}))


class SavedModel(NamedTuple):
    model: torch.nn.Module  # on the CPU, in evaluation mode
    preprocess: Preprocess


def load_model(path: str | os.PathLike[str], *overrides: str, val_augment: Any = None) -> SavedModel:
    """Opens a `model.pt` or `best.pt`, on disk or S3.

        model, preprocess = headrace.load_model("runs/first/model.pt")
        label = preprocess.classes[model(preprocess(["cat.jpg"])).argmax()]

    A file never chooses your code, so name that again: `"model._target_=mine.Net"`, or your own `val_augment`.
    """
    values: dict[str, Any] = {"model": {"init_from": os.fspath(path).replace("${", "\\${")}}
    values |= {} if val_augment is None else {"val_augment": as_targets(val_augment, "val_augment")}
    with application.borrowed("train"):
        loading = application.load("train.workflows.loading")
        model, settings, facts = loading.open_model(load_settings(overrides, values=values))
    return SavedModel(model, Preprocess(settings, facts))
