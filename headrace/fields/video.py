"""The field of a clip of a video for each row."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np

from headrace.cells.files import FileCells
from headrace.config.extras import optional
from headrace.errors import BadRow, HeadraceError
from headrace.fields.base import Field, Measure, derived, found
from headrace.fields.clips import TICKS, check_positive, check_seconds, clip_positions, ticks
from headrace.fields.image import Image, Reader
from headrace.images.augment import Augmenter
from headrace.images.evaluation import Transforms
from headrace.images.frames import Frames
from headrace.media.videos import VIDEO_FILES, Converter, Movie, open_movie, orientation_of
from headrace.order.draws import Keys
from headrace.samples import buffers
from headrace.samples.base import Batch, Cost, Made, RowFailure, SplitTable
from headrace.samples.rows import Rows
from headrace.samples.stage_clock import timing

_MOST_SECONDS = 6 * 3600
_FRAME_SECONDS, _LEAD_FRAMES = 0.5e-3, 30  # guesses: to decode a frame, and how far back a clip's key frame lies
_PICTURED_FRAMES = 4


@dataclass(frozen=True)
class _Clip(Field):
    """The arguments of `Video` that come before those of `Image`."""

    frames: int = 8
    stride: int = 1


@dataclass(frozen=True)
class Video(Image, _Clip):
    """Decodes a clip of `frames` frames, `stride` apart, to uint8 N×T×H×W×3. `augment` is drawn once for each clip.

    The clip starts at random, or lies in the centre in validation. A video that is too short repeats its last frame.
    One of more than `max_seconds` is a bad row.
    """

    _: KW_ONLY
    max_seconds: float | None = None

    videos: FileCells = found()
    # These settings of an image do not act here: a snapshot stores a video as it is.
    shape: None = found()
    bits: int = found(16)
    has_snapshot: bool = found(False)
    snapshot_size: None = found()
    snapshot_steps: Transforms = found(())
    snapshot_format: str = found("")
    snapshot_quality: int = found(0)

    usual_names = ("video",)
    sample_noun = "A clip"
    is_thread_safe = Image.is_thread_safe
    hint_bytes = 0

    def with_cells(self, table: SplitTable, training: Self | None) -> Self:
        optional("av", f"The field {self.name}")
        check_positive(self, whole=["frames", "stride"], optional=["max_seconds"])
        if self.decode == "device":
            raise HeadraceError("loader.decode=device decodes images, and no video. Set loader.decode=actors.")
        videos = FileCells(table.index.schema.field(self.column), self.named_files(table, VIDEO_FILES), self.name)
        return replace(self.with_targets(), videos=videos)

    def first_image(self, rows: Rows, augmenter: Augmenter, read: Reader | None) -> np.ndarray | BadRow:
        try:
            with open_movie(next(self.videos.one_by_one(rows)), self.max_pixels) as movie:
                frames = self._frames(movie, 0.0)
                ((_, image),) = augmenter.each([frames.next_whole()], np.zeros(1, np.uint64))
                return image
        except BadRow as error:
            return error

    @derived
    def cost(self) -> Cost:
        frame = super().cost
        decoded = self.frames * self.stride + _LEAD_FRAMES
        return Cost(self.frames * frame.seconds + decoded * _FRAME_SECONDS, self.frames * frame.bytes)

    @derived
    def gil_share(self) -> float:
        return 1.0  # as far as threads go: PyAV gives the GIL up and takes it back for every packet

    def make(self, rows: Rows, keys: Keys) -> Made:  # type: ignore[override]
        out, bad = buffers.empty((len(rows), self.frames, *self.size, 3), np.uint8), {}
        positions = clip_positions(keys, is_validation=self.is_validation)
        for place, cell in enumerate(self.videos.one_by_one(rows)):
            try:
                with open_movie(cell, self.max_pixels) as movie:
                    with timing("decode"):
                        frames = self._frames(movie, positions[place])
                    views = self.augmenter.draw(frames, np.repeat(keys[place], self.frames))
                    self.augmenter.fill(out[place], views, slice(0, self.frames))
                if frames.bad:
                    raise BadRow(frames.bad[min(frames.bad)])
            except BadRow as error:
                bad[place], out[place] = str(error), 0
            except RowFailure as error:
                raise RowFailure(place, error.setting, str(error)) from error
        return Made({self.name: out}, bad)

    def _frames(self, movie: Movie, position: float) -> Frames:
        """The clip at a position from 0 to below 1. Only its first frame is decoded at once, to show its size."""
        check_seconds("video", movie.seconds, self.max_seconds or _MOST_SECONDS)
        count, offsets = movie.count_frames(), self.stride * np.arange(self.frames)
        start = int(position * max(0, count - offsets[-1]))
        decoded: Iterator[Any] = movie.frames(np.minimum(start + offsets, count - 1).tolist())
        convert = Converter(first := next(decoded))
        pixels = map(convert, chain([first], decoded))
        return Frames(pixels, self.frames, (convert.height, convert.width), orientation_of(first))

    def measures(self) -> dict[str, Measure]:
        """Its name stands for its duration, in seconds."""
        return super().measures() | {self.name: Measure(self._durations, TICKS)}

    def _durations(self, rows: Rows) -> np.ndarray:
        durations = np.zeros(len(rows), np.int64)
        for place, cell in enumerate(self.videos.one_by_one(rows)):
            with suppress(BadRow), open_movie(cell, self.max_pixels) as movie:
                durations[place] = ticks(movie.seconds)
        return durations

    def upright_sizes(self, rows: Rows) -> np.ndarray:
        """Only a frame tells how a video is turned, so each one's first is decoded."""
        sizes = np.zeros((len(rows), 2), np.int64)
        for place, cell in enumerate(self.videos.one_by_one(rows)):
            with suppress(BadRow), open_movie(cell, self.max_pixels) as movie:
                sizes[place] = self._frames(movie, 0.0).sizes[0]
        return sizes

    def pictured(self, batch: Batch) -> np.ndarray:
        """A few frames of each clip, side by side."""
        numbers = np.linspace(0, self.frames - 1, min(self.frames, _PICTURED_FRAMES), dtype=int)
        return np.concatenate([batch[self.name][:, number] for number in numbers], axis=2)

    def static(self, rows: Rows) -> Made:
        return Made({}, {})

    def static_recipe(self) -> dict[str, Any]:
        return {}

    def stored_as(self, column: str) -> dict[str, Any]:
        return {}

    def static_bytes(self) -> float | None:
        return None

    def facts(self) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in ("frames", "stride", "max_seconds")}
        return super().facts() | {"frames": self.frames, "task_arguments": arguments}
