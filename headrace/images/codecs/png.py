"""Walks a PNG's chunks: checks them, inflates its rows, and finds its EXIF."""

import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
from isal import igzip_lib, isal_zlib
from PIL import PngImagePlugin

from headrace.errors import BadRow

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER_BYTES, _COMPRESSION_AT = 25, 18  # of the whole IHDR chunk, and within it
_OF_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_UNUSED = (b"iCCP", b"zTXt", b"iTXt")  # profiles and text, which Pillow would unpack, and refuse if they are large
_RAW_EXIF = b"Raw profile type exif\0"  # the keyword of the text in which ImageMagick writes EXIF, as hexadecimal
_ZEROS = np.zeros(256, np.uint8)


def _clear_vector_registers() -> None:
    """Call this after a checksum of isal 1.9, which leaves the upper halves of the AVX registers in use.

    Until they are cleared, older vector code in the thread, such as OpenCV's resize, takes up to four times as long.
    NumPy's own AVX loops clear them as they end.
    """
    np.add(_ZEROS, _ZEROS)


def chunks(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yields the kind and all the bytes of each chunk. What follows the last whole one comes last, with no kind."""
    start, kind = len(SIGNATURE), b""
    while kind != b"IEND" and (end := start + 12 + int.from_bytes(data[start : start + 4])) <= len(data):
        kind = bytes(data[start + 4 : start + 8])
        yield kind, data[start:end]
        start = end
    yield b"", data[start:]


def is_intact(chunk: memoryview) -> bool:
    checksum = isal_zlib.crc32(chunk[4:-4])
    _clear_vector_registers()
    return checksum == int.from_bytes(chunk[-4:])


def inflated(stream: bytes, size: int, *, is_all: bool) -> memoryview | None:
    """The first `size` bytes of a zlib stream, or None. If that `is_all` it should have, its checksum is compared."""
    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
    try:
        rows = inflater.decompress(stream, size + 1)
    except igzip_lib.IsalError:  # type: ignore[misc]  # its stub declares an instance
        return None
    finally:
        _clear_vector_registers()
    is_cut_short = len(rows) < size or (is_all and len(rows) == size and not inflater.eof)
    return None if is_cut_short else memoryview(rows)[:size]


def is_well_formed(data: memoryview, row_bytes: int) -> bool:
    """Whether a PNG keeps those rules of its standard that Pillow does not insist on, and has `row_bytes` of rows."""
    (_, header), *others, _ = chunks(data)
    kinds = [kind for kind, _ in others]
    if len(header) != _HEADER_BYTES or header[_COMPRESSION_AT] or b"IEND" not in kinds or b"IDAT" not in kinds:
        return False
    if not all(kind.isalpha() and (kind[:1].islower() or kind in (b"PLTE", b"IDAT", b"IEND")) for kind in kinds):
        return False
    run = takewhile(lambda own: own[0] == b"IDAT", others[kinds.index(b"IDAT") :])
    deflated = b"".join(chunk[8:-4] for _, chunk in run)[2:]  # without zlib's header, so that it ends at the last row
    try:
        return len(igzip_lib.IgzipDecompressor().decompress(deflated, row_bytes)) == row_bytes
    except igzip_lib.IsalError:  # type: ignore[misc]  # its stub declares an instance
        return False


def exif_chunks(data: memoryview) -> list[memoryview]:
    return [chunk for kind, chunk in chunks(data) if kind == b"eXIf" or chunk[8 : 8 + len(_RAW_EXIF)] == _RAW_EXIF]


def checked(data: memoryview) -> bytes:
    """Returns a PNG without its unused chunks. Raises BadRow if its pixels fail a checksum, which Pillow skips."""
    kept = [data[: len(SIGNATURE)]]
    for kind, chunk in chunks(data):
        if kind in _OF_PIXELS and not is_intact(chunk):
            raise BadRow(f"the PNG is damaged: its {kind.decode()} chunk fails its checksum")
        if kind not in _UNUSED:
            kept.append(chunk)
    return b"".join(kept)


def exif_info(data: memoryview) -> dict[str, Any]:
    """What Pillow makes of a PNG's EXIF chunks. By itself, it finds those after the pixels only by decoding them."""
    info: dict[Any, Any] = {}
    for chunk in exif_chunks(data):
        with suppress(Exception):  # broken EXIF is ignored
            stream = PngImagePlugin.PngStream(io.BytesIO(chunk))
            stream.call(*stream.read())
            info |= stream.im_info
    return info
