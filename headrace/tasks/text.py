"""Text classification."""

from headrace import fields
from headrace.fields.samples import FieldSamples


class Text(FieldSamples):
    fields = {"text": fields.Text(), "label": fields.Label()}
    can_predict = True
