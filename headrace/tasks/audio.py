"""Classification of sounds."""

from headrace.fields import Audio, FieldSamples, Label


class Sounds(FieldSamples):
    fields = {"label": Label(), "audio": Audio()}
    can_predict = True
