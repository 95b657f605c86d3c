"""Text classification."""

from headrace import fields


class Text(fields.FieldSamples):
    fields = {"text": fields.Text(), "label": fields.Label()}
    can_predict = True
