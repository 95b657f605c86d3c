"""Reduces 16-bit pixels to 8 bits. A file does not say how many of the 16 its camera or scanner used."""

import logging

import numpy as np

from headrace.errors import BadRow

log = logging.getLogger("headrace")

_MOST_SUSPECT_BITS = 14


class BitDepth:
    """The setting `data.image_bits`. If that is 16, it warns once of an image that would come out nearly black."""

    def __init__(self, bits: int = 16, *, warns: bool = True) -> None:
        self.bits, self._has_warned = bits, not warns

    def reduced(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the highest 8 of the bits in use."""
        largest = int(pixels.max())
        if largest >> self.bits:
            raise BadRow(f"it has the value {largest}, which is too large for data.image_bits={self.bits}")
        if self.bits == 16 and 0 < largest < 2**_MOST_SUSPECT_BITS and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"A 16-bit image has no value above {largest}, so it comes out nearly black. If your images use "
                f"fewer bits, say how many, as in data.image_bits={max(8, largest.bit_length())}."
            )
        return (pixels >> self.bits - 8).astype(np.uint8)
