"""Finds the samples in a WAV file. The common kinds need no decoder, and are read where they lie."""

import re
import struct
from typing import NamedTuple

import numpy as np

from headrace.errors import BadRow

MP3 = 0x55  # the code of a format
_TYPES = {(1, 16): "<i2", (3, 32): "<f4"}  # by the codes of integers and of floats, and their bits
_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes to a pipe states this much data, or more
_MOST_CHUNKS = 64
_NO_SAMPLES = re.compile(rb"ID3|TAG|APETAGEX|\0*\Z")
_NAME = re.compile(rb"(?!RIFF)[ -~]{4}")  # of a chunk


class Data(NamedTuple):
    code: int
    rate: int
    body: memoryview
    values: np.ndarray | None  # T×channels, if they are 16-bit integers or 32-bit floats


def data_of(content: memoryview) -> Data | None:
    """The sound in a WAV file, or None for any other file.

    Raises BadRow if there is less or far more than the header states. libsndfile would take both for a shorter sound.
    """
    if content[:4] not in (b"RIFF", b"RF64", b"RIFX"):
        return None
    start, layout, long_size, order = 12, None, None, ">" if content[:4] == b"RIFX" else "<"
    for _ in range(_MOST_CHUNKS):
        if start + 8 > len(content):
            break
        name, size = struct.unpack_from(f"{order}4sI", content, start)
        body = content[start + 8 : start + 8 + size]
        if name == b"ds64" and len(body) >= 16:
            long_size = struct.unpack_from("<Q", body, 8)[0]
        elif name == b"fmt " and len(body) >= 16:
            layout = struct.unpack_from(f"{order}HHIIHH", body)
        elif name == b"data" and layout:
            code, channels, rate, _, block_bytes, bits = layout
            body = _body(content, start + 8, long_size or (size if size < _UNKNOWN_SIZE else None), order)
            if (code, bits) not in _TYPES or order == ">" or not 0 < block_bytes == channels * bits // 8:
                return Data(code, rate, body, None)
            values = np.frombuffer(body, _TYPES[code, bits], len(body) // block_bytes * channels)
            return Data(code, rate, body, values.reshape(-1, channels))
        start += 8 + size + size % 2
    return None


def _body(content: memoryview, start: int, size: int | None, order: str) -> memoryview:
    if size is None:
        return content[start:]
    if size > len(content):  # some programs count the header as data, so a little may be missing
        raise BadRow("its sound is cut short")
    rest = content[start + size + size % 2 :]
    if len(rest) < max(size, 8) or _NO_SAMPLES.match(rest):
        return content[start : start + size]
    if _NAME.match(rest) and struct.unpack_from(f"{order}I", rest, 4)[0] <= len(rest):
        return content[start : start + size]
    if size:
        raise BadRow("its sound goes on far beyond the length in its header, as when a recording was not closed")
    return rest
