"""Draws a pipeline's batch, with what only the pipeline knows: its task's classes, and the words of its tokens."""

from PIL import Image

from headrace.batching.sample_map import are_pixels
from headrace.fields import Image as ImageField
from headrace.fields import Label as LabelField
from headrace.fields import Numbers
from headrace.images.contact_sheet import contact_sheet
from headrace.lake.labels import Label
from headrace.pipeline.pipeline import Pipeline
from headrace.samples.base import Batch


def picture(pipe: Pipeline, batch: Batch) -> Image.Image:
    vocabulary, notes = pipe.split.samples.vocabulary, None
    if vocabulary and vocabulary.digest and "label" not in batch and "attention_mask" in batch:
        tokenizer = vocabulary.new_tokenizer()
        rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
        notes = [tokenizer.decode(ids[mask > 0].tolist()) for ids, mask in rows]
    return contact_sheet(*_as_of_a_task(pipe, batch), notes)


def _as_of_a_task(pipe: Pipeline, batch: Batch) -> tuple[Batch, list[Label]]:
    """The first image field's arrays and the first label under the names that they have in a task, and the classes."""
    fields = pipe.split.samples.fields
    image = fields.get("image") or next((own for own in fields.values() if isinstance(own, ImageField)), None)
    if image and are_pixels(batch.get(image.name)) and not pipe.split.keeps_values:
        batch = batch | {image.name: image.pictured(batch)}
    if not image or (image.name == "image" and not any(field.is_added for field in fields.values())):
        return batch, pipe.classes
    usual = {image.own(name): name for name in ("mask", "boxes", "box_labels")} | {image.name: "image"}
    usual |= {name: name.removeprefix(image.own("")) for name in image.padding if name not in usual}
    labels = [name for name in ("label", *fields) if isinstance(fields.get(name), LabelField | Numbers)]
    if image.has_classes:
        classes = pipe.classes_of(image.name)
    else:
        classes = pipe.classes_of(labels[0]) if labels and fields[labels[0]].has_classes else []
        usual |= dict.fromkeys(labels[:1], "label")
    usual |= {name: name for name in ("valid", "mix_label", "mix_weight")}
    return {usual[name]: array for name, array in batch.items() if name in usual}, classes
