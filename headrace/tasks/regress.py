"""Numbers for each image. They may depend on any part of it, so validation keeps its edges."""

from headrace.fields import FieldSamples, Image, Numbers


class Regress(FieldSamples):
    fields = {"label": Numbers(), "image": Image(keeps_edges=True)}
    can_predict = True
