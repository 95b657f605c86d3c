"""Seeds and restores the global generators of Python, NumPy and Torch, which users' code may draw from."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def generators_restored() -> Iterator[None]:
    """So that asking for a batch disturbs no notebook."""
    torch = sys.modules.get("torch")
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


def seed_generators(key: int) -> None:
    """Torch's too, if something has imported it."""
    random.seed(key ^ 1)
    np.random.seed([key >> 32, key & 0xFFFFFFFF])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)
