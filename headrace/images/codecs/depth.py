"""Reduces 16-bit pixels to 8 bits. A file does not say how many of the 16 its camera or scanner used."""

import numpy as np

from headrace.errors import BadRow

_MOST_DIM_BITS = 14
_PIXELS_PER_OUTLIER = 1000


def _brightest(pixels: np.ndarray) -> int:
    """The largest value, apart from the few that a sensor's hot pixels may have."""
    place = pixels.size - 1 - pixels.size // _PIXELS_PER_OUTLIER
    return int(np.partition(pixels, place, axis=None)[place])


class BitDepth:
    """The setting `data.image_bits`."""

    def __init__(self, bits: int = 16) -> None:
        self.bits = bits

    def reduced(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the highest 8 of the bits in use. Hot pixels become white."""
        if self.bits < 16 and (largest := int(pixels.max())) >> self.bits:
            if _brightest(pixels) >> self.bits:
                raise BadRow(f"it has the value {largest}, which is too large for data.image_bits={self.bits}")
            pixels = np.minimum(pixels, 2**self.bits - 1)
        return (pixels >> self.bits - 8).astype(np.uint8)


class WatchedDepth(BitDepth):
    """Takes all 16 bits, and notes how many images it was given and the largest value in them."""

    count = largest = 0

    def reduced(self, pixels: np.ndarray) -> np.ndarray:
        self.count, self.largest = self.count + 1, max(self.largest, _brightest(pixels))
        return super().reduced(pixels)

    @property
    def is_bright(self) -> bool:
        return self.largest >= 2**_MOST_DIM_BITS

    @property
    def is_dim(self) -> bool:
        return self.largest > 0 and not self.is_bright

    @property
    def advice(self) -> str:
        bits = max(8, self.largest.bit_length() + self.largest.bit_length() % 2)  # sensors have an even number
        return f"Set data.image_bits={bits} if that is how many bits are in use, or data.image_bits=16 to keep it dark."
