"""Draws a batch as a contact sheet."""

import colorsys
import math

import numpy as np
from PIL import Image, ImageDraw

from headrace.errors import HeadraceError
from headrace.lake.labels import Label
from headrace.samples.base import Batch

_MIN_SIDE, _CAPTION_HEIGHT, _GAP = 96, 14, 4  # pixels
_MAX_IMAGES = 256
_HUE_STEP = 0.618  # of a turn, from one class to the next, which keeps any few of them far apart


def contact_sheet(batch: Batch, classes: list[Label], notes: list[str] | None = None) -> Image.Image:
    """Draws the first 256 samples in a grid, as the model gets them before normalisation, with all their labels.

    A sample's views, or its image and its mask, stand side by side. Small images are enlarged without smoothing.
    `notes` has text to add to each sample's caption.
    """
    names = [name for name in batch if name == "image" or (name.startswith("view_") and batch[name].ndim == 4)]
    if not names:
        raise HeadraceError("These batches hold no images to draw: see task and loader.decode.")
    zoom = math.ceil(_MIN_SIDE / min(batch[names[0]].shape[1:3]))
    notes = notes or [""] * len(batch["valid"])
    tiles = [_tile(batch, place, names, zoom, classes, note) for place, note in enumerate(notes[:_MAX_IMAGES])]
    pitch_x, pitch_y = (side + _GAP for side in tiles[0].size)
    columns = math.ceil(math.sqrt(len(tiles) / (len(names) + _has_masks(batch))))
    sheet = Image.new("RGB", (columns * pitch_x, math.ceil(len(tiles) / columns) * pitch_y), "white")
    for place, tile in enumerate(tiles):
        sheet.paste(tile, (place % columns * pitch_x, place // columns * pitch_y))
    return sheet


def _tile(batch: Batch, place: int, names: list[str], zoom: int, classes: list[Label], note: str) -> Image.Image:
    panels = [batch[name][place] for name in names]
    if _has_masks(batch):
        panels.append(_tinted(panels[0], batch["mask"][place], len(classes)))
    panels = [panel.repeat(zoom, axis=0).repeat(zoom, axis=1) for panel in panels]
    height, lefts = max(map(len, panels)), np.cumsum([0, *(panel.shape[1] for panel in panels)]).tolist()
    tile = Image.new("RGB", (lefts[-1], height + _CAPTION_HEIGHT), "white")
    for panel, left in zip(panels, lefts, strict=False):
        tile.paste(Image.fromarray(panel), (left, 0))
    draw = ImageDraw.Draw(tile)
    for number, label in enumerate(batch["box_labels"][place] if "box_labels" in batch else ()):
        if label >= 0:
            box = batch["boxes"][place, number]
            draw.rectangle((box * zoom).tolist(), outline="yellow")
            draw.text((box[:2] * zoom + 2).tolist(), str(classes[label]), fill="yellow")
    caption = f"{_caption(batch, place, classes)} {note}"
    draw.text((1, height + 1), " ".join(caption.split()) if batch["valid"][place] else "(not valid)", fill="black")
    return tile


def _has_masks(batch: Batch) -> bool:
    return "mask" in batch and "image" in batch and batch["mask"].shape == batch["image"].shape[:3]


def _tinted(image: np.ndarray, mask: np.ndarray, num_classes: int) -> np.ndarray:
    """The image under a colour for each class. Class 0 is dark, and ignored pixels are white."""
    numbers, inverse = np.unique(mask, return_inverse=True)
    colours = [colorsys.hsv_to_rgb(n * _HUE_STEP % 1, n < num_classes, n > 0) for n in numbers.tolist()]
    return (0.3 * image + 0.7 * 255 * np.array(colours, float)[inverse.reshape(mask.shape)]).astype(np.uint8)


def _caption(batch: Batch, place: int, classes: list[Label]) -> str:
    if _has_masks(batch):
        return ", ".join(str(classes[n]) for n in np.unique(batch["mask"][place]).tolist() if n < len(classes))
    if "label" not in batch:
        return ""
    caption = label_text(batch["label"][place], classes)
    if "mix_label" in batch and (weight := batch["mix_weight"][place]) >= 0.005:
        caption += f" + {weight:.0%} {label_text(batch['mix_label'][place], classes)}"
    return caption


def label_text(label: np.ndarray, classes: list[Label]) -> str:
    """Words for a class number, for a flag for each class, or without classes for plain numbers."""
    if not classes:
        return ", ".join(f"{value:.5g}" for value in np.ravel(label))
    return ", ".join(str(classes[number]) for number in (np.flatnonzero(label) if np.ndim(label) else [label]))
