"""Seeds and restores the generators that users' code may draw from without being given them.

Those are the global ones of Python, NumPy, Torch and OpenCV, and the one that each albumentations object keeps.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

# What every albumentations object draws from on this thread in place of its own, by the name of its attribute.
_lent: ContextVar[dict[str, Any] | None] = ContextVar("lent", default=None)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Puts the generators' states back on exit, so that building a batch does not disturb the caller's own draws."""
    torch, lent = sys.modules.get("torch"), _lent.get()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        _lent.set(lent)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


def seed_globals(key: int) -> None:
    """Seeds Python's and NumPy's generators from a 64-bit key, and Torch's CPU generator if Torch is imported."""
    random.seed(key ^ 1)
    np.random.seed([key >> 32, key & 0xFFFFFFFF])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)


def seeded_libraries() -> list[str]:
    """Those that `seed_generators` would reach now."""
    return [name for name in ("torch", "cv2", "albumentations") if name in sys.modules]


def seed_generators(key: int) -> None:
    """Seeds all the generators of the libraries that are imported. Call it within `generators_restored`."""
    seed_globals(key)
    if cv2 := sys.modules.get("cv2"):
        cv2.setRNGSeed(key >> 33)
    if "albumentations" in sys.modules:
        lend_to_albumentations(np.random.default_rng([key, 1]), random.Random(key ^ 2))


@contextmanager
def seeded(key: int) -> Iterator[None]:
    with generators_restored():
        seed_generators(key)
        yield


def lend_to_albumentations(rng: np.random.Generator, python_rng: random.Random) -> None:
    """Has every albumentations object draw from these, even one that a user's function hides or builds anew."""
    _intercept_albumentations()
    _lent.set({"random_generator": rng, "py_random": python_rng})


@cache
def _intercept_albumentations() -> None:
    """albumentations 2 has no global generator, so its objects' two attributes become properties."""

    def intercepted(name: str) -> property:
        return property(
            lambda self: (_lent.get() or vars(self))[name], lambda self, value: vars(self).update({name: value})
        )

    albumentations = sys.modules["albumentations"]
    for base in (albumentations.BasicTransform, albumentations.BaseCompose):
        for name in ("random_generator", "py_random"):
            setattr(base, name, intercepted(name))
