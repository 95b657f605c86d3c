"""Finds how Ogg, AIFF and SPHERE files end. libsndfile takes one that is cut short for a shorter one."""

import re
import struct

_MOST_PAGE_BYTES = 2**16  # of Ogg
_PAGE, _PAGE_HEAD_BYTES = b"OggS\0", 27
_MOST_VORBIS_BLOCK = 8192  # samples
_UNKNOWN_SIZE = 0x7F000000  # SoX states this much in an AIFF file that it writes to a pipe


def is_cut_short(content: memoryview, kind: str, length: int) -> bool:
    """`kind` and `length` are the format and the number of samples that libsndfile has found."""
    if kind == "AIFF":
        return len(content) < struct.unpack_from(">I", content, 4)[0] < _UNKNOWN_SIZE
    if kind == "NIST":
        stated = re.search(rb"sample_count -i (\d{1,18})", content[:1024])
        channels = re.search(rb"channel_count -i (\d{1,4})", content[:1024])
        # Some corpora count the samples of both channels.
        return bool(stated and length < int(stated[1]) != length * int(channels[1] if channels else 1))
    if kind == "OGG":
        tail = bytes(content[-_MOST_PAGE_BYTES:])
        page = tail[max(0, tail.rfind(_PAGE)) :]
        if len(page) < _PAGE_HEAD_BYTES:
            return True
        body_start = _PAGE_HEAD_BYTES + page[_PAGE_HEAD_BYTES - 1]
        return len(page) < body_start + sum(page[_PAGE_HEAD_BYTES:body_start])
    return False


def last_safe_seek(vorbis: memoryview) -> int:
    """A sample before the last page of an Ogg file. libsndfile 1.2.2 lands in the wrong place if it seeks into that."""
    tail = bytes(vorbis[-2 * _MOST_PAGE_BYTES :])
    before_last = tail.rfind(_PAGE, 0, max(0, tail.rfind(_PAGE)))
    if not 0 <= before_last <= len(tail) - 14:
        return 0
    return max(0, struct.unpack_from("<q", tail, before_last + 6)[0] - _MOST_VORBIS_BLOCK)
