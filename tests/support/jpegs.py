"""Makes seeded JPEGs of every kind that the kernel takes, damages them, and draws views of them."""

import re
import struct
from unittest import mock

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from headrace.errors import BadRow
from headrace.images.codecs.decode import StoredImage
from headrace.kernel import jpeg, resampling
from tests.support.tables import encode, pixels


def random_content(rng, height, width):
    """Noise, smooth colours, flat colour or hard black and white: long blocks, short ones and extreme values."""
    noise = rng.integers(0, 256, (height, width, 3), np.uint8)
    kind = rng.integers(5)
    if kind == 0:
        return noise
    if kind == 1:
        return np.where(noise > 127, 255, 0).astype(np.uint8)
    smooth = cv2.resize(noise[: 1 + height // 12, : 1 + width // 12], (width, height), interpolation=cv2.INTER_CUBIC)
    return [smooth, smooth // 2 + noise // 16, np.full_like(noise, noise[0, 0])][kind - 2]


def random_jpeg(rng, longest=200):
    height, width = rng.integers(1, rng.choice([20, longest]), 2)
    image = random_content(rng, height, width)
    options = {"quality": int(rng.choice([1, 10, 50, 75, 90, 96, 100])), "subsampling": int(rng.integers(3))}
    options["optimize"] = bool(rng.integers(2)) and options["quality"] < 96  # Pillow's buffer is too small otherwise
    if rng.random() < 0.3:
        options["restart_marker_blocks"] = int(rng.integers(1, 12))
    options["progressive"] = rng.random() < 0.35
    if rng.random() < 0.35:
        options["exif"] = exif(int(rng.integers(1, 9)))
    with mock.patch("PIL.ImageFile.MAXBLOCK", 2**22):  # to optimise its tables, Pillow needs room for the whole file
        return encode(image[..., 0].copy() if rng.random() < 0.15 else image, **options)


def damaged(rng, data):
    """Flips, overwrites, inserts or removes a few bytes, in a header or in a scan."""
    scans = [found.start() + 4 for found in re.finditer(b"\xff\xda", data)]
    place = int(rng.integers(2, scans[0] + 10) if rng.random() < 0.4 else rng.integers(scans[0], len(data) - 2))
    if len(scans) > 1 and rng.random() < 0.3:  # a later scan's header, or the table before it
        place = int(rng.choice(scans[1:]) + rng.integers(-20, 7))
    place = min(place, len(data) - 3)
    patches = [
        bytes([data[place] ^ 1 << rng.integers(8)]),
        rng.bytes(rng.integers(1, 6)),
        *(b"", b"\0\0\0", b"\xff\x00\xff\x00", b"\xff\xd3", b"\xff\xc0", b"\xff\x02", b"\xff\xff", b"\xff\xd9"),
    ]
    patch = patches[rng.integers(2) if rng.random() < 0.7 else rng.integers(len(patches))]
    removed = len(patch) if rng.random() < 0.8 else rng.integers(20)
    return data[:place] + patch + data[min(place + removed, len(data) - 2) :]


def random_view(rng, height, width):
    """The kernel's eleven integers, the source region at full scale, and the size of the output."""
    shrink = int(rng.choice([factor for factor in (1, 1, 2, 4, 8) if factor <= min(height, width)]))
    extent = rng.integers(shrink, [height + 1, width + 1])
    corner = rng.integers(0, [height, width] - extent + 1)
    first, end = (corner + shrink // 2) // shrink, (corner + extent + shrink // 2) // shrink
    resized = [end - first, np.maximum((end - first) // 2, 1), rng.integers(1, 100, 2)][min(rng.integers(5), 2)]
    size = resized if rng.random() < 0.6 else rng.integers(1, resized + 1)
    view = [*first, *(end - first), shrink, *resized, *rng.integers(0, resized - size + 1), rng.integers(2)]
    view.append(max(jpeg.BILINEAR, rng.integers(-1, 3)))
    return [int(number) for number in view], (*corner.tolist(), *extent.tolist()), tuple(size.tolist())


def released_view(data, view, box, size):
    """What libjpeg-turbo, Pillow and OpenCV make of a view without the kernel, or None for a bad row."""
    shrink, resized_height, resized_width, top, left, flip, kind = view[4:]
    try:
        crop = StoredImage(memoryview(data), max_pixels=10**7, fast=True).crop(box, shrink=shrink)
    except BadRow:
        return None
    if kind == jpeg.BILINEAR:
        resized = cv2.resize(crop, (resized_width, resized_height))
    else:
        pillows = Image.Resampling.BICUBIC if kind == jpeg.ANTIALIASED_BICUBIC else Image.Resampling.BILINEAR
        resized = resampling.by_pillow(crop, (resized_height, resized_width), pillows)
    kept = resized[top : top + size[0], left : left + size[1]]
    return kept[:, ::-1] if flip else kept


def with_segment(data, marker, content):
    """The JPEG with one more marker segment, straight after its start."""
    return data[:2] + bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content + data[2:]


def subsampled(image, subsampling):
    return simplejpeg.encode_jpeg(image, colorsubsampling=subsampling)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


PLAIN, PROGRESSIVE = encode(pixels(0)), encode(pixels(0), progressive=True)
# Two entries: a text that lies outside the data, at which Pillow stops, and orientation 6.
_HIDDEN_TURN = b"Exif\0\0MM\0*" + struct.pack(">IH HHII HHIHH I", 8, 2, 0x010F, 2, 50, 900, 0x0112, 3, 1, 6, 0, 0)
# A file of each kind, and whether the kernel takes it.
KINDS = {
    "plain": (PLAIN, True),
    "upright": (encode(pixels(0), exif=exif(1)), True),
    "a profile in two parts": (encode(pixels(0), icc_profile=bytes(70_000)), True),
    "a comment": (encode(pixels(0), comment="hello"), True),
    "Adobe's YCbCr": (with_segment(PLAIN, 0xEE, b"Adobe\0d\0\0\0\0\1"), True),
    "turned": (encode(pixels(0), exif=exif(6)), True),
    "two images": (PLAIN + encode(pixels(1)), True),
    "half a profile": (with_segment(PLAIN, 0xE2, b"ICC_PROFILE\0\1\2data"), False),
    "progressive": (PROGRESSIVE, True),
    "without its last scan": (PROGRESSIVE[: PROGRESSIVE.rindex(b"\xff\xc4")] + b"\xff\xd9", False),
    "turned by broken EXIF": (with_segment(PLAIN, 0xE1, _HIDDEN_TURN), False),
    "turned by the first of two EXIFs": (with_segment(encode(pixels(0), exif=exif(3)), 0xE1, exif(8).tobytes()), True),
    "RGB": (encode(pixels(0), keep_rgb=True), False),
    "CMYK": (encode(Image.fromarray(pixels(0)).convert("CMYK")), False),
    "4:4:0": (subsampled(pixels(0), "440"), False),
    "4:1:1": (subsampled(pixels(0), "411"), False),
    "cut short": (PLAIN[:-40], False),
    "a PNG": (encode(pixels(0), "PNG"), False),
    "empty": (b"", False),
}


def without_segments(jpeg, marker):
    """Leaves out all of one kind before the first scan."""
    kept, offset = jpeg[:2], 2
    while jpeg[offset + 1] != 0xDA:
        end = offset + 2 + int.from_bytes(jpeg[offset + 2 : offset + 4])
        kept, offset = kept + (b"" if jpeg[offset + 1] == marker else jpeg[offset:end]), end
    return kept + jpeg[offset:]


def with_short_scan(data):
    """The first two thirds of a JPEG, closed with an end marker."""
    return data[: len(data) * 2 // 3] + b"\xff\xd9"


def with_stray_marker(data):
    """A restart marker two thirds of the way through."""
    place = len(data) * 2 // 3
    return data[:place] + b"\xff\xd3" + data[place:]
