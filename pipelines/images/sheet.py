"""Draws a batch as a contact sheet."""

import math

from PIL import Image, ImageDraw

from pipelines.core.errors import HeadraceError
from pipelines.core.labels import Label
from pipelines.tasks.base import Batch

_LEAST_SIDE, _CAPTION, _GAP, _MOST_IMAGES = 96, 14, 4, 256


def contact_sheet(batch: Batch, classes: list[Label], notes: list[str] | None = None) -> Image.Image:
    """Each image as the model gets it, before normalisation, over its label. Small ones are enlarged unsmoothed."""
    if "image" not in batch:
        raise HeadraceError("These batches hold no images to draw: see task and loader.decode.")
    images = batch["image"][:_MOST_IMAGES]
    zoom = math.ceil(_LEAST_SIDE / min(images.shape[1:3]))
    height, width = images.shape[1] * zoom, images.shape[2] * zoom
    across = math.ceil(math.sqrt(len(images)))
    pitch = (width + _GAP, height + _CAPTION + _GAP)
    sheet = Image.new("RGB", (across * pitch[0], math.ceil(len(images) / across) * pitch[1]), "white")
    for place, pixels in enumerate(images):
        tile = Image.new("RGB", (width, height + _CAPTION), "white")
        tile.paste(Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST))
        draw = ImageDraw.Draw(tile)
        for box, label in zip(
            *(batch.get(name, [()] * len(images))[place] for name in ("boxes", "box_labels")), strict=True
        ):
            if label >= 0:
                draw.rectangle((box * zoom).tolist(), outline="yellow")
                draw.text((box[:2] * zoom + 2).tolist(), str(classes[label]), fill="yellow")
        caption = str(classes[batch["label"][place]]) if "label" in batch and batch["valid"][place] else ""
        caption += f" {notes[place]}" if notes else ""
        draw.text((1, height + 1), caption if batch["valid"][place] else "(not valid)", fill="black")
        sheet.paste(tile, (place % across * pitch[0], place // across * pitch[1]))
    return sheet
