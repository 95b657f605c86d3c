"""Speeds up the import of Torch, which is the longest part of start-up."""

import gc


def import_torch() -> None:
    """Imports Torch with the garbage collector off, which would spend a fifth of the time on objects that never die."""
    gc.disable()
    try:
        import torch  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
