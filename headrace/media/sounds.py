"""Decodes a part of a sound file to mono at a given rate: the same samples as if all of it had been resampled."""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from headrace.cells.paths import FileKind
from headrace.errors import BadRow
from headrace.media import wav
from headrace.media.memory_file import MemoryFile
from headrace.media.quiet import without_c_stderr

RATES = range(1000, 384_001)

_MP3 = re.compile(rb"ID3|\xff[\xe0-\xff]")  # a FLAC file too may start with a tag
_OTHERS = re.compile(rb"(RIFF|RIFX|RF64)....WAVE|fLaC|OggS|FORM....AIF[FC]|NIST_1A", re.DOTALL)
_FILTER_REACH = 192  # samples, at the lower rate, beyond which a sample has no effect on a resampled one
_BLOCK_VALUES = 2**20  # that are decoded at once, before the channels are mixed
_MOST_PAGE_BYTES = 2**16  # of Ogg
_MOST_VORBIS_BLOCK = 8192  # samples
_UNKNOWN_LENGTH = 2**63 - 1
_CUT_SHORT = "its sound is damaged or cut short"


def _may_be_sound(head: bytes | memoryview) -> bool:
    return bool(_OTHERS.match(head) or _MP3.match(head))


SOUND_FILES = FileKind("sound", _may_be_sound, 2**32, "4GiB", is_read_in_part=True)


class ShorterThanStated(BadRow):
    """The sound has ended early. `Sound.recount` finds out whether that is damage."""


