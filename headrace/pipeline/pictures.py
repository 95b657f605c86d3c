"""Draws a pipeline's batch, with what only the pipeline knows: its task's classes, and the words of its tokens."""

from PIL import Image

from headrace.images.contact_sheet import contact_sheet
from headrace.pipeline.pipeline import Pipeline
from headrace.samples.base import Batch


def picture(pipe: Pipeline, batch: Batch) -> Image.Image:
    vocabulary, notes = pipe.split.samples.vocabulary, None
    if vocabulary and vocabulary.digest and "label" not in batch and "attention_mask" in batch:
        tokenizer = vocabulary.new_tokenizer()
        rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
        notes = [tokenizer.decode(ids[mask > 0].tolist()) for ids, mask in rows]
    return contact_sheet(batch, pipe.classes, notes)
