"""Lists the frames of an MP3 file, and cuts out those that some samples need.

libsndfile 1.2.2 cannot be given the whole file. It ends where the header says, or where it guesses from the first
frame's size, and after a seek it lacks the bits that a frame borrows from those before it.
"""

import re
import struct
from array import array
from functools import cache
from itertools import product
from typing import NamedTuple

from headrace.errors import BadRow

_RATES = {3: (44_100, 48_000, 32_000), 2: (22_050, 24_000, 16_000), 0: (11_025, 12_000, 8000)}  # by a version's code
_KILOBITS = {
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),  # by the layer, in MPEG-1
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_LOW_RATE_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_SYNC = re.compile(rb"\xff(?=[\xe2-\xfd])")
_HEADER = struct.Struct(">I")
_LAYOUT_BITS = 0xFFFEFEC0  # of a header: those that decide a frame's format and size
_DECODER_DELAY = 529  # samples
_MOST_BORROWED_BYTES = 511
_OVERLAPPING_FRAMES = 2  # before a frame, whose samples reach into it
_MOST_FRAMES = 2**22  # which last over a day


class _Format(NamedTuple):
    rate: int
    frame_length: int  # in samples
    head_bytes: int  # of a frame's header and side information
    silence: bytes  # the smallest frame


@cache
def _layouts() -> dict[int, tuple[int, _Format]]:
    """The bytes and the format of a frame, by the `_LAYOUT_BITS` of its header. MP2 is layer 2."""
    layouts = {}
    for version, layer, rate_code, mode in product(_RATES, _KILOBITS, range(3), range(4)):
        rate, is_mono = _RATES[version][rate_code], mode == 3
        length = 576 if layer == 3 and version != 3 else 1152
        sizes = [length * 125 * own // rate for own in (_KILOBITS[layer] if version == 3 else _LOW_RATE_KILOBITS)]
        common = 0xFFE00000 | version << 19 | 4 - layer << 17 | rate_code << 10
        silence = _HEADER.pack(common | 0x11000 | 0xC0 * is_mono).ljust(sizes[0], b"\0")
        own = _Format(rate, length, 4 + ((32, 17) if version == 3 else (17, 9))[is_mono], silence)
        for (code, size), padding in product(enumerate(sizes, 1), (0, 1)):
            layouts[common | code << 12 | padding << 9 | mode << 6] = size + padding, own
    return layouts


def _layout_at(content: memoryview, start: int) -> tuple[int, _Format] | None:
    return _layouts().get(_HEADER.unpack_from(content, start)[0] & _LAYOUT_BITS) if start + 4 <= len(content) else None


def after_tags(content: memoryview, start: int = 0) -> int:
    """Skips any ID3 tags. A picture in one may look like frames."""
    while content[start : start + 3] == b"ID3":
        start += 10 + sum(byte << 7 * place for place, byte in enumerate(content[start + 9 : start + 5 : -1]))
    return start


def _next_run(content: memoryview, start: int) -> tuple[int, _Format] | None:
    """Where frames begin again. Other bytes may look like one by chance, but hardly like three in a row."""
    for match in _SYNC.finditer(content, after_tags(content, start)):
        end = match.start()
        formats: list[_Format] = []
        while len(formats) < 3 and (layout := _layout_at(content, end)):
            end += layout[0]
            formats.append(layout[1])
        if len(set(formats)) == 1 and (len(formats) == 3 or end == len(content)):
            return match.start(), formats[0]
    return None


class Mp3:
    """A file's `length` samples at `rate`, without those that its encoder has added at either end."""

    def __init__(self, content: memoryview) -> None:
        if not (run := _next_run(content, 0)):
            raise BadRow("its sound cannot be decoded (it has no MP3 frames)")
        self._content, self._format, self.rate = content, run[1], run[1].rate
        self._starts, self._ends = array("q"), array("q")
        while run:
            if run[1] != self._format:
                raise BadRow("its sound changes its rate or its channels midway")
            run = _next_run(content, self._list_frames(run[0]))
        stated, self._delay, padding = self._take_summary()
        if stated > len(self._starts) + 1:  # some encoders count the summary too
            raise BadRow("its sound is damaged or cut short")
        is_joined = len(self._starts) > stated  # as by `cat`. The summary is then that of the first part
        self.length = len(self._starts) * self._format.frame_length - self._delay - (0 if is_joined else padding)

    def _list_frames(self, start: int) -> int:
        """Adds the whole frames that follow each other from `start`, and returns a place after them."""
        content, layouts, own, starts, ends = self._content, _layouts(), self._format, self._starts, self._ends
        header_at, size = _HEADER.unpack_from, len(content)
        for _ in range(_MOST_FRAMES - len(starts)):
            layout = layouts.get(header_at(content, start)[0] & _LAYOUT_BITS) if start + 4 <= size else None
            if not layout or layout[1] != own:
                return start
            if start + layout[0] > size:
                return size
            starts.append(start)
            ends.append(start := start + layout[0])
        raise BadRow("its sound lasts more than a day")

    def _take_summary(self) -> tuple[int, int, int]:
        """Drops a first frame that is a summary. Returns its count of frames, and the samples to cut off each end."""
        summary = bytes(self._content[self._starts[0] + self._format.head_bytes : self._ends[0]]).ljust(144, b"\0")
        if summary[:4] not in (b"Xing", b"Info"):
            return 0, 0, 0
        del self._starts[0], self._ends[0]
        flags, count = struct.unpack_from(">II", summary, 4)
        if not flags & 1 or not count:
            return 0, 0, 0
        of_lame = summary[8 + sum(size for bit, size in enumerate((4, 4, 100, 4)) if flags >> bit & 1) :]
        delay, padding = divmod(int.from_bytes(of_lame[21:24], "big"), 2**12) if of_lame[0] else (0, 0)
        return count, delay + _DECODER_DELAY, max(0, padding - _DECODER_DELAY)

    def part(self, start: int, count: int) -> tuple[bytes, int]:
        """A file that has these samples, and how many come before them in it."""
        starts, ends, length = self._starts, self._ends, self._format.frame_length
        first, stop = (start + self._delay) // length, -(-(start + self._delay + count) // length)
        first, lent = max(0, first - _OVERLAPPING_FRAMES), 0
        while first and lent < _MOST_BORROWED_BYTES:
            first -= 1
            lent += ends[first] - starts[first] - self._format.head_bytes - 2  # it may have a checksum
        frames = (self._content[starts[number] : ends[number]] for number in range(first, stop))
        # A length that is guessed from the smallest frame is never too short. The decoder also looks one frame ahead.
        silence = self._format.silence
        return b"".join([silence, *frames, silence, silence]), start + self._delay - (first - 1) * length
