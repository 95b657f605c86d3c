"""Runs a list of transforms on stored images: the fast path as far as it reaches, then the general one."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from pipelines.core.draws import Keys, derive
from pipelines.core.errors import BadRow
from pipelines.images.decode import Cell, Picture
from pipelines.images.general import General, global_generators_restored
from pipelines.images.ops import Misfit, Op
from pipelines.images.recognise import fast_ops
from pipelines.images.views import Views, count_leading
from pipelines.settings import Target

_CHUNK_BYTES = 2**20  # images pass through the operations while they are still in the CPU's cache


class Augmenter:
    def __init__(self, steps: Sequence[Target], setting: str, *, fast: bool, max_pixels: int) -> None:
        self._setting, self._fast, self._max_pixels = setting, fast, max_pixels
        self._ops: list[Op] = []
        self.general_steps = list(steps)
        while fast and self.general_steps and (ops := fast_ops(self.general_steps[0])):
            self._ops += ops
            del self.general_steps[0]
        self._leading = count_leading(self._ops)

    def __getstate__(self) -> dict[str, Any]:
        """Each process builds the user's transforms for itself."""
        return {name: value for name, value in vars(self).items() if name != "_general"}

    @cached_property
    def _general(self) -> General:
        return General(self.general_steps, self._setting)

    def known_size(self) -> tuple[int, int] | None:
        """The output's height and width, if the steps alone tell them."""
        size = None
        for op in self._ops:
            size = op.size_after(size)
        return None if self.general_steps else size

    def batch(self, cells: Sequence[Cell], keys: Keys, size: tuple[int, int]) -> tuple[np.ndarray, dict[int, str]]:
        """N×H×W×3 pixels, and why any of them are bad, by place. Raises Misfit if a step fails."""
        out = np.empty((len(cells), *size, 3), np.uint8)
        bad: dict[int, str] = {}
        for places, images in self._chunks(cells, keys, bad, out):
            if images.shape[1:3] != size:
                raise Misfit(
                    places[0],
                    f"it comes out {images.shape[2]}×{images.shape[1]} pixels, but other rows {size[1]}×{size[0]}. "
                    "Add a resize or a crop that gives every image one size",
                )
            if not np.may_share_memory(images, out):
                out[places] = images
        out[list(bad)] = 0
        return out, bad

    def each(self, cells: Sequence[Cell], keys: Keys) -> Iterator[tuple[int, np.ndarray | BadRow]]:
        """Each place and its image, of whatever size it comes out. Bad rows come last."""
        bad: dict[int, str] = {}
        for places, images in self._chunks(cells, keys, bad, None):
            yield from (pair for pair in zip(places, images, strict=True) if pair[0] not in bad)
        yield from ((place, BadRow(reason)) for place, reason in bad.items())

    def _chunks(
        self, cells: Sequence[Cell], keys: Keys, bad: dict[int, str], out: np.ndarray | None
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Runs of finished images of one size, with their places. Where it can, it works inside `out`."""
        pictures, places = [], []
        for place, cell in enumerate(cells):
            try:
                pictures.append(Picture(cell, max_pixels=self._max_pixels, fast=self._fast))
                places.append(place)
            except BadRow as error:
                bad[place] = str(error)
        if not pictures:
            return
        steps = [(op, derive(keys[places], "op", number)) for number, op in enumerate(self._ops)]
        try:
            views = Views.draw(np.array([(p.height, p.width) for p in pictures]), steps[: self._leading])
        except Misfit as error:
            raise Misfit(places[error.place], str(error)) from None
        for part in _runs(views.window[:, 2:], places):
            here = places[part]
            shape = (len(here), *views.window[part.start, 2:].tolist(), 3)
            in_place = out is not None and out.shape[1:] == shape[1:]
            images = out[here[0] : here[-1] + 1] if out is not None and in_place else np.empty(shape, np.uint8)
            bad |= {places[number]: reason for number, reason in views.render(pictures, part, images).items()}
            try:
                for op, op_keys in steps[self._leading :]:
                    images = op.apply(images, op_keys[part])
            except Misfit as error:
                raise Misfit(here[error.place], str(error)) from None
            if not self.general_steps:
                yield here, images
            else:
                yield from self._finish([p for p in zip(here, images, strict=True) if p[0] not in bad], keys)

    def _finish(self, images: list[tuple[int, np.ndarray]], keys: Keys) -> list[tuple[list[int], np.ndarray]]:
        general, finished = self._general, []
        with global_generators_restored():
            for place, image in images:
                try:
                    finished.append(([place], general(image.copy(), int(keys[place]))[None]))
                except ValueError as error:
                    raise Misfit(place, str(error)) from error
        return finished


def _runs(sizes: np.ndarray, places: list[int]) -> Iterator[slice]:
    """Short runs of neighbours of one size."""
    breaks = np.flatnonzero(np.diff(sizes, axis=0).any(axis=1) | (np.diff(places) != 1)) + 1
    for first, end in pairwise([0, *breaks.tolist(), len(places)]):
        length = max(1, _CHUNK_BYTES // (3 * int(sizes[first].prod())))
        yield from (slice(start, min(start + length, end)) for start in range(first, end, length))
