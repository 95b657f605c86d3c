"""Turns arrays of pixels, and the `.npy` and `.npz` files that hold them, into 8-bit RGB."""

import io
import math
import zipfile
from typing import IO

import cv2
import numpy as np
from numpy.lib import format as npy
from PIL import Image

from headrace.errors import BadRow
from headrace.images.codecs.depth import BitDepth

MAGICS = (b"\x93NUMPY", b"PK\x03\x04")
_CHANNEL_COUNTS = (1, 3, 4)


def check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise BadRow(f"the image has {width}×{height} pixels, more than data.max_pixels={max_pixels}")


def _check_image(shape: tuple[int, ...], dtype: np.dtype, max_pixels: int) -> bool:
    """Raises BadRow unless such an array is an image within the limit. Returns whether its channels come first."""
    channels_first = len(shape) == 3 and shape[2] not in _CHANNEL_COUNTS and shape[0] in _CHANNEL_COUNTS
    as_read = (*shape[1:], shape[0]) if channels_first else (*shape, 1) if len(shape) == 2 else shape
    if len(as_read) != 3 or as_read[2] not in _CHANNEL_COUNTS or min(as_read) < 1 or dtype.kind not in "uif":
        raise BadRow(f"an array of {dtype} and shape {as_read} is not an image")
    check_size(as_read[0], as_read[1], max_pixels)
    return channels_first


def load(data: memoryview, max_pixels: int) -> np.ndarray:
    """Loads an `.npy` or a one-array `.npz`, as Petastorm's codecs write them, once its header has passed."""
    file: IO[bytes] = io.BytesIO(data)
    size = len(data)
    if data[:2] == b"PK":
        archive = zipfile.ZipFile(file)
        (member,) = archive.infolist()
        file, size = archive.open(member), member.file_size
    read_header = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    _check_image(shape, dtype, max_pixels)
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError("it is cut short")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def as_rgb(pixels: np.ndarray, max_pixels: int, depth: BitDepth) -> np.ndarray:
    """Converts grey, RGB or RGBA pixels, with channels last or first, to uint8 H×W×3. Floats must be in 0 to 1."""
    channels_first = _check_image(pixels.shape, pixels.dtype, max_pixels)
    pixels = pixels.transpose(1, 2, 0) if channels_first else np.atleast_3d(pixels)
    is_uint16 = (pixels.dtype.kind, pixels.dtype.itemsize) == ("u", 2)  # of either byte order
    if is_uint16 or (pixels.dtype == np.int16 and depth.bits < 16 and pixels.min() >= 0):
        pixels = depth.reduced(pixels)
    elif pixels.dtype == np.int8:  # Spark has no unsigned byte
        pixels = pixels.view(np.uint8)
    elif pixels.dtype != np.uint8:
        white = 1 if pixels.dtype.kind == "f" else 255
        if not (pixels.min() >= 0 and pixels.max() <= white):
            hint = "; if none is negative, set data.image_bits" if pixels.dtype == np.int16 else ""
            raise BadRow(f"its {pixels.dtype} pixels are outside 0 to {white}{hint}")
        pixels = np.rint(pixels * (255 / white))
    pixels = np.ascontiguousarray(pixels, np.uint8)
    if pixels.shape[2] == 4:
        return over_white(Image.fromarray(pixels))
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.shape[2] == 1 else pixels


def over_white(image: Image.Image) -> np.ndarray:
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))
