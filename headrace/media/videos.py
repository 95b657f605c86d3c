"""Decodes some frames of a video file with PyAV, from the key frame before them.

It starts no thread, neither to decode nor to convert colours. So a process that has used it may still fork.
"""

import re
from collections.abc import Container, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from typing import Any

import numpy as np

from headrace.cells.paths import FileKind
from headrace.errors import BadRow
from headrace.media.memory_file import MemoryFile

# FFmpeg is told the format. Left to guess, it would also take playlists and the like, which name other files.
_FORMATS = {
    "mov": re.compile(rb"....(ftyp|moov|mdat|wide|free|skip)", re.DOTALL),
    "matroska": re.compile(rb"\x1a\x45\xdf\xa3"),
}
# These two formats can refer to other files only if allowed. Should that change, no protocol is there to open them.
_CONFINED = {"enable_drefs": "0", "protocol_whitelist": "none"}
_DAMAGED = "its video is damaged or cut short"
_NO_TIME = -(2**63)
_PREDICTED = (2, 3)  # FFmpeg's codes of P and B pictures
_UNALIGNED = 1  # a decoder's flag, without which it keeps a left margin that the stream says to cut off
_MISSING_SECONDS = 1.0  # by which a file may fall short of the length that it states
# The EXIF orientation that does what a display matrix does, by the signs of that matrix's first two rows.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4, (0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}  # fmt: skip


def _format_of(head: bytes | memoryview) -> str | None:
    return next((name for name, start in _FORMATS.items() if start.match(head)), None)


def _may_be_video(head: bytes) -> bool:
    return _format_of(head) is not None


VIDEO_FILES = FileKind("video", _may_be_video, 2**32, "4GiB", is_read_in_part=True)


class _FalseKey(Exception):
    """A packet that is marked as a key frame needs those before it, as where an encoder refreshes a part at a time."""


