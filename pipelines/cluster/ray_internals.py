"""Every name that Headrace uses outside Ray's public API. They hold for Ray 2.61, and a test fails if one is gone."""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import ray


def listen_on_loopback() -> None:
    """Ray has an environment variable for this, but it read that when it was imported."""
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False


def detected_limits() -> tuple[int, int]:
    """The CPUs and the bytes of memory that Ray takes this machine to have. It reads only the topmost cgroup."""
    return ray._private.utils.get_num_cpus(override_docker_cpu_warning=True), ray._common.utils.get_system_memory()


def show_raylet_warnings(show: bool) -> None:
    """They reach the console whatever `log_to_driver` says."""
    ray._private.worker._worker_logs_enabled = show


def without_dashboard() -> AbstractContextManager[Any]:
    """Ray starts the dashboard's process even when it is off, and that asks cloud metadata addresses for a provider."""
    return patch("ray._private.services.start_api_server", return_value=(None, None))


class _StaysEmpty(list[str]):
    def extend(self, folders: Iterable[str]) -> None:
        pass


def job_without_driver_folders() -> Any:
    """A `JobConfig` under which Ray does not put the driver's script and working folders first on a worker's path."""
    config = ray.job_config.JobConfig()
    config._py_driver_sys_path = _StaysEmpty()
    return config


def is_console_handler(handler: logging.Handler) -> bool:
    """Whether this is the handler that prints Ray Data's log, and not the one that writes its file."""
    return type(handler).__name__ == "PlainRayHandler"


def has_autoscaler() -> bool:
    """Whether the connected cluster runs Ray's autoscaler v2."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    return is_autoscaler_v2(fetch_from_server=True)
