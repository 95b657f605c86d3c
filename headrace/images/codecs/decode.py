"""Turns an image, however it is stored, into upright 8-bit RGB.

EXIF orientation is applied. Transparency is laid over white. Of several frames, the first is used.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

import cv2
import numpy as np
from PIL import UnidentifiedImageError

from headrace.errors import BadRow
from headrace.images.codecs import arrays, jpeg, pillow, png
from headrace.images.codecs.depth import BitDepth

Cell = memoryview | np.ndarray | BadRow  # encoded bytes, an array of pixels, or why the row has neither
Box = tuple[int, int, int, int]  # top, left, height, width

BAD_ROW_MARK = b"headrace: bad row: "  # a snapshot stores this and the reason in place of an image

_PPM = re.compile(rb"P6\n(\d{1,6}) (\d{1,6})\n255\n")
_UNDECODABLE = "the image cannot be decoded"
# How to turn an image upright, by its EXIF orientation. 1 is upright already, and 5 to 8 swap height and width.
UPRIGHT: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    2: lambda pixels: cv2.flip(pixels, 1),
    3: lambda pixels: cv2.flip(pixels, -1),
    4: lambda pixels: cv2.flip(pixels, 0),
    5: cv2.transpose,
    6: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_CLOCKWISE),
    7: lambda pixels: cv2.flip(cv2.transpose(pixels), -1),
    8: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_COUNTERCLOCKWISE),
}


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    return pixels if orientation == 1 else UPRIGHT[orientation](pixels)


def refuse_marked(cell: memoryview) -> None:
    if cell[: len(BAD_ROW_MARK)] == BAD_ROW_MARK:
        raise BadRow(f"in the snapshot's source, {bytes(cell[len(BAD_ROW_MARK) :][:400]).decode(errors='replace')}")


class NamedFile(bytes):
    """The content of a file that a cell names. That could be any file, so no message may quote from it."""


def may_be_image(head: bytes) -> bool:
    """Whether a file that starts with these bytes is in a format that `StoredImage` reads."""
    return head.startswith(arrays.MAGICS) or pillow.knows_format(head[:16])


def may_have_16_bits(cell: Cell) -> bool:
    """Rules out the common 8-bit images by their first bytes."""
    if not isinstance(cell, memoryview):
        return isinstance(cell, np.ndarray) and cell.itemsize == 2
    head = bytes(cell[:25])
    return head.endswith(b"\x10") if head.startswith(png.SIGNATURE) else not head.startswith((b"\xff\xd8", b"RIFF"))


class StoredImage:
    """A cell's image, whose upright `height` and `width` are known from its header. Decoding waits for `crop`.

    Both construction and `crop` raise BadRow for an unusable image. Without `fast`, Pillow decodes every JPEG and PNG.
    """

    __slots__ = ("_data", "_depth", "_is_plain_png", "_jpeg_header", "_orientation", "_pixels", "height", "width")

    def __init__(self, cell: Cell, *, max_pixels: int, fast: bool, depth: BitDepth | None = None) -> None:
        if isinstance(cell, BadRow):
            raise cell
        self._jpeg_header = self._pixels = None
        self._is_plain_png, self._depth = False, depth or BitDepth()
        if isinstance(cell, np.ndarray):
            self._pixels = arrays.as_rgb(cell, max_pixels, self._depth)
        elif fast and (header := jpeg.read_header(cell)):
            self._jpeg_header, self._orientation = header, pillow.orientation(header.exif) if header.exif else 1
            size = header.height, header.width
        elif fast and (plain_size := png.plain_size(cell)):
            self._is_plain_png, self._orientation, size = True, 1, plain_size
        elif cell[:2] == b"P6" and (ppm := _PPM.match(cell)) and len(cell) == _ppm_length(ppm):
            raw = np.frombuffer(cell, np.uint8, offset=ppm.end()).reshape(int(ppm[2]), int(ppm[1]), 3)
            self._pixels = arrays.as_rgb(raw, max_pixels, self._depth)
        elif bytes(cell[:6]).startswith(arrays.MAGICS):
            with bad_if_it_fails(cell, "its bytes are not an array of pixels"):
                self._pixels = arrays.as_rgb(arrays.load(cell, max_pixels), max_pixels, self._depth)
        else:
            refuse_marked(cell)
            with bad_if_it_fails(cell, _UNDECODABLE):
                size, self._orientation = pillow.read_size(cell, max_pixels)
        if self._pixels is not None:
            self.height, self.width = self._pixels.shape[:2]
            return
        self._data = cast(memoryview, cell)
        self.height, self.width = size[::-1] if self.is_turned else size
        arrays.check_size(self.height, self.width, max_pixels)

    @property
    def is_turned(self) -> bool:
        """Whether its EXIF orientation swaps the stored height and width."""
        return self._orientation > 4

    @property
    def plain_jpeg(self) -> memoryview | None:
        """The stored bytes if they are a whole, upright, grey or colour JPEG, which any decoder reads; else None."""
        return self._data if self._jpeg_header and self._orientation == 1 else None

    def crop(self, box: Box, *, shrink: int = 1, out: np.ndarray | None = None) -> np.ndarray:
        """Decodes a region of the upright image to uint8 H×W×3.

        `shrink` and `out` are offers, which only the fast JPEG decoder takes up: to decode at 1/`shrink` scale, and to
        write into `out`. Pass `out` only if the region is the whole image.
        """
        top, left, height, width = box
        pixels = png.decode(self._data) if self._is_plain_png else self._pixels
        if header := self._jpeg_header:
            half = shrink // 2
            rows = slice((top + half) // shrink, (top + height + half) // shrink)
            columns = slice((left + half) // shrink, (left + width + half) // shrink)
            with suppress(ValueError):  # then Pillow decides, from the whole file, whatever the crop
                if self._orientation == 1 and out is None:
                    return jpeg.decode_region(self._data, header, rows, columns, shrink=shrink)
                out = out if self._orientation == 1 else None
                whole = jpeg.decode(self._data, header, rows=header.height, shrink=shrink, out=out)
                return upright(whole, self._orientation)[rows, columns]
        if pixels is None:
            with bad_if_it_fails(self._data, _UNDECODABLE):
                pixels = pillow.decode(self._data, self.height * self.width, self._depth)
            pixels = upright(pixels, self._orientation)
            if pixels.shape[:2] != (self.height, self.width):
                raise BadRow("the image's size is not what its header says")
        return pixels[top : top + height, left : left + width]


def _ppm_length(header: re.Match[bytes]) -> int:
    """The length in bytes of a whole PPM file that has this header."""
    return header.end() + 3 * int(header[1]) * int(header[2])


@contextmanager
def bad_if_it_fails(data: memoryview, reason: str) -> Iterator[None]:
    """Turns a decoder's error, of whatever kind, into a BadRow. A lack of memory is no fault of the row's."""
    may_quote = not isinstance(data.obj, NamedFile)
    try:
        yield
    except (BadRow, MemoryError):
        raise
    except UnidentifiedImageError:
        start = f" (they start with {bytes(data[:16])!r})" if len(data) else " (there are none)"
        raise BadRow(f"its bytes are not an image{start if may_quote else ''}") from None
    except Exception as error:
        if "out of memory" in str(error).lower():
            raise MemoryError from None
        raise BadRow(f"{reason} ({error})" if may_quote else reason) from None
