"""Draws a pipeline's batch, with what only the pipeline knows: its task's classes, and the words of its tokens."""

from PIL import Image

from headrace.batching.by_source import BySource
from headrace.images.contact_sheet import contact_sheet
from headrace.pipeline.pipeline import Pipeline
from headrace.samples.base import Batch


def picture(pipe: Pipeline, batch: Batch) -> Image.Image:
    samples = pipe.split.samples
    tokens, notes = getattr(samples.first if isinstance(samples, BySource) else samples, "tokens", None), None
    if tokens and tokens.vocabulary.digest and "label" not in batch and "attention_mask" in batch:
        tokenizer = tokens.vocabulary.new_tokenizer()
        rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
        notes = [tokenizer.decode(ids[mask > 0].tolist()) for ids, mask in rows]
    return contact_sheet(batch, pipe.classes, notes)
