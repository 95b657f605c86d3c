"""Turns an image, however it is stored, into upright 8-bit RGB.

EXIF orientation is applied. Transparency is laid over white. Of several frames, the first is used.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import cv2
import numpy as np
from PIL import UnidentifiedImageError

from headrace.cells.paths import NamedFile
from headrace.errors import BadRow
from headrace.images.codecs import arrays, jpeg, pillow, png, png_crops, webp
from headrace.images.codecs.depth import BitDepth

Cell = memoryview | np.ndarray | BadRow  # encoded bytes, an array of pixels, or why the row has neither
Box = Sequence[int]  # top, left, height, width

BAD_ROW_MARK = b"headrace: bad row: "  # a snapshot stores this and the reason in place of an image

_PPM = re.compile(rb"P6\n(\d{1,6}) (\d{1,6})\n255\n")
_UNDECODABLE = "the image cannot be decoded"
# How to turn an image upright, by its EXIF orientation. 5 to 8 swap height and width.
UPRIGHT: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    1: lambda pixels: pixels,
    2: lambda pixels: cv2.flip(pixels, 1),
    3: lambda pixels: cv2.flip(pixels, -1),
    4: lambda pixels: cv2.flip(pixels, 0),
    5: cv2.transpose,
    6: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_CLOCKWISE),
    7: lambda pixels: cv2.flip(cv2.transpose(pixels), -1),
    8: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_COUNTERCLOCKWISE),
}


def shrunk(box: Any, shrink: Any) -> tuple[Any, ...]:
    """A box in an image that is decoded at 1/`shrink` scale, with its edges rounded. The numbers may be arrays."""
    top, left, height, width = box
    top, left = top + shrink // 2, left + shrink // 2
    first_row, first_column = top // shrink, left // shrink
    return first_row, first_column, (top + height) // shrink - first_row, (left + width) // shrink - first_column


def as_stored(box: Box, orientation: int, height: int, width: int) -> Box:
    """Where a box in an upright image of this size lies in the stored one."""
    top, left, rows, columns = box
    if orientation in (3, 4, 7, 8):
        top = height - top - rows
    if orientation in (2, 3, 6, 7):
        left = width - left - columns
    return (left, top, columns, rows) if orientation > 4 else (top, left, rows, columns)


def cut(pixels: np.ndarray, box: Box) -> np.ndarray:
    top, left, height, width = box
    return pixels[top : top + height, left : left + width]


def refuse_marked(cell: memoryview) -> None:
    if cell[: len(BAD_ROW_MARK)] == BAD_ROW_MARK:
        raise BadRow(f"in the snapshot's source, {bytes(cell[len(BAD_ROW_MARK) :][:400]).decode(errors='replace')}")


def may_have_16_bits(cell: Cell) -> bool:
    """Rules out the common 8-bit images by their first bytes."""
    if not isinstance(cell, memoryview):
        return isinstance(cell, np.ndarray) and cell.itemsize == 2
    head = bytes(cell[:25])
    return head.endswith(b"\x10") if head.startswith(png.SIGNATURE) else not head.startswith((b"\xff\xd8", b"RIFF"))


class StoredImage:
    """A cell's image, whose upright `height` and `width` are known from its header. Decoding waits for `crop`.

    Both construction and `crop` raise BadRow for an unusable image. Without `fast`, Pillow decodes every file.
    """

    is_turned = False  # whether its EXIF orientation swaps the stored height and width
    is_sound = False  # whether a crop has found no damage in all of a PNG or WebP, so that others may stop early
    upright_jpeg: memoryview | None = None  # its bytes, if they are a grey or colour JPEG that needs no turning
    _pixels: np.ndarray | None = None  # of an image that needs no decoder
    _jpeg_header: jpeg.Header | None = None
    _croppable: png_crops.Png | webp.Still | None = None
    _orientation = 1

    def __init__(self, cell: Cell, *, max_pixels: int, fast: bool, depth: BitDepth | None = None) -> None:
        if isinstance(cell, BadRow):
            raise cell
        self._depth = depth or BitDepth()
        if isinstance(cell, np.ndarray):
            self._pixels = arrays.as_rgb(cell, max_pixels, self._depth)
        elif fast and (header := jpeg.read_header(cell)):
            self._jpeg_header, self._orientation = header, pillow.orientation(header.exif) if header.exif else 1
            size, self.upright_jpeg = (header.height, header.width), cell if self._orientation == 1 else None
        elif fast and (plain := png_crops.plain(cell) or webp.plain(cell)):
            self._croppable, size = plain, (plain.height, plain.width)
        elif (ppm := _PPM.match(cell)) and len(cell) - ppm.end() == 3 * int(ppm[1]) * int(ppm[2]):
            raw = np.frombuffer(cell, np.uint8, offset=ppm.end()).reshape(int(ppm[2]), int(ppm[1]), 3)
            self._pixels = arrays.as_rgb(raw, max_pixels, self._depth)
        elif bytes(cell[:6]).startswith(arrays.MAGICS):
            with bad_if_it_fails(cell, "its bytes are not an array of pixels"):
                self._pixels = arrays.as_rgb(arrays.load(cell, max_pixels), max_pixels, self._depth)
        else:
            refuse_marked(cell)
            with bad_if_it_fails(cell, _UNDECODABLE):
                image = pillow.open_image(cell, max_pixels)
                size, self._orientation = (image.height, image.width), pillow.orientation_of(image, cell)
            if fast:
                self._croppable = png_crops.opened(cell, image) or webp.opened(cell, image)
        if self._pixels is not None:
            self.height, self.width = self._pixels.shape[:2]
            return
        self._data, self.is_turned = cast(memoryview, cell), self._orientation > 4
        self.height, self.width = size[::-1] if self.is_turned else size
        arrays.check_size(self.height, self.width, max_pixels)

    def crop(self, box: Box, *, shrink: int = 1, out: np.ndarray | None = None) -> np.ndarray:
        """Decodes a region of the upright image to uint8 H×W×3.

        `shrink` and `out` are offers, which only the fast JPEG decoder takes up: to decode at 1/`shrink` scale, and to
        write the whole image into `out`.
        """
        if header := self._jpeg_header:
            small, is_upright = shrunk(box, shrink), self._orientation == 1
            rows = (small[0] + small[2]) * shrink if is_upright else header.height
            out = out if is_upright and tuple(box[2:]) == (self.height, self.width) else None
            with suppress(ValueError):  # then Pillow decides, from the whole file, whatever the crop
                return cut(UPRIGHT[self._orientation](jpeg.decode(self._data, header, rows, shrink, out)), small)
        if self._croppable:
            with bad_if_it_fails(self._data, _UNDECODABLE):
                stored = as_stored(box, self._orientation, self.height, self.width)
                if (part := self._croppable.crop(stored, is_sound=self.is_sound)) is not None:
                    self.is_sound = True
                    return UPRIGHT[self._orientation](part)
        if (pixels := self._pixels) is None:
            with bad_if_it_fails(self._data, _UNDECODABLE):
                pixels = pillow.decode(self._data, self.height * self.width, self._depth)
            pixels = UPRIGHT[self._orientation](pixels)
            if pixels.shape[:2] != (self.height, self.width):
                raise BadRow("the image's size is not what its header says")
        return cut(pixels, box)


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
