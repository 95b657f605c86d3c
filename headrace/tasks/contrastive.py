"""Contrastive learning from several views of each image."""

from headrace.fields import FieldSamples, Views


class Contrastive(FieldSamples):
    fields = {"image": Views()}
    can_predict = True
