"""Supervised fine-tuning."""

from headrace.fields import Examples
from headrace.fields.samples import FieldSamples
from headrace.samples.packed import PackedSamples


class FineTuning(FieldSamples, PackedSamples):
    fields = {"text": Examples()}