class Movie:
    """An open file, of which only the header has been read. Its frames are numbered as they are shown."""

    def __init__(self, content: memoryview, max_pixels: int) -> None:
        self._content, self._max_pixels = content, max_pixels
        self._open()

    def _open(self) -> None:
        import av

        # FFmpeg decodes a frame as it opens a file. It counts a frame's pixels with their margins.
        limit = {"max_pixels": str(min(2 * self._max_pixels + 2**20, 2**31 - 1))}
        file: Any = MemoryFile(self._content)
        options: dict[str, Any] = {"options": limit, "container_options": _CONFINED, "metadata_errors": "ignore"}
        self._container: Any = av.open(file, "r", _format_of(self._content[:16]), **options)
        is_cover = av.stream.Disposition.attached_pic
        self._stream: Any = next((own for own in self._container.streams.video if not own.disposition & is_cover), None)

    def close(self) -> None:
        self._container.close()

    def check_header(self) -> None:
        if not self._stream or not (decoder := self._stream.codec_context):
            raise BadRow("its file has no video that can be decoded")
        self._check_size(decoder.height, decoder.width)

    def _check_size(self, height: int, width: int) -> None:
        if height * width > self._max_pixels:
            raise BadRow(f"its video has {width}×{height} pixels, more than data.max_pixels={self._max_pixels}")

    @property
    def seconds(self) -> float:
        """As the header states it, or else 0."""
        return (self._container.duration or 0) / 1e6

    def count_frames(self) -> int:
        """Lists the packets, and as a rule decodes none. A header's count may be absent or wrong, and times uneven."""
        self._times, is_key, is_hidden = self._list_packets().T  # in the order of decoding
        self._keys = np.flatnonzero(is_key)
        if not len(self._keys):
            raise BadRow("its video is empty")
        if self._times_give_order(self._times[is_hidden == 0]):
            # What comes before the first key frame refers to frames that the file lacks.
            order = np.argsort(self._times, kind="stable")
            order = order[self._times[order] >= self._times[self._keys[0]]]
        else:
            every = range(self._keys[0], len(self._times))
            order = np.array([frame.pts for frame in self._decoded(every, every)], np.int64)
        self._places = np.full(len(self._times), -1)  # each packet's, in that order
        self._places[order] = np.arange(len(order))
        self._shown = order[is_hidden[order] == 0]  # each frame's packet
        if not len(self._shown):
            raise BadRow("its video is empty")
        return len(self._shown)

    def _list_packets(self) -> np.ndarray:
        """For each packet: its time, whether it is a key frame, and whether it is never shown."""
        stream, listed = self._stream, []
        ends: dict[int, int] = {}  # by stream
        # Other streams may last longer. Only Matroska's need be read, since it has no index to show that it is whole.
        has_index, is_vp8 = _format_of(self._content[:16]) == "mov", stream.codec_context.name == "vp8"
        for packet in self._container.demux(stream if has_index else ()):
            if not packet.size:
                continue
            if packet.is_corrupt:
                raise BadRow(_DAMAGED)
            time, index = _time_of(packet), packet.stream_index
            if not has_index:
                ends[index] = max(ends.get(index, 0), time + (packet.duration or 0))
            if index == stream.index:
                # An edit list hides frames, and VP8 has some that only serve to predict others.
                is_hidden = packet.is_discard or (is_vp8 and not memoryview(packet)[0] & 0x10)
                listed.append((time, packet.is_keyframe, is_hidden))
        if not listed:
            raise BadRow("its video is empty")
        if has_index:
            entries = stream.index_entries
            is_short = len(entries) and entries[-1].pos + entries[-1].size > len(self._content)
        else:
            end = max(own * self._container.streams[index].time_base for index, own in ends.items())
            is_short = end < self.seconds - _MISSING_SECONDS
        if is_short:
            raise BadRow(_DAMAGED)
        return np.array(listed, np.int64)

    def _times_give_order(self, times: np.ndarray) -> bool:
        """They may be absent or repeated. In a stream that was copied out of AVI, they just count the packets."""
        if _NO_TIME in self._times or len(np.unique(times)) < len(times):
            return False
        return not self._stream.codec_context.has_b_frames or bool((np.diff(self._times) < 0).any())

    def frames(self, numbers: Sequence[int]) -> Iterator[Any]:
        """Yields the frames of these ascending numbers, which may repeat. Call `count_frames` first."""
        wanted = self._shown[list(numbers)].tolist()
        while wanted:
            usable = self._keys[self._places[self._keys] >= 0]
            keys = [usable[self._places[usable] <= self._places[own]].max(initial=self._keys[0]) for own in wanted]
            # It decodes straight on, unless the next frame has a key frame of its own further ahead.
            count = next((n for n in range(1, len(wanted)) if keys[n] > max(wanted[:n]) + 1), len(wanted))
            try:
                yield from self._run(int(keys[0]), wanted[:count])
                wanted = wanted[count:]
            except _FalseKey:
                self._keys = self._keys[:1]

    def _run(self, key: int, wanted: list[int]) -> Iterator[Any]:
        """Yields the frames of the wanted packets, in that order, decoding from the packet of a key frame."""
        count, is_anchored = 0, key == self._keys[0]
        for frame in self._decoded(range(key, max(wanted) + 1), wanted):
            is_anchored = is_anchored or (frame.pts == key and frame.pict_type not in _PREDICTED)
            if not is_anchored and self._places[frame.pts] >= self._places[key]:
                break
            if frame.is_corrupt and is_anchored:
                raise BadRow(_DAMAGED)
            while count < len(wanted) and frame.pts == wanted[count]:
                self._check_size(frame.height, frame.width)
                count += 1
                yield frame
        if count < len(wanted):
            raise BadRow(_DAMAGED) if is_anchored else _FalseKey()

    def _decoded(self, numbers: range, wanted: Container[int]) -> Iterator[Any]:
        """The frames of some packets, with their packets' numbers as `pts`. Those not wanted may be left out."""
        packets, decoder = self._packets_from(numbers[0]), self._stream.codec_context
        if not decoder.is_open:
            decoder.thread_count = 1
            decoder.flags |= _UNALIGNED
        may_skip = decoder.name == "h264"  # whose packets say for certain whether another frame refers to them
        for number, packet in chain(zip(numbers, packets, strict=False), [(-1, None)]):
            if packet is not None:
                packet.pts = number  # unlike a time, it is never absent or repeated
            if may_skip:
                decoder.skip_frame = "DEFAULT" if number in wanted else "NONREF"
            yield from (frame for frame in decoder.decode(packet) if frame.pts is not None and frame.pts in numbers)

    def _packets_from(self, key: int) -> Iterator[Any]:
        """Seeks to a key frame. If its time or the file's index does not lead there, it reads from the file's start."""
        import av

        time = int(self._times[key])
        if time != _NO_TIME and np.count_nonzero(self._times[self._keys] == time) == 1:
            with suppress(av.FFmpegError):
                self._container.seek(time, stream=self._stream)
                packets = (packet for packet in self._container.demux(self._stream) if packet.size)
                for packet in packets:
                    if packet.is_keyframe and packet.pts == time:
                        return chain([packet], packets)
        self.close()
        self._open()
        return islice((packet for packet in self._container.demux(self._stream) if packet.size), key, None)


def _time_of(packet: Any) -> int:
    return _NO_TIME if (time := packet.pts) is None else time


def orientation_of(frame: Any) -> int:
    """How a player turns or mirrors a frame, as an EXIF orientation."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    cosines = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(np.int64)
    is_large = 2 * np.abs(cosines) > np.abs(cosines).max()
    return _ORIENTATIONS.get(tuple((np.sign(cosines) * is_large).tolist()), 1)


class Converter:
    """Turns frames into uint8 H×W×3 RGB, of the size of the first. A stream may change its size midway."""

    def __init__(self, first: Any) -> None:
        from av.video.reformatter import VideoReformatter

        self.height, self.width, self._reformatter = first.height, first.width, VideoReformatter()

    def __call__(self, frame: Any) -> np.ndarray:
        return self._reformatter.reformat(frame, self.width, self.height, "rgb24", threads=1).to_ndarray()


@contextmanager
def open_movie(content: memoryview | BadRow, max_pixels: int) -> Iterator[Movie]:
    """Reads a file's header. Whatever is wrong with the file raises BadRow, now or when its frames are read."""
    import av

    if isinstance(content, BadRow):
        raise content
    if not _format_of(content[:16]):
        raise BadRow("its bytes are not a video in MP4, MOV, MKV or WebM")
    try:
        with closing(Movie(content, max_pixels)) as movie:
            movie.check_header()
            yield movie
    except av.FFmpegError as error:
        raise BadRow(f"its video cannot be decoded ({error.strerror})") from None
