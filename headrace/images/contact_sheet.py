"""Draws a batch as a contact sheet."""

import math

from PIL import Image, ImageDraw

from headrace.errors import HeadraceError
from headrace.lake.labels import Label
from headrace.samples.base import Batch

_MIN_SIDE, _CAPTION_HEIGHT, _GAP = 96, 14, 4  # pixels
_MAX_IMAGES = 256


def contact_sheet(batch: Batch, classes: list[Label], notes: list[str] | None = None) -> Image.Image:
    """Draws the first 256 images in a grid, as the model gets them before normalisation, with boxes and labels.

    Small images are enlarged without smoothing. `notes` has text to add to each image's caption.
    """
    if "image" not in batch:
        raise HeadraceError("These batches hold no images to draw: see task and loader.decode.")
    images = batch["image"][:_MAX_IMAGES]
    zoom = math.ceil(_MIN_SIDE / min(images.shape[1:3]))
    height, width = images.shape[1] * zoom, images.shape[2] * zoom
    columns = math.ceil(math.sqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    pitch_x, pitch_y = width + _GAP, height + _CAPTION_HEIGHT + _GAP
    sheet = Image.new("RGB", (columns * pitch_x, rows * pitch_y), "white")
    no_boxes = [()] * len(images)
    boxes, box_labels = batch.get("boxes", no_boxes), batch.get("box_labels", no_boxes)
    for place, pixels in enumerate(images):
        tile = Image.new("RGB", (width, height + _CAPTION_HEIGHT), "white")
        tile.paste(Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST))
        draw = ImageDraw.Draw(tile)
        for box, label in zip(boxes[place], box_labels[place], strict=True):
            if label >= 0:
                draw.rectangle((box * zoom).tolist(), outline="yellow")
                draw.text((box[:2] * zoom + 2).tolist(), str(classes[label]), fill="yellow")
        draw.text((1, height + 1), _caption(batch, place, classes, notes), fill="black")
        row, column = divmod(place, columns)
        sheet.paste(tile, (column * pitch_x, row * pitch_y))
    return sheet


def _caption(batch: Batch, place: int, classes: list[Label], notes: list[str] | None) -> str:
    if not batch["valid"][place]:
        return "(not valid)"
    label = str(classes[batch["label"][place]]) if "label" in batch else ""
    return f"{label} {notes[place]}" if notes else label
