"""Semantic segmentation."""

from headrace.fields import FieldSamples, ImageWithMask


class Segment(FieldSamples):
    fields = {"image": ImageWithMask()}
    can_predict = True
