"""Causal language modelling."""

from headrace.fields import Documents
from headrace.fields.samples import FieldSamples


class CausalLanguage(FieldSamples):
    fields = {"text": Documents()}
