"""Loads the build of the kernel that suits this processor. Each caller also has a way to work without one."""

import ctypes
import logging
import os
import sys
from functools import cache
from typing import Any

import numpy as np

from headrace.errors import HeadraceError
from headrace.kernel import build

log = logging.getLogger("headrace")

_BUILDS = {"auto": ("avx2", "portable"), "portable": ("portable",), "off": ()}  # by HEADRACE_KERNEL, the best first


def load(variant: str) -> ctypes.CDLL | None:
    """Returns one build of the kernel, or None if it was not built or cannot run here."""
    try:
        portable = ctypes.CDLL(str(build.FOLDER / build.file_name("portable")))
        if variant == "portable":
            return portable
        portable.has_avx2.restype = ctypes.c_bool
        return ctypes.CDLL(str(build.FOLDER / build.file_name(variant))) if portable.has_avx2() else None
    except OSError:
        return None


@cache
def find() -> ctypes.CDLL | None:
    """Returns the fastest build that `HEADRACE_KERNEL` allows, or None if there is none."""
    choice = os.environ.get("HEADRACE_KERNEL") or "auto"
    if choice not in _BUILDS:
        raise HeadraceError(f"HEADRACE_KERNEL={choice} must be auto, portable or off.")
    return next(filter(None, map(load, _BUILDS[choice])), None)


@cache
def say_if_missing() -> None:
    """Warns, once in a process, if the kernel was not built."""
    if not find() and os.environ.get("HEADRACE_KERNEL") != "off":
        log.warning(
            "Headrace's compiled kernel is not built, so the same batches take longer to make. With a C compiler, run "
            f"`{sys.executable} -m headrace.kernel.build`."
        )


def call(name: str, *arguments: np.ndarray | int) -> None:
    """Calls a function of the kernel, with the GIL released. An array goes as its address, an integer as int64."""
    converted: list[Any] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            assert argument.flags.c_contiguous
            converted.append(ctypes.c_void_p(argument.ctypes.data))
        else:
            converted.append(ctypes.c_int64(argument))
    getattr(find(), name)(*converted)
