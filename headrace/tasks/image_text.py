"""An image and a text in each row: with a label, as in a product catalogue, or without, as for CLIP."""

from headrace.fields import FieldSamples, Image, Label, Text


class Captioned(FieldSamples):
    fields = {"text": Text(), "image": Image()}
    can_predict = True


class ImageText(FieldSamples):
    fields = {"text": Text(), "label": Label(), "image": Image()}
    can_predict = True
