"""Decodes a part of a sound file to mono at a given rate: the same samples as if all of it had been resampled."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from headrace.cells.paths import FileKind
from headrace.errors import BadRow
from headrace.media import endings, mp3, wav
from headrace.media.memory_file import MemoryFile
from headrace.media.quiet import without_c_stderr

RATES = range(1000, 384_001)

_MP3 = re.compile(rb"ID3|\xff[\xe0-\xff]")
_OTHERS = re.compile(rb"(RIFF|RIFX|RF64)....WAVE|fLaC|OggS|FORM....AIF[FC]|NIST_1A", re.DOTALL)
_FILTER_REACH = 192  # samples, at the lower rate, beyond which a sample has no effect on a resampled one
_BLOCK_VALUES = 2**20  # that are decoded at once, before the channels are mixed
# What is decoded before a crop and dropped. After a seek, Opus takes a while to settle, and Vorbis may spoil a block.
_LEAD_SECONDS = {"OPUS": 0.5, "VORBIS": 0.2}
_CANCELLED, _JUDGED_SAMPLES = 0.01, 256  # a share of the first channel's power, and at how many samples it is measured
_UNKNOWN_LENGTH = 2**63 - 1
_CUT_SHORT = "its sound is damaged or cut short"


def _may_be_sound(head: bytes | memoryview) -> bool:
    return bool(_OTHERS.match(head) or _MP3.match(head))


SOUND_FILES = FileKind("sound", _may_be_sound, 2**32, "4GiB", is_read_in_part=True)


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
        """Fills `out` with the float32 samples from `start` on, as they are numbered at `rate`. Call it once."""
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

    def _read_stored(self, start: int, out: np.ndarray) -> None:
        raise NotImplementedError


def _mix(values: np.ndarray, out: np.ndarray) -> None:
    """Writes the mean of T×channels samples, or the first channel if they cancel. Integers are scaled to -1..1."""
    channels, is_float = values.shape[1], values.dtype.kind == "f"
    if is_float and not np.isfinite(values).all():
        raise BadRow("its sound has samples that are not finite")
    out[:] = values[:, 0]
    for channel in range(1, channels):  # NumPy's own sum is slow along so short an axis
        out += values[:, channel]
    if channels > 1 and (step := len(out) // _JUDGED_SAMPLES):
        first, total = values[::step, 0].astype(np.float64), out[::step].astype(np.float64)
        if total @ total < _CANCELLED * (first @ first):
            out[:], channels = values[:, 0], 1
    if channels > 1 or not is_float:
        out *= np.float32(1 / channels if is_float else 2**-15 / channels)


class _Plain(Sound):
    def __init__(self, rate: int, values: np.ndarray) -> None:
        super().__init__(rate, len(values))
        self._values = values

    def _read_stored(self, start: int, out: np.ndarray) -> None:
        _mix(self._values[start : start + len(out)], out)


class _Mp3(Sound):
    def __init__(self, content: memoryview) -> None:
        self._frames = mp3.Mp3(content)
        super().__init__(self._frames.rate, self._frames.length)

    def _read_stored(self, start: int, out: np.ndarray) -> None:
        part, lead = self._frames.part(start, len(out))
        with without_c_stderr(), _file_class()(MemoryFile(memoryview(part))) as file:
            _decode(file, lead, out)


class _Encoded(Sound):
    """A file in which libsndfile finds the samples."""

    def __init__(self, file: Any, content: memoryview) -> None:
        if file.frames >= _UNKNOWN_LENGTH:
            raise BadRow("its sound does not state its length, as when it is cut short, joined or written to a pipe")
        if endings.is_cut_short(content, file.format, file.frames):
            raise BadRow(_CUT_SHORT)
        super().__init__(file.samplerate, file.frames)
        self._file, self._content = file, content

    def _read_stored(self, start: int, out: np.ndarray) -> None:
        file, subtype = self._file, self._file.subtype
        first = max(0, start - int(_LEAD_SECONDS.get(subtype, 0) * self.stored_rate)) if file.can_seek() else 0
        if subtype == "VORBIS":
            first = min(first, endings.last_safe_seek(self._content))
        # Opus is shifted unless it seeks, even to 0, if its times do not start at 0, as after a copy out of WebM.
        if (first or subtype == "OPUS") and file.seek(first) != first:
            raise BadRow(_CUT_SHORT)
        _decode(file, start - first, out)


def _decode(file: Any, lead: int, out: np.ndarray) -> None:
    """Drops the next `lead` samples of libsndfile's file, and mixes those that follow into `out`."""
    block, kind = max(1, _BLOCK_VALUES // file.channels), "int16" if file.subtype == "PCM_16" else "float32"

    def read(count: int) -> np.ndarray:
        if len(values := file.read(count, kind, always_2d=True)) < count:
            raise BadRow(_CUT_SHORT)
        return values

    for done in range(0, lead, block):
        read(min(block, lead - done))
    for done in range(0, len(out), block):
        part = out[done : done + block]
        _mix(read(len(part)), part)


@cache
def _file_class() -> Any:
    import soundfile

    class File(soundfile.SoundFile):
        def seekable(self) -> bool:
            """It still seeks when asked. But `read` no longer seeks to where it is, which in FLAC is a search."""
            return False

        def can_seek(self) -> bool:
            """Telephone codecs such as GSM cannot."""
            return super().seekable()

    return File


@contextmanager
def open_sound(content: memoryview | BadRow) -> Iterator[Sound]:
    """Reads a file's header. Whatever is wrong with the file raises BadRow, now or when its samples are read."""
    if isinstance(content, BadRow):
        raise content
    if not _may_be_sound(content[:16]):
        raise BadRow("its bytes are not a sound in WAV, FLAC, MP3 or Ogg")
    content = content[mp3.after_tags(content) :]  # other formats too may start with a tag
    if (data := wav.data_of(content)) and data.values is not None:
        yield _Plain(data.rate, data.values)
        return
    import soundfile

    try:
        if data and data.code == wav.MP3:
            yield _Mp3(data.body)
        elif _OTHERS.match(content[:16]):
            with _file_class()(MemoryFile(content)) as file:
                yield _Encoded(file, content)
        else:
            yield _Mp3(content)
    except soundfile.LibsndfileError as error:
        raise BadRow(f"its sound cannot be decoded ({error.error_string.rstrip('.')})") from None
