"""For a JPEG that the kernel does not take: reads its header, and has libjpeg-turbo decode down to a crop's bottom."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg

# Marker codes: the byte after 0xFF. The first two begin a frame header.
_SEQUENTIAL, _PROGRESSIVE, _EXIF, _SCAN = (0xC0, 0xC1), 0xC2, 0xE1, 0xDA
_HUFFMAN, _QUANTISATION = 0xC4, 0xDB
_USUAL_SAMPLINGS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")  # grey, 4:4:4, 4:2:2 and 4:2:0
# Smooth upsampling of colour looks at the next row, so decoding stops a little below the crop.
_MARGIN_ROWS = 4


class Header(NamedTuple):
    """What decoding needs from a JPEG's header. The size is as stored, before any EXIF orientation."""

    height: int
    width: int
    height_offset: int  # where the frame header stores the height; 0 if decoding cannot stop early
    exif: bytes | None


def _segments(data: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """Each segment's marker, offset and content, up to and with the first scan's header, if it gets so far."""
    offset, marker = 2, 0
    while marker != _SCAN and offset + 4 < len(data) and data[offset] == 0xFF:
        marker, end = data[offset + 1], offset + 2 + (data[offset + 2] << 8 | data[offset + 3])
        yield marker, offset, data[offset + 4 : end]
        offset = end


def read_header(data: memoryview) -> Header | None:
    """Parses the header of an 8-bit grey or colour JPEG that ends with its end marker. Returns None for all else.

    A file cut short therefore never takes the partial decode, which might stop before the cut.
    """
    if data[:2] != b"\xff\xd8" or data[-2:] != b"\xff\xd9":
        return None
    exif, frame, scan_components = None, 0, 0
    for marker, offset, content in _segments(data):
        if marker == _SCAN:
            scan_components = data[offset + 4]
        elif (marker in _SEQUENTIAL or marker == _PROGRESSIVE) and len(content) > 5:
            frame = offset
        elif marker == _EXIF and exif is None and content[:4] == b"Exif":
            exif = content.tobytes()
    # From its marker, a frame header has: bits per value at +4, height at +5, width at +7, number of components at +9.
    if not (frame and scan_components) or data[frame + 4] != 8 or data[frame + 9] not in (1, 3):
        return None
    height, width = data[frame + 5] << 8 | data[frame + 6], data[frame + 7] << 8 | data[frame + 8]
    # Decoding can stop early only if the first scan is sequential and holds every component.
    can_stop_early = data[frame + 1] != _PROGRESSIVE and scan_components == data[frame + 9]
    return Header(height, width, frame + 5 if can_stop_early else 0, exif) if height and width else None


def is_ordinary(data: memoryview) -> bool:
    """Whether other decoders read a JPEG as libjpeg does, as far as its header shows.

    nvJPEG gives wrong pixels for one that is stored as RGB, has 16-bit tables or is grey and subsampled, and fails on
    one that leaves out its Huffman tables.
    """
    try:
        colours = simplejpeg.decode_jpeg_header(data)[2]
    except ValueError:
        return False

    def joined(*markers: int) -> bytes:
        return b"".join(content for marker, _, content in _segments(data) if marker in markers)

    tables, samplings = joined(_QUANTISATION), joined(*_SEQUENTIAL, _PROGRESSIVE)[7::3]
    has_usual_tables = bool(tables and joined(_HUFFMAN)) and max(tables[::65]) < 0x10  # 8 bits for each value
    return colours in ("YCbCr", "Gray") and has_usual_tables and samplings in _USUAL_SAMPLINGS


def decodes_without_warning(data: memoryview) -> bool:
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)  # which is the least work
    except ValueError:
        return False
    return True


def decode(data: memoryview, header: Header, rows: int, shrink: int, out: np.ndarray | None) -> np.ndarray:
    """Decodes at least the top `rows` rows of the full-size image to RGB, at 1/`shrink` scale (1, 2, 4 or 8).

    `out` is used only at full scale. Raises ValueError if decoding fails.
    """
    height = header.height
    if header.height_offset and rows + _MARGIN_ROWS * shrink < height:
        # libjpeg stops at the declared height, so a copy that declares less is decoded only that far.
        height = rows + _MARGIN_ROWS * shrink
        data = memoryview(bytearray(data))
        data[header.height_offset : header.height_offset + 2] = height.to_bytes(2)
    try:
        if shrink == 1:
            return simplejpeg.decode_jpeg(data, buffer=out, strict=False)
        min_height, min_width = -(-height // shrink), -(-header.width // shrink)
        return simplejpeg.decode_jpeg(data, strict=False, min_height=min_height, min_width=min_width)
    except ValueError as error:
        if "memory" in str(error).lower():  # Pillow might succeed, with other pixels
            raise MemoryError from None
        raise
