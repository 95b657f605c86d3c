"""Causal language modelling."""

from headrace.fields import Documents
from headrace.fields.samples import FieldSamples
from headrace.samples.packed import PackedSamples


class CausalLanguage(FieldSamples, PackedSamples):
    fields = {"text": Documents()}
