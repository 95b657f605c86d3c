"""Decodes a crop of a still WebP, by calling the libwebp that Pillow has loaded.

Pillow offers no crop, and copies the whole image four times on its way out of that library.
"""

import ctypes
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image

from headrace.images.codecs import arrays

_ABI_VERSION = 0x0200  # libwebp refuses the structures below if its major version is another
_RGB, _RGBA = 0, 1
_MARGIN = 2  # colour has half the resolution, and is interpolated from the neighbours that lie within the crop
_FIRST_CHUNK, _ALPHA_FLAG, _ANIMATION_FLAG = 12, 0x10, 0x02
_EXTENDED = re.compile(rb"VP8X(ICCP)?(ALPHVP8 |VP8 |VP8L)(EXIF|XMP )*")  # the kinds of a still image's chunks


def _ints(names: str) -> list[tuple[str, type[ctypes.c_int]]]:
    return [(name, ctypes.c_int) for name in names.split()]


class _Config(ctypes.Structure):
    """`WebPDecoderConfig` of libwebp's decode.h, with its three parts written out."""

    _fields_ = (
        *_ints("width height has_alpha has_animation"),  # WebPBitstreamFeatures
        ("_other_features", ctypes.c_int * 6),
        *_ints("colorspace _out_width _out_height is_external_memory"),  # WebPDecBuffer
        ("pixels", ctypes.c_void_p),
        ("stride", ctypes.c_int),
        ("size", ctypes.c_size_t),
        ("_for_yuv", ctypes.c_size_t * 5),
        ("_yuv_strides_and_padding", ctypes.c_int * 8),
        ("_private_memory", ctypes.c_void_p),
        *_ints("_bypass_filtering _no_fancy_upsampling"),  # WebPDecoderOptions
        *_ints("use_cropping crop_left crop_top crop_width crop_height"),
        ("_other_options", ctypes.c_int * 12),
    )


@cache
def _libwebp() -> ctypes.CDLL | None:
    """Returns None if this build of Pillow has no libwebp, or hides it."""
    try:
        from PIL import _webp

        library = ctypes.CDLL(str(_webp.__file__))  # a look-up also searches the libraries that it links to
        library.WebPDecode.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(_Config)
        library.WebPGetFeaturesInternal.argtypes = *library.WebPDecode.argtypes, ctypes.c_int
        return library if library.WebPInitDecoderConfigInternal(ctypes.byref(_Config()), _ABI_VERSION) else None
    except (ImportError, OSError, AttributeError):
        return None


def _address(data: memoryview) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data


@dataclass(frozen=True)
class Still:
    """The one frame of a WebP."""

    frame: memoryview  # its chunks. Any after them would be read as more of its data, and hide damage
    height: int
    width: int
    has_alpha: bool

    def crop(self, box: Sequence[int], *, is_sound: bool) -> np.ndarray | None:
        """Decodes a region to RGB. Returns None if that fails.

        WebP has no checksum, so damage shows only in decoding. That goes on to the last row unless the file `is_sound`.
        """
        top, left, height, width = box
        first_row, first_column = max(top - _MARGIN, 0) & ~1, max(left - _MARGIN, 0) & ~1
        if self.has_alpha:  # libwebp 1.6 gets a filtered alpha plane wrong unless it starts at the top
            first_row = 0
        bottom = min(top + height + _MARGIN, self.height) if is_sound else self.height
        right = min(left + width + _MARGIN, self.width)
        out = np.empty((bottom - first_row, right - first_column, 4 if self.has_alpha else 3), np.uint8)
        config = _Config(colorspace=_RGBA if self.has_alpha else _RGB, is_external_memory=True, use_cropping=True)
        config.pixels, config.stride, config.size = out.ctypes.data, out.strides[0], out.nbytes
        config.crop_top, config.crop_left, config.crop_height, config.crop_width = (
            first_row,
            first_column,
            *out.shape[:2],
        )
        if not (library := _libwebp()) or library.WebPDecode(_address(self.frame), len(self.frame), config):
            return None
        pixels = out[top - first_row :][:height, left - first_column :][:, :width]
        return arrays.over_white(Image.fromarray(pixels)) if self.has_alpha else pixels


def _chunk_starts(data: memoryview) -> list[int]:
    """Where each chunk starts, and then the file's end. It is empty unless the chunks fill a WebP exactly."""
    if data[:4] != b"RIFF" or data[8:12] != b"WEBP" or int.from_bytes(data[4:8], "little") != len(data) - 8:
        return []
    starts = [_FIRST_CHUNK]
    while (start := starts[-1]) < len(data):
        length = int.from_bytes(data[start + 4 : start + 8], "little")
        starts.append(start + 8 + length + length % 2)
    return starts if starts[-1] == len(data) else []


def _features(data: memoryview) -> _Config | None:
    library, config = _libwebp(), _Config()
    fails = not library or library.WebPGetFeaturesInternal(_address(data), len(data), config, _ABI_VERSION)
    return None if fails else config


def plain(data: memoryview) -> Still | None:
    """Reads a WebP that holds nothing but its pixels. Returns None for anything else."""
    if data[_FIRST_CHUNK : _FIRST_CHUNK + 4] not in (b"VP8 ", b"VP8L") or len(_chunk_starts(data)) != 2:
        return None
    found = _features(data)
    return Still(data[_FIRST_CHUNK:], found.height, found.width, bool(found.has_alpha)) if found else None


def opened(data: memoryview, image: Image.Image) -> Still | None:
    """Reads a WebP with a profile, EXIF or an alpha chunk, which Pillow has opened as `image`. Or else returns None."""
    starts = _chunk_starts(data)
    kinds = _EXTENDED.fullmatch(b"".join(data[start : start + 4] for start in starts[:-1]))
    if not kinds or (flags := data[_FIRST_CHUNK + 8]) & _ANIMATION_FLAG:
        return None
    if kinds[2].startswith(b"ALPH") and not flags & _ALPHA_FLAG:  # Pillow would leave that chunk out
        return None
    frame = data[starts[kinds.start(2) // 4] : starts[kinds.end(2) // 4]]
    if not (found := _features(frame)) or (found.width, found.height) != image.size:
        return None
    return Still(frame, image.height, image.width, image.mode == "RGBA")
