"""Supervised fine-tuning."""

from headrace.fields import Examples, FieldSamples


class FineTuning(FieldSamples):
    fields = {"text": Examples()}
    can_predict = True
