"""Contrastive learning from several views of each image."""

from headrace.fields import Views
from headrace.fields.samples import FieldSamples


class Contrastive(FieldSamples):
    fields = {"image": Views()}
    can_predict = True
