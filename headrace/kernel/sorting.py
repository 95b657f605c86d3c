"""An argsort for hashes and row ids, which the kernel does several times as fast as NumPy."""

import numpy as np

from headrace.kernel import library

_FEWEST_KEYS = 2**11  # below this, NumPy is quicker
_MOST_KEYS = 2**31


def argsort(keys: np.ndarray) -> np.ndarray:
    """As `np.argsort`, for uint64 keys or int64 keys that are not negative. Equal keys may come in any order."""
    if not (_FEWEST_KEYS <= len(keys) < _MOST_KEYS and keys.itemsize == 8 and library.find()):
        return np.argsort(keys)
    order = np.empty(len(keys), np.int64)
    library.call("argsort", len(keys), np.ascontiguousarray(keys), order, np.empty_like(order))
    return order
