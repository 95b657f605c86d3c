"""Finds the samples in a WAV file. The common kinds need no decoder, and are read where they lie."""

import struct
from typing import NamedTuple

import numpy as np

from headrace.errors import BadRow

_INTEGERS, _FLOATS = 1, 3  # the codes of two formats
_TYPES = {(_INTEGERS, 16): "<i2", (_FLOATS, 32): "<f4"}
_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes to a pipe states this much data, or more
_MOST_CHUNKS = 64


class Samples(NamedTuple):
    rate: int
    values: np.ndarray  # T×channels


def plain_samples(content: memoryview) -> Samples | None:
    """The samples of a WAV file of 16-bit integers or 32-bit floats, or None for any other file.

    Raises BadRow for any WAV file that is cut short, which libsndfile would take for a shorter sound.
    """
    if content[:4] != b"RIFF":
        return None
    start, layout = 12, None
    for _ in range(_MOST_CHUNKS):
        if start + 8 > len(content):
            break
        name, size = struct.unpack_from("<4sI", content, start)
        body = content[start + 8 : start + 8 + size]
        if name == b"fmt " and len(body) >= 16:
            layout = struct.unpack_from("<HHIIHH", body)
        elif name == b"data" and layout:
            code, channels, rate, _, block_bytes, bits = layout
            # Some programs count the header as data, so a little may be missing.
            if len(body) + start + 8 < size < _UNKNOWN_SIZE:
                raise BadRow("its sound is cut short")
            if (code, bits) not in _TYPES or not size or not 0 < block_bytes == channels * bits // 8:
                break
            values = np.frombuffer(body, _TYPES[code, bits], len(body) // block_bytes * channels)
            return Samples(rate, values.reshape(-1, channels))
        start += 8 + size + size % 2
    return None
