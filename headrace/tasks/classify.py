"""Image classification."""

from headrace.fields import FieldSamples, Image, Label


class Classify(FieldSamples):
    fields = {"label": Label(), "image": Image()}
    can_predict = True
