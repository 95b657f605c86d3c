"""Semantic segmentation."""

from headrace.fields import ImageWithMask
from headrace.fields.samples import FieldSamples


class Segment(FieldSamples):
    fields = {"image": ImageWithMask()}
    can_predict = True
