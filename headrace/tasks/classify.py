"""Image classification."""

from headrace.fields import Image, Label
from headrace.fields.samples import FieldSamples


class Classify(FieldSamples):
    fields = {"label": Label(), "image": Image()}
    can_predict = True
