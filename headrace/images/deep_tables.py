"""Finds out whether a table's 16-bit images use all their bits. One image cannot tell, since it may just be dark."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from headrace.errors import BadRow, HeadraceError
from headrace.images.cells import CellReader
from headrace.images.codecs.decode import StoredImage, may_have_16_bits
from headrace.images.codecs.depth import WatchedDepth
from headrace.lake.source import Source
from headrace.samples.base import SplitTable
from headrace.samples.rows import Rows

# Every table of images pays for the glance. Only one in which it finds dim 16-bit images pays for the survey.
_GLANCED_ROWS, _GLANCED_BYTES = 16, 32 * 2**20
_SURVEYED_ROWS = 512


def uses_16_bits(table: SplitTable, cells: CellReader, max_pixels: int, *, training_does: bool) -> bool:
    """Whether a sample of the split has a bright 16-bit image. Raises if it has only dim ones.

    After bright training images, a few dim validation images are taken to be dark by chance.
    """
    depth, _ = _watch(_glance(table, cells.column), cells, max_pixels)
    if depth.is_bright or not depth.count:
        return depth.is_bright
    depth, count = _watch(table.read_spread(cells.column, _SURVEYED_ROWS), cells, max_pixels)
    if depth.is_dim and depth.count >= (_GLANCED_ROWS if training_does else min(2, count)):
        raise HeadraceError(
            f"None of {depth.count} 16-bit images from all over the table is brighter than {depth.largest}, so they "
            f"would come out nearly black. {depth.advice}"
        )
    return depth.is_bright


def _glance(table: SplitTable, column: str) -> Iterator[Rows]:
    """A few rows, from as many row groups as are quick to read."""
    reader, sizes = Source(table.index.only([column]), table.storage), table.index.column("bytes")
    count = int(np.clip(_GLANCED_BYTES // max(1, sizes.mean()), 1, min(len(sizes), _GLANCED_ROWS // 4)))
    rows, groups = table.index.column("rows"), np.linspace(0, len(sizes) - 1, count, dtype=np.int64).tolist()
    wanted = {own: np.unique(np.linspace(0, rows[own] - 1, _GLANCED_ROWS // count, dtype=np.int64)) for own in groups}
    return map(Rows.of, reader.read_some(wanted))


def _watch(sample: Iterable[Rows], cells: CellReader, max_pixels: int) -> tuple[WatchedDepth, int]:
    """Decodes images until one is bright. Returns what was seen, and the number of rows."""
    depth, count = WatchedDepth(), 0
    for rows in sample:
        count += len(rows)
        for cell in filter(may_have_16_bits, cells(rows)):
            with suppress(BadRow, MemoryError):  # the row's batch reports those
                image = StoredImage(cell, max_pixels=max_pixels, fast=True, depth=depth)
                image.crop((0, 0, image.height, image.width))
            if depth.is_bright:
                return depth, count
    return depth, count
