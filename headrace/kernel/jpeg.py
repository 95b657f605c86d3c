"""Calls the kernel's JPEG functions. `src/jpeg.h` describes their stages, and what they decline."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np
import simplejpeg

from headrace.kernel import library

ENTRY_POINT_BYTES = 8 * 256  # for one image: ENTRY_POINTS in jpeg.h
# A view's filters: OpenCV's bilinear one, and two of Pillow's. The kernel declines an image with NO_FILTER.
NO_FILTER, BILINEAR, ANTIALIASED_BILINEAR, ANTIALIASED_BICUBIC = range(-1, 3)


@dataclass(frozen=True)
class Files:
    """Where some encoded images lie in memory. One with a length of 0 is not for the kernel."""

    addresses: np.ndarray  # uintp
    lengths: np.ndarray  # int64
    entry_points: np.ndarray  # uintp: the address of ENTRY_POINT_BYTES that are kept for each image, or 0
    owner: Any  # what keeps all that memory alive

    @classmethod
    def of(cls, cells: list[Any]) -> "Files":
        """The cells that are memoryviews."""
        addresses, lengths = np.zeros(len(cells), np.uintp), np.zeros(len(cells), np.int64)
        for place, cell in enumerate(cells):
            if isinstance(cell, memoryview):
                addresses[place], lengths[place] = np.frombuffer(cell, np.uint8).ctypes.data, cell.nbytes
        return cls(addresses, lengths, np.zeros_like(addresses), cells)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Files":
        return Files(self.addresses[chosen], self.lengths[chosen], self.entry_points[chosen], self.owner)

    def only(self, mask: np.ndarray) -> "Files":
        """The same images, of which the kernel is to take only those in the mask."""
        return Files(self.addresses, self.lengths * mask, self.entry_points, self.owner)

    def soundness(self, number: int) -> ctypes.c_bool:
        """A lasting note of whether an image has been decoded without fault, if it has entry points to keep that in.

        It takes the place of the first one, which the kernel never uses.
        """
        address = self.entry_points.item(number)
        return ctypes.c_bool.from_address(address) if address else ctypes.c_bool()


def read_sizes(files: Files) -> np.ndarray:
    """Returns each image's height and width, N×2, with zeros where the kernel declines its header."""
    sizes = np.empty((len(files.lengths), 2), np.int64)
    library.call("read_sizes", len(sizes), files.addresses, files.lengths, sizes)
    return sizes


def render(files: Files, views: np.ndarray, *outs: np.ndarray, places: np.ndarray | None = None) -> np.ndarray:
    """Writes a view of each image into each of `outs`, from one decode. Returns a mask of those it did not decline.

    `outs` are uint8 arrays of H×W×3 pixels, in which the images take the `places`, or else the first ones.
    `views` has a row for each image, with 11 numbers for each of `outs`: the source region (top, left, height, width)
    at the scale of decoding, that scale's divisor, the size to which the region is resized, the top and left of the
    window that is kept, whether to flip it, and the filter.
    """
    count = len(files.lengths)
    places = np.arange(count) if places is None else places
    assert (views.shape, places.shape, places.dtype) == ((count, 11 * len(outs)), (count,), np.int64)
    assert all((out.dtype, out.shape[3], out.flags.c_contiguous) == (np.uint8, 3, True) for out in outs)
    assert not count or 0 <= places.min() <= places.max() < min(map(len, outs))
    targets = np.array([(*out.shape[1:3], out.ctypes.data) for out in outs], np.int64)
    done, views = np.empty(count, bool), np.ascontiguousarray(views, np.int32)
    addresses, lengths, entry_points = files.addresses, files.lengths, files.entry_points
    library.call("render", count, addresses, lengths, entry_points, views, len(outs), targets, places, done)
    return done


def decode_region(file: Files, region: Sequence[int], shrink: int) -> np.ndarray | None:
    """Decodes a region of one image at 1/`shrink` scale, in which the region is given. Returns None if it declines."""
    _, _, height, width = region
    out = np.empty((1, height, width, 3), np.uint8)
    return out[0] if render(file, np.array([[*region, shrink, height, width, 0, 0, 0, BILINEAR]]), out)[0] else None


@cache
def resizes_as_opencv() -> bool:
    """Whether this machine's OpenCV rounds a bilinear resize as the kernel does. Some builds use a vendor's code."""
    noise = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    file = Files.of([memoryview(simplejpeg.encode_jpeg(noise))])
    if (pixels := decode_region(file, [0, 0, 64, 96], 1)) is None:
        return False
    for height, width in [(32, 48), (128, 192), (64, 80), (47, 61), (224, 224), (90, 33), (16, 24), (9, 14)]:
        out = np.zeros((1, height, width, 3), np.uint8)
        render(file, np.array([[0, 0, 64, 96, 1, height, width, 0, 0, 0, BILINEAR]]), out)
        if not np.array_equal(out[0], cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)):
            return False
    return True
