"""Object detection."""

from headrace.fields import ImageWithBoxes
from headrace.fields.samples import FieldSamples


class Detect(FieldSamples):
    fields = {"image": ImageWithBoxes()}
    can_predict = True
