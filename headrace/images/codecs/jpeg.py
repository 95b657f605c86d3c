"""For a JPEG that the kernel does not take: reads its header, and has libjpeg-turbo decode down to a crop's bottom."""

from typing import NamedTuple

import numpy as np
import simplejpeg

# Marker codes: the byte after 0xFF. The first two begin a frame header.
_SEQUENTIAL, _PROGRESSIVE, _EXIF, _SCAN = (0xC0, 0xC1), 0xC2, 0xE1, 0xDA
# Smooth upsampling of colour looks at the next row, so decoding stops a little below the crop.
_MARGIN_ROWS = 4


class Header(NamedTuple):
    """What decoding needs from a JPEG's header. The size is as stored, before any EXIF orientation."""

    height: int
    width: int
    height_offset: int  # where the frame header stores the height; 0 if decoding cannot stop early
    exif: bytes | None


def read_header(data: memoryview) -> Header | None:
    """Parses the header of an 8-bit grey or colour JPEG that ends with its end marker. Returns None for all else.

    A file cut short therefore never takes the partial decode, which might stop before the cut.
    """
    if data[:2] != b"\xff\xd8" or data[-2:] != b"\xff\xd9":
        return None
    offset, exif, frame = 2, None, 0
    try:
        while data[offset] == 0xFF:
            marker, length = data[offset + 1], data[offset + 2] << 8 | data[offset + 3]
            if marker == _SCAN and data[offset + 4]:
                break
            if marker in _SEQUENTIAL or marker == _PROGRESSIVE:
                frame = offset
            elif marker == _EXIF and exif is None and data[offset + 4 : offset + 8] == b"Exif":
                exif = data[offset + 4 : offset + 2 + length].tobytes()
            offset += 2 + length
        else:
            return None
    except IndexError:
        return None
    # From its marker, a frame header has: bits per value at +4, height at +5, width at +7, number of components at +9.
    if not frame or data[frame + 4] != 8 or data[frame + 9] not in (1, 3):
        return None
    height, width = data[frame + 5] << 8 | data[frame + 6], data[frame + 7] << 8 | data[frame + 8]
    # Decoding can stop early only if the first scan is sequential and holds every component.
    can_stop_early = data[frame + 1] != _PROGRESSIVE and data[offset + 4] == data[frame + 9]
    return Header(height, width, frame + 5 if can_stop_early else 0, exif) if height and width else None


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
