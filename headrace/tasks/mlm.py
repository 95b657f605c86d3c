"""Masked language modelling."""

from headrace.fields import FieldSamples, MaskedText


class MaskedLanguage(FieldSamples):
    fields = {"text": MaskedText()}
