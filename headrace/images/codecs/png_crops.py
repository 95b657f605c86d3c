"""Decodes a crop of an 8-bit PNG: ISA-L inflates its rows, and the kernel undoes their filters as far as the crop."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from headrace.images.codecs import pillow, png
from headrace.kernel import pixels

# 8 bits for each value, and not interlaced. The groups are the width, the height and the colour type.
_HEADER = re.compile(re.escape(png.SIGNATURE) + rb"\0\0\0\rIHDR\0\0(..)\0\0(..)\x08([\0\2\3\4\6])\0\0\0", re.DOTALL)
_MODES = {b"\0": "L", b"\2": "RGB", b"\3": "P", b"\4": "LA", b"\6": "RGBA"}  # by colour type
_AFTER_HEADER = 33
_BARS_CROPS = (b"IHDR", b"acTL", b"fcTL", b"fdAT")  # a second header, or an animation
_MAY_FOLLOW_PIXELS = (b"tEXt", b"zTXt", b"iTXt", b"tIME", b"eXIf")
_END = b"IEND\xaeB`\x82"
_FRAME_BYTES = 57  # all but the pixels, in a PNG that has them in one chunk between its header and its end
_FILTERS = bytes(range(5))
_FILTERS_WITHIN_A_ROW = (0, 1)  # those that do not look at the row above


@dataclass(frozen=True)
class Png:
    """A PNG whose header is good. `image` is that header as Pillow has read it, or None in a plain PNG."""

    data: memoryview
    height: int
    width: int
    mode: str
    image: Image.Image | None = None

    def crop(self, box: Sequence[int], *, is_sound: bool) -> np.ndarray | None:
        """Decodes a region to RGB. Returns None if the file is odd or damaged.

        The checksum of the rows follows the last one, so all are inflated unless the file `is_sound`.
        """
        # Pillow has compared the checksums of a file that it has opened.
        if (stream := self._stream(checks=not (is_sound or self.image))) is None:
            return None
        top, left, height, width = box
        stride = 1 + self.width * len(self.mode)  # a row starts with the number of its filter
        if not (
            rows := png.inflated(stream, stride * (top + height if is_sound else self.height), is_all=not is_sound)
        ):
            return None
        table = np.frombuffer(rows, np.uint8).reshape(-1, stride)
        filters = table[:, 0].tobytes()
        if filters.translate(None, _FILTERS):
            return None
        first = max(0, *(filters.rfind(number, 0, top + 1) for number in _FILTERS_WITHIN_A_ROW))
        values = pixels.unfilter(table[first : top + height], left + width, len(self.mode))
        return self._as_rgb(values[top - first :, left:])

    def _stream(self, *, checks: bool) -> bytes | None:
        """Joins the chunks of pixels. Returns None if one is damaged, or if another chunk may change their meaning."""
        parts: list[memoryview] = []
        chunks, has_ended = png.chunks(self.data), False
        if not png.is_intact(next(chunks)[1]):
            return None
        for kind, chunk in chunks:
            if kind == b"IEND":
                return b"".join(parts)
            if kind == b"IDAT":
                if checks and not png.is_intact(chunk):
                    return None
                if not has_ended:
                    parts.append(chunk[8:-4])
            elif kind in _BARS_CROPS or (parts and self.image and kind not in _MAY_FOLLOW_PIXELS):
                return None
            else:
                has_ended = bool(parts)
        return None

    def _as_rgb(self, values: np.ndarray) -> np.ndarray:
        if not self.image or not (self.image.has_transparency_data or self.mode == "P"):
            return values if self.mode == "RGB" else cv2.cvtColor(values, cv2.COLOR_GRAY2RGB)
        part = Image.fromarray(values[..., 0] if len(self.mode) == 1 else values)
        if self.mode == "P" and self.image.palette:
            part.putpalette(self.image.palette.palette)
        part.info = self.image.info
        return pillow.without_transparency(part)


def _read(data: memoryview, image: Image.Image | None) -> Png | None:
    if not (header := _HEADER.match(data)):
        return None
    width, height = int.from_bytes(header[1]), int.from_bytes(header[2])
    return Png(data, height, width, _MODES[header[3]], image) if width and height else None


def plain(data: memoryview) -> Png | None:
    """Reads an upright grey or RGB PNG whose pixels follow straight after its header. Returns None for all else.

    Whatever else follows the pixels is ignored.
    """
    if data[_AFTER_HEADER + 4 : _AFTER_HEADER + 8] != b"IDAT" or data[-len(_END) :] != _END:
        return None
    if not (found := _read(data, None)) or found.mode not in ("L", "RGB"):
        return None
    has_one_chunk = int.from_bytes(data[_AFTER_HEADER : _AFTER_HEADER + 4]) == len(data) - _FRAME_BYTES
    return found if has_one_chunk or not png.exif_chunks(data) else None


def opened(data: memoryview, image: Image.Image) -> Png | None:
    """Reads a PNG with a palette, transparency or other chunks, which Pillow has opened as `image`. Or returns None."""
    found = _read(data, image)
    return None if not found or (found.mode == "P" and not image.palette) else found
