"""The cores and memory that this process may use, which in a container are fewer than the machine has."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from headrace.errors import HeadraceError


def require_linux() -> None:
    if sys.platform != "linux":
        raise HeadraceError("pipe.loader() and engine=local need Linux. Use pipe.feed() and engine=ray here.")


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups, v1 and v2, and of all above them, since a limit on any of those holds."""
    memberships = ["0::/"]
    with suppress(OSError):
        memberships += Path("/proc/self/cgroup").read_text().splitlines()
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 names none
            own = PurePosixPath(path.lstrip("/"))
            for mount in {controllers, controller} if controllers else {""}:
                yield from (Path("/sys/fs/cgroup", mount, folder) for folder in (own, *own.parents))


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each cgroup in which they set a limit. No limit is `max` in v2, and -1 in v1."""
    for folder in _cgroups(controller):
        with suppress(OSError):
            words = [word for name in names for word in (folder / name).read_text().split()]
            if words and all(word.isdigit() for word in words):
                yield list(map(int, words))


def cores() -> int:
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([len(os.sched_getaffinity(0)), *(math.ceil(microseconds / period) for microseconds, period in quotas)])


def memory_bytes() -> int:
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(limit for name in names for (limit,) in _limits("memory", name))])
