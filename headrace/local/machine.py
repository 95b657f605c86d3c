"""The cores and memory that this process may use, which in a container are fewer than the machine has."""

import math
import os
import sys
from pathlib import Path

import psutil

from headrace.errors import HeadraceError


def require_linux() -> None:
    if sys.platform != "linux":
        raise HeadraceError("pipe.loader() and engine=local need Linux. Use pipe.feed() and engine=ray here.")


def _cgroup_limit(name: str) -> list[int]:
    """The numbers in a file of cgroup v2, or none if it sets no limit."""
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else ["max"]
    return [] if words[0] == "max" else list(map(int, words))


def cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    if quota := _cgroup_limit("cpu.max"):
        microseconds, period = quota
        return min(allowed, math.ceil(microseconds / period))
    return allowed


def memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *_cgroup_limit("memory.max")])
