"""The field of a sound for each row."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from headrace.cells.files import FileCells
from headrace.config.extras import optional
from headrace.errors import BadRow, HeadraceError
from headrace.fields.base import Measure, derived, found
from headrace.fields.clips import TICKS, check_positive, check_seconds, clip_positions, ticks
from headrace.fields.files import FileField
from headrace.media.sounds import RATES, SOUND_FILES, Sound, open_sound
from headrace.order.draws import Keys
from headrace.samples import buffers
from headrace.samples.base import Batch, Cost, Made, SplitTable
from headrace.samples.rows import Rows
from headrace.samples.stage_clock import timing

_MOST_WHOLE_SECONDS, _MOST_CROPPED_SECONDS = 600, 6 * 3600  # a whole sound widens every row of its batch
_USUAL_SECONDS = 10  # of a whole sound, for a guess at its cost


def _ticks(sound: Sound) -> int:
    return ticks(sound.seconds)


@dataclass(frozen=True)
class Audio(FileField):
    """Decodes a sound to mono float32 N×T at `rate`, padded with zeros. `NAME_lengths` counts each row's own samples.

    With `seconds`, T is that long, and a longer sound is cropped: at random, or in the centre in validation. Without,
    T is the longest sound of the rank's batch. A sound of more than `max_seconds` is a bad row.
    """

    rate: int = 16_000
    seconds: float | None = None
    _: KW_ONLY
    max_seconds: float | None = None

    cells: FileCells = found()

    is_thread_safe = True

    def open(self, table: SplitTable, training: Self | None) -> Self:
        for package in ("soundfile", "soxr"):
            optional(package, f"The field {self.name}")
        check_positive(self, whole=["rate"], optional=["seconds", "max_seconds"])
        if self.rate not in RATES:
            raise HeadraceError(f"task.samples.rate={self.rate} must be from {RATES[0]:,} to {RATES[-1]:,} a second.")
        files = self.named_files(table, SOUND_FILES)
        return replace(self, cells=FileCells(table.index.schema.field(self.column), files, self.name))

    @property
    def _lengths(self) -> str:
        return f"{self.name}_lengths"

    @property
    def _crop_length(self) -> int | None:
        return max(1, round(self.seconds * self.rate)) if self.seconds else None

    @derived
    def padding(self) -> dict[str, Any]:
        return {self.name: 0, self._lengths: 0}

    @derived
    def ragged(self) -> tuple[str, ...]:
        return () if self.seconds else (self.name,)

    @derived
    def cost(self) -> Cost:
        seconds = self.seconds or _USUAL_SECONDS
        return Cost(50e-6 + 200e-6 * seconds, int(4 * self.rate * seconds))

    def _length(self, sound: Sound) -> int:
        """The number of samples that a row gets of its sound."""
        usual_limit = _MOST_CROPPED_SECONDS if self.seconds else _MOST_WHOLE_SECONDS
        check_seconds("sound", sound.seconds, self.max_seconds or usual_limit)
        return min(sound.length(self.rate), self._crop_length or sound.length(self.rate))

    def lengths(self, rows: Rows) -> np.ndarray:
        """What `NAME_lengths` will be, from the files' headers alone. It is 0 where a header is bad."""
        return self._of_headers(self._length, rows)

    def measures(self) -> dict[str, Measure]:
        """Its duration, in seconds."""
        return {self.name: Measure(partial(self._of_headers, _ticks), TICKS, is_padded=True)}

    def _of_headers(self, count: Callable[[Sound], int], rows: Rows) -> np.ndarray:
        counts = np.zeros(len(rows), np.int64)
        for place, cell in enumerate(self.cells.one_by_one(rows)):
            with suppress(BadRow), open_sound(cell) as sound:
                counts[place] = count(sound)
        return counts

    def make(self, rows: Rows, keys: Keys) -> Made:
        positions = clip_positions(keys, is_validation=self.is_validation)
        crops = buffers.empty((len(rows), self._crop_length), np.float32) if self._crop_length else None
        waves, bad = [np.empty(0, np.float32)] * len(rows), {}
        with timing("decode"):
            for place, cell in enumerate(self.cells.one_by_one(rows)):
                try:
                    with open_sound(cell) as sound:
                        waves[place] = self._wave(sound, positions[place], None if crops is None else crops[place])
                except BadRow as error:
                    bad[place] = str(error)
        lengths = np.array([len(wave) for wave in waves], np.int64)
        out = buffers.empty((len(rows), lengths.max(initial=1)), np.float32) if crops is None else crops
        for row, wave in zip(out, waves, strict=True):
            if crops is None:
                row[: len(wave)] = wave
            row[len(wave) :] = 0
        return Made({self.name: out, self._lengths: lengths}, bad)

    def _wave(self, sound: Sound, position: float, memory: np.ndarray | None) -> np.ndarray:
        """A row's samples, at the start of `memory` if there is any."""
        length = self._length(sound)
        wave = np.empty(length, np.float32) if memory is None else memory[:length]
        sound.read(self.rate, int(position * (sound.length(self.rate) - length + 1)), wave)
        return wave

    def collate(self, batch: Batch) -> Batch:
        """Trims the padding to the longest sound of this rank's batch."""
        if self.seconds:
            return batch
        return batch | {self.name: batch[self.name][:, : batch[self._lengths].max(initial=1)]}

    def facts(self) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in ("rate", "seconds", "max_seconds")}
        return {"sample_rate": self.rate, "task_arguments": arguments}
