"""Masked language modelling."""

from headrace.fields import MaskedText
from headrace.fields.samples import FieldSamples


class MaskedLanguage(FieldSamples):
    fields = {"text": MaskedText()}
