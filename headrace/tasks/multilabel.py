"""Several classes for each image."""

from headrace.fields import Flags, Image
from headrace.fields.samples import FieldSamples


class MultiLabel(FieldSamples):
    fields = {"label": Flags(), "image": Image()}
    can_predict = True
