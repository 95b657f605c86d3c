"""Decodes some frames of a video file with PyAV, from the key frame before them.

It starts no thread, neither to decode nor to convert colours. So a process that has used it may still fork.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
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
        """Lists the packets, without decoding any. A header's count may be absent or wrong, and times uneven."""
        stream, listed, end = self._stream, [], 0.0
        # Other streams may last longer. Only Matroska's need be read, since it has no index to show that it is whole.
        has_index = _format_of(self._content[:16]) == "mov"
        last_of_stream = {}
        for packet in self._container.demux(stream if has_index else ()):
            if not packet.size:
                continue
            if packet.pts is None or packet.is_corrupt:
                raise BadRow(_DAMAGED)
            last_of_stream[packet.stream_index] = packet
            if packet.stream_index == stream.index:
                listed.append((packet.pts, packet.is_keyframe, packet.is_discard))
        if not listed:
            raise BadRow("its video is empty")
        self._times, is_key, is_cut = np.array(listed, np.int64).T  # in the order of decoding
        for packet in last_of_stream.values():
            last = int(self._times.max()) if packet.stream_index == stream.index else packet.pts
            end = max(end, float((last + (packet.duration or 0)) * packet.time_base))
        entries = stream.index_entries
        if has_index and len(entries) and entries[-1].pos + entries[-1].size > len(self._content):
            raise BadRow(_DAMAGED)
        if not has_index and end < self.seconds - _MISSING_SECONDS:
            raise BadRow(_DAMAGED)
        self._keys = np.flatnonzero(is_key)
        # What comes before the first key frame refers to frames that the file lacks. An edit list may hide more.
        first_time = self._times[self._keys[0]] if len(self._keys) else np.inf
        shown = np.flatnonzero((self._times >= first_time) & (is_cut == 0))
        if not len(shown):
            raise BadRow("its video is empty")
        self._shown = shown[np.argsort(self._times[shown], kind="stable")]  # each frame's packet
        return len(shown)

    def frames(self, numbers: Sequence[int]) -> Iterator[Any]:
        """Yields the frames of these ascending numbers, which may repeat. Call `count_frames` first."""
        packets = self._shown[list(numbers)]
        key_times = self._times[self._keys]
        keys = [self._keys[key_times <= time][-1] for time in self._times[packets]]
        start = 0
        for end in range(1, len(packets) + 1):
            # It decodes straight on, unless the next frame has a key frame of its own further ahead.
            if end == len(packets) or keys[end] > packets[start:end].max() + 1:
                yield from self._run(int(keys[start]), packets[start:end].tolist())
                start = end

    def _run(self, key: int, wanted: list[int]) -> Iterator[Any]:
        """Yields the frames of the wanted packets, in that order, decoding from the packet of a key frame."""
        packets, last, count = self._packets_from(key), max(wanted), 0
        decoder = self._stream.codec_context
        if not decoder.is_open:
            decoder.thread_count = 1
        may_skip = decoder.name == "h264"  # whose packets say for certain whether another frame refers to them
        for number, packet in chain(zip(range(key, last + 1), packets, strict=False), [(None, None)]):
            if packet is not None:
                packet.pts = number  # it comes out with the frame, and unlike a time it is never repeated
            if may_skip:
                decoder.skip_frame = "DEFAULT" if number in wanted else "NONREF"
            for frame in decoder.decode(packet):
                if frame.is_corrupt:
                    raise BadRow(_DAMAGED)
                while count < len(wanted) and frame.pts == wanted[count]:
                    self._check_size(frame.height, frame.width)
                    count += 1
                    yield frame
        if count < len(wanted):
            raise BadRow(_DAMAGED)

    def _packets_from(self, key: int) -> Iterator[Any]:
        """Seeks to a key frame. If the file's index does not lead there, it reads the file from its start."""
        import av

        try:
            self._container.seek(int(self._times[key]), stream=self._stream)
            packets = (packet for packet in self._container.demux(self._stream) if packet.size)
            for packet in packets:
                if packet.is_keyframe and packet.pts == self._times[key]:
                    return chain([packet], packets)
        except av.FFmpegError:
            pass
        self.close()
        self._open()
        return islice((packet for packet in self._container.demux(self._stream) if packet.size), key, None)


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
