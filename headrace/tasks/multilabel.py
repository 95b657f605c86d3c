"""Several classes for each image."""

from headrace.fields import FieldSamples, Flags, Image


class MultiLabel(FieldSamples):
    fields = {"label": Flags(), "image": Image()}
    can_predict = True
