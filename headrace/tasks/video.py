"""Classification of videos, by a clip of each."""

from headrace.fields import FieldSamples, Label, Video


class Clips(FieldSamples):
    fields = {"label": Label(), "video": Video(frames=8, stride=4)}
    can_predict = True
