"""Counter-based randomness: a draw is a hash of what it is for.

Nothing here holds state or uses NumPy's generators, whose streams may change between its releases.
"""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from headrace.kernel.sorting import argsort

Keys = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(x: Keys) -> Keys:
    """SplitMix64's finaliser, a bijection on 64-bit integers."""
    x = x ^ (x >> np.uint64(30))
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def derive(*parts: int | str | np.ndarray) -> Keys:
    """Hashes a seed, a purpose, row ids and the like into keys, mixing in each part separately.

    Array parts broadcast, and the result has at least one axis: `derive(keys, "flip")` gives a new key for each key.
    """
    keys = np.zeros(1, np.uint64)
    for part in parts:
        if isinstance(part, str):
            part = int.from_bytes(blake2b(part.encode(), digest_size=8).digest(), "little")
        keys = _mix(_mix(keys + _GOLDEN) ^ np.asarray(part).astype(np.uint64))
    return keys


def uniform(keys: Keys, count: int) -> NDArray[np.float64]:
    """`count` draws in [0, 1) for each key, shape (keys, count). A larger count only appends columns."""
    counters = np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN
    return (_mix(keys[:, None] + counters) >> np.uint64(11)) * 2.0**-53


def normal(keys: Keys, count: int) -> NDArray[np.float64]:
    """`count` standard normal draws for each key, by the Box-Muller transform."""
    draws = uniform(keys, 2 * count)
    return np.sqrt(-2 * np.log1p(-draws[:, ::2])) * np.cos(2 * np.pi * draws[:, 1::2])


def beta(keys: Keys, alpha: float) -> NDArray[np.float64]:
    """One draw from Beta(alpha, alpha) for each key. Above 1/2, Ulrich's method needs no rejection."""
    if alpha > 0.5:
        radius, angle = uniform(keys, 2).T
        return (1 + np.sqrt(1 - radius ** (2 / (2 * alpha - 1))) * np.cos(2 * np.pi * angle)) / 2
    # Jöhnk's method, in logarithms. At least three attempts in four are accepted, so 24 are enough.
    first, second = np.log1p(-uniform(keys, 48)).reshape(len(keys), 2, -1).swapaxes(0, 1) / alpha
    sums = np.logaddexp(first, second)
    return np.exp(first - sums)[np.arange(len(keys)), (sums <= 0).argmax(axis=1)]


def short_draws(keys: Keys, count: int) -> NDArray[np.uint16]:
    """`count` 16-bit draws for each key. One hash gives four, so a draw for every token is cheaper than `uniform`."""
    counters = np.arange(1, -(-count // 4) + 1, dtype=np.uint64) * _GOLDEN
    return _mix(keys[:, None] + counters).astype("<u8", copy=False).view("<u2")[:, :count]


def apportion(weights: np.ndarray, total: int, key: Keys) -> NDArray[np.int64]:
    """How often each item comes up in `total` weighted draws: its expected count, rounded up or down at random."""
    ends = np.cumsum(weights, dtype=np.float64)
    reached = np.floor(ends / ends[-1] * total + uniform(key, 1)[0, 0]).astype(np.int64)
    return np.diff(np.minimum(reached, total), prepend=0)


def permutation(key: Keys, count: int) -> NDArray[np.int64]:
    """A permutation of `range(count)`. The hashes never tie, so any sort gives the same one."""
    return argsort(_mix(key + np.arange(count, dtype=np.uint64) * _GOLDEN))
