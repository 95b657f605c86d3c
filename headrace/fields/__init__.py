"""Fields: typed, frozen values that each turn one column into arrays. A built-in task is some of these."""

from headrace.fields.audio import Audio
from headrace.fields.base import Field
from headrace.fields.boxes import ImageWithBoxes
from headrace.fields.documents import Documents
from headrace.fields.examples import Examples
from headrace.fields.image import Image
from headrace.fields.label import Flags, Label
from headrace.fields.mask import ImageWithMask
from headrace.fields.masked_text import MaskedText
from headrace.fields.numbers import Numbers
from headrace.fields.samples import FieldSamples as FieldSamples
from headrace.fields.text import Text
from headrace.fields.video import Video
from headrace.fields.views import Views

__all__ = [
    "Audio", "Documents", "Examples", "Field", "Flags", "Image", "ImageWithBoxes", "ImageWithMask", "Label",
    "MaskedText", "Numbers", "Text", "Video", "Views",
]  # fmt: skip
