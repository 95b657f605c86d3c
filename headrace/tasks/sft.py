"""Supervised fine-tuning."""

from headrace.fields import Examples
from headrace.fields.samples import FieldSamples


class FineTuning(FieldSamples):
    fields = {"text": Examples()}
