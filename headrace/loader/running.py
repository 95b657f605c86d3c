"""A loader's running stream, whose batches are being turned into tensors."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from itertools import starmap
from typing import Any

import torch

from headrace.batching.sample_map import are_pixels
from headrace.batching.stage_times import STARVED_SHARE, data_verdict
from headrace.errors import HeadraceError
from headrace.loader.ahead import converted
from headrace.loader.device import Tensors, as_tensors
from headrace.loader.images import Normalizer
from headrace.loader.normalizing import Floats, with_floats
from headrace.loader.packed import missing_boundaries
from headrace.local.stream import RankStream
from headrace.samples.base import Batch


class Running:
    """A running stream whose batches are being turned into tensors, and the clock of the loop that takes them."""

    # Python may close an open loop after it has emptied this module, so `is_ours` uses none of the module's names.
    _current_pid, _is_finalizing = staticmethod(os.getpid), staticmethod(sys.is_finalizing)

    def __init__(self, stream: RankStream, step: int, pipe: Any, device: torch.device, *, normalize: bool) -> None:
        self.stream, self.step, self._settings, self._pid = stream, step, pipe.settings, os.getpid()
        self._pipe, self._end_of_phase = pipe, pipe.end_of_phase
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        split, image_size = pipe.split, pipe.split.samples.facts().get("image_size")
        wanted = split.samples.normalizations() if normalize and not split.keeps_values else {}
        normalizers = {name: Normalizer(own.mean, own.std) for name, own in wanted.items()}
        only = split.sample_map.added if split.keeps_values else None

        def convert(batch: Batch, floats: Floats | None = None) -> Tensors:
            tensors = as_tensors(batch, device, image_size, only=only)
            for name, normalizer in normalizers.items():
                if floats and name in floats:
                    tensors[name] = torch.from_numpy(floats[name])
                elif are_pixels(batch.get(name)) if split.sample_map else name in tensors:  # `map` may make others
                    tensors[name] = normalizer.contiguous(tensors[name])
            if split.samples.packs_rows:
                tensors.update(missing_boundaries(batch, device))
            return tensors

        self._batches: Iterator[Tensors]
        if normalizers and device.type == "cpu":
            self._batches = starmap(convert, with_floats(stream, normalizers))
        else:
            self._batches = converted(stream, convert, device, ahead=device.type == "cuda")
        self._first_at = self._last_at = self._wait_seconds = 0.0

    def is_ours(self) -> bool:
        """False in a forked child, which has none of its threads or workers, and once Python's exit has ended those."""
        return self._pid == self._current_pid() and not self._is_finalizing()

    def goes_on_with(self, pipe: Any, step: int) -> bool:
        """Whether its next batch is surely this one. It is asked at every step, so it looks up no phase."""
        return pipe is self._pipe and self.step == step < self._end_of_phase and self.is_ours()

    def take(self) -> Tensors:
        began = time.perf_counter()
        batch = next(self._batches)
        self.step, self._last_at = self.step + 1, time.perf_counter()
        if self._first_at:  # the wait for the first batch is start-up
            self._wait_seconds += self._last_at - began
        else:
            self._first_at = self._last_at
        return batch

    def verdict(self) -> str:
        stage_times = self.stream.stage_times()
        share = self._wait_seconds / (self._last_at - self._first_at or 1)
        conclusion = data_verdict(stage_times, self._settings) if share > STARVED_SHARE else "Your loop sets the pace."
        return f"Your loop waited for data for {share:.0%} of its time.\n{stage_times}\n{conclusion}"


def explain_exit() -> None:
    """For a loop that has failed. If that is because Python's exit has ended the workers, raises the true cause."""
    if threading._SHUTTING_DOWN:  # type: ignore[attr-defined]
        if threading.current_thread().daemon:
            raise SystemExit from None  # which ends a thread in silence
        raise HeadraceError(
            "A loader's workers end with the main thread, which has finished. Have it join the thread that trains."
        ) from None
