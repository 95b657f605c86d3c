"""Causal language modelling."""

from headrace.fields import Documents, FieldSamples


class CausalLanguage(FieldSamples):
    fields = {"text": Documents()}
    can_predict = True
