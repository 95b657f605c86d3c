"""Keeps decoders from printing. What is wrong with a file is told once, as the reason why its row is bad."""

import ctypes
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import cv2
from PIL import Image

_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def without_warnings() -> Iterator[None]:
    """One thread at a time: two that overlapped in `catch_warnings` could leave every warning off for good."""
    with _lock, warnings.catch_warnings(action="ignore"):
        yield


@cache
def silence_libtiff() -> None:
    """Pillow turns off libtiff's warnings, but not its errors, and logs one of its own. Both still raise."""
    logging.getLogger("PIL.TiffImagePlugin").addFilter(lambda record: record.levelno < logging.ERROR)
    with suppress(OSError, AttributeError):  # a build of Pillow may have no libtiff, or hide it
        ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)


@cache
def silence_opencv() -> None:
    """Its log has one level for the whole process, so a level that the user has asked for is left alone."""
    if "OPENCV_LOG_LEVEL" not in os.environ:
        # OpenCV 4.11 has this function only at its top level.
        getattr(cv2.utils, "logging", cv2).setLogLevel(0)