class Sound:
    """An open file, of `stored_length` samples at `stored_rate`. Raises BadRow, as do its methods."""

    def __init__(self, stored_rate: int, stored_length: int) -> None:
        if stored_rate not in RATES:
            raise BadRow(f"its sound has {stored_rate} samples a second, not {RATES[0]:,} to {RATES[-1]:,}")
        if stored_length < 1:
            raise BadRow("its sound is empty")
        self.stored_rate, self.stored_length = stored_rate, stored_length

    @property
    def seconds(self) -> float:
        return self.stored_length / self.stored_rate

    def length(self, rate: int) -> int:
        """The number of samples that it has at a rate."""
        return max(1, (2 * self.stored_length * rate + self.stored_rate) // (2 * self.stored_rate))

    def read(self, rate: int, start: int, out: np.ndarray) -> None:
        """Fills `out` with the float32 samples from `start` on, as they are numbered at `rate`."""
        if rate == self.stored_rate:
            self._read_stored(start, out)
            return
        import soxr

        # The two rates' samples coincide once in each period. Starting there, the resampler hits the same instants.
        common = math.gcd(rate, self.stored_rate)
        stored_period, period = self.stored_rate // common, rate // common
        reach = math.ceil(_FILTER_REACH * max(1, rate / self.stored_rate))
        periods = max(0, start - reach) // period
        end = min(self.stored_length, math.ceil((start + len(out) + reach) * stored_period / period))
        stored = np.empty(end - periods * stored_period, np.float32)
        self._read_stored(periods * stored_period, stored)
        resampled = soxr.resample(stored, self.stored_rate, rate)[start - periods * period :][: len(out)]
        out[: len(resampled)], out[len(resampled) :] = resampled, 0  # it may round the last sample away

    def recount(self) -> None:
        """Mends `stored_length` after `ShorterThanStated`, if the header has only guessed it."""
        raise BadRow(_CUT_SHORT)

    def _read_stored(self, start: int, out: np.ndarray) -> None:
        raise NotImplementedError


def _mix(values: np.ndarray, out: np.ndarray) -> None:
    """Writes the mean of T×channels samples. Integers are scaled to -1..1."""
    channels, is_float = values.shape[1], values.dtype.kind == "f"
    if is_float and not np.isfinite(values).all():
        raise BadRow("its sound has samples that are not finite")
    out[:] = values[:, 0]
    for channel in range(1, channels):  # NumPy's own sum is slow along so short an axis
        out += values[:, channel]
    if channels > 1 or not is_float:
        out *= np.float32(1 / channels if is_float else 2**-15 / channels)


class _Plain(Sound):
    def __init__(self, samples: wav.Samples) -> None:
        super().__init__(samples.rate, len(samples.values))
        self._values = samples.values

    def _read_stored(self, start: int, out: np.ndarray) -> None:
        _mix(self._values[start : start + len(out)], out)


class _Encoded(Sound):
    """A file that libsndfile decodes."""

    def __init__(self, file: Any, content: memoryview) -> None:
        if file.frames >= _UNKNOWN_LENGTH:
            raise BadRow("its sound does not state its length, as when it is cut short or was written to a pipe")
        super().__init__(file.samplerate, file.frames)
        self._file, self._content = file, content
        self._block = max(1, _BLOCK_VALUES // file.channels)

    def _read_stored(self, start: int, out: np.ndarray) -> None:
        file = self._file
        first = min(start, _last_safe_seek(self._content)) if file.subtype == "VORBIS" else start
        if first != file.tell() and file.seek(first) != first:
            raise ShorterThanStated(_CUT_SHORT)
        for position in range(first, start, self._block):
            self._next(min(self._block, start - position))
        for offset in range(0, len(out), self._block):
            part = out[offset : offset + self._block]
            _mix(self._next(len(part)), part)

    def _next(self, count: int) -> np.ndarray:
        values = self._file.read(count, "int16" if self._file.subtype == "PCM_16" else "float32", always_2d=True)
        if len(values) < count:
            raise ShorterThanStated(_CUT_SHORT)
        return values

    def recount(self) -> None:
        """An MP3 file need not state its length, which is then guessed from its size."""
        if self._file.format != "MP3" or _states_its_length(self._content):
            raise BadRow(_CUT_SHORT)
        self._file.seek(0)
        length = 0
        while count := len(self._file.read(self._block, "float32")):
            length += count
        Sound.__init__(self, self.stored_rate, length)


def _states_its_length(mp3: memoryview) -> bool:
    """Whether the first frame, after any tag, is an encoder's summary of the file."""
    start = 10 + sum(byte << 7 * place for place, byte in enumerate(mp3[9:5:-1])) if mp3[:3] == b"ID3" else 0
    return bool(re.search(rb"Xing|Info", mp3[start : start + 48]))


def _last_safe_seek(vorbis: memoryview) -> int:
    """A sample before the last page of an Ogg file. libsndfile 1.2.2 lands in the wrong place if it seeks into that."""
    tail = bytes(vorbis[-2 * _MOST_PAGE_BYTES :])
    before_last = tail.rfind(b"OggS\0", 0, max(0, tail.rfind(b"OggS\0")))
    if not 0 <= before_last <= len(tail) - 14:
        return 0
    return max(0, struct.unpack_from("<q", tail, before_last + 6)[0] - _MOST_VORBIS_BLOCK)


@cache
def _file_class() -> Any:
    import soundfile

    class File(soundfile.SoundFile):
        def seekable(self) -> bool:
            """It still seeks when asked. But `read` no longer seeks to where it is, which in FLAC is a search."""
            return False

    return File


@contextmanager
def open_sound(content: memoryview | BadRow) -> Iterator[Sound]:
    """Reads a file's header. Whatever is wrong with the file raises BadRow, now or when its samples are read."""
    if isinstance(content, BadRow):
        raise content
    if not _may_be_sound(content[:16]):
        raise BadRow("its bytes are not a sound in WAV, FLAC, MP3 or Ogg")
    if samples := wav.plain_samples(content):
        yield _Plain(samples)
        return
    import soundfile

    try:
        with (
            without_c_stderr() if _MP3.match(content[:16]) else nullcontext(),
            _file_class()(MemoryFile(content)) as file,
        ):
            yield _Encoded(file, content)
    except soundfile.LibsndfileError as error:
        raise BadRow(f"its sound cannot be decoded ({error.error_string.rstrip('.')})") from None
