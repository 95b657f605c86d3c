"""Object detection."""

from headrace.fields import FieldSamples, ImageWithBoxes


class Detect(FieldSamples):
    fields = {"image": ImageWithBoxes()}
    can_predict = True
