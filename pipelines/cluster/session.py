"""Connects to the user's Ray cluster, or starts a private one that stays on this machine."""

import logging
import os
import resource
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil
import ray

from headrace.config.pipeline_settings import Ray
from headrace.errors import HeadraceError, first_line
from headrace.imports import application
from headrace.local import machine
from pipelines.cluster import nodes, ray_internals, reaper, user_code

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_FEWEST_OPEN_FILES = 128
_OBJECT_STORE_SHARE = 0.3  # of the memory, as by Ray's own default
_PRIVATE_CLUSTER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only; it works on Linux too
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_free_objects_period_milliseconds": "0",  # blocks then reuse warm pages; fresh ones cost more than their copy
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
# With no dashboard, nobody reads these, and on two cores they take a few percent.
_NO_TELEMETRY = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}


def _worker_variables() -> dict[str, str]:
    """Returns the environment variables that every worker needs, on a private cluster or on the user's."""
    # A row store reads a window at a time. By default, Arrow would give its memory back to Linux in each pause.
    reuse = {"MIMALLOC_PURGE_DELAY": os.environ.get("MIMALLOC_PURGE_DELAY", "10000")}
    return {"NO_ALBUMENTATIONS_UPDATE": "1"} | reuse | application.environment_for_workers()


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    """Sets these environment variables until the context ends."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def on_loopback() -> Iterator[None]:
    """Makes a node started in this context listen on loopback only, and its workers import what this process does."""
    ray_internals.listen_on_loopback()
    import_paths = {
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in application.path_for_workers()),
    }
    quiet = {name: value for name, value in _NO_TELEMETRY.items() if name not in os.environ}
    with _environment(_worker_variables() | _PRIVATE_CLUSTER | quiet | import_paths):
        yield


def _make_token() -> None:
    """Makes an auth token for this process and its children alone, unless one is set. Ray would keep one in HOME."""
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


@contextmanager
def private_head() -> Iterator[None]:
    """Makes a head node started in this context listen on loopback only, and call no other host.

    Ray 2.61's dashboard process asks cloud metadata addresses for its provider, even with the dashboard and usage
    statistics off, unless its HOME holds a cluster config. So the head gets a HOME of its own.
    """
    _make_token()
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        with on_loopback(), _environment({"HOME": folder}):
            yield


def check_open_files() -> None:
    """Raises if this process may open so few files that Ray would abort or hang in connecting."""
    if 0 <= (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < _FEWEST_OPEN_FILES:
        raise HeadraceError(f"This process may open only {limit} files, too few for Ray. Raise it: `ulimit -n 4096`.")


def _limits_that_ray_misses() -> dict[str, int]:
    """Options for `ray.init` that keep a private cluster within a Slurm job's or a service's cores and memory."""
    if sys.platform != "linux":
        return {}
    (cpus, memory_bytes), options = ray_internals.detected_limits(), {}
    if machine.cores() < cpus:
        options["num_cpus"] = machine.cores()
    if machine.memory_bytes() < memory_bytes:
        options["object_store_memory"] = int(_OBJECT_STORE_SHARE * machine.memory_bytes())
    return options


def join_or_start(config: Ray, modules: Iterable[str] = (), object_store_bytes: int | None = None) -> None:
    """Joins the cluster at `ray.address`, or else starts a private one. Does nothing if Ray is connected already.

    `modules` are the user's, which a joined cluster may lack. `object_store_bytes` applies only to a private one.
    """
    if ray.is_initialized():
        return
    check_open_files()
    options: dict[str, Any] = {
        "log_to_driver": config.verbose,
        "logging_level": logging.INFO if config.verbose else logging.ERROR,
    }
    ray_internals.show_raylet_warnings(config.verbose)
    if application.could_be_hidden_from_workers():
        options["job_config"] = ray_internals.job_without_driver_folders()
    if config.address:
        _join(config.address, modules, options)
        return
    _make_token()
    options |= _limits_that_ray_misses()
    if object_store_bytes:
        options["object_store_memory"] = object_store_bytes
    # This leaves out the dashboard process rather than use `private_head`, which changes HOME. Giving the workers their
    # HOME back would take a runtime environment, with which each of them imports Ray twice.
    with on_loopback(), _environment(reaper.start()), ray_internals.without_dashboard():
        ray.init("local", include_dashboard=False, **options)


def _join(address: str, modules: Iterable[str], options: dict[str, Any]) -> None:
    """Connects to a running cluster, and sends its workers the modules that are not installed."""
    environment = {"env_vars": _worker_variables(), "py_modules": user_code.uploads(modules)}
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit() and "/" not in host:  # Ray would keep trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise HeadraceError(
            f"Nothing answers at ray.address={address} ({error}). Start the cluster, or unset it."
        ) from None
    try:
        with on_loopback() if address.startswith(("127.", "localhost")) else nullcontext():
            ray.init(address, runtime_env={name: value for name, value in environment.items() if value}, **options)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        cause = first_line(error).rstrip(".")
        raise HeadraceError(f"Cannot join ray.address={address}, which takes HOST:PORT or auto: {cause}.") from None


def is_private(config: Ray) -> bool:
    """Whether the cluster is one node, which shares this process's code and files."""
    return not config.address and len(ray.nodes()) == 1 and nodes.all_on_loopback()


def end(status: int) -> NoReturn:
    """Ends this process, after every process that it started.

    `ray.shutdown` is no use here: with a thread still blocked on Ray, it can crash or wait for long.
    A cluster that outlives us frees a job's actors when its driver goes.
    """
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), sys.stderr.fileno())  # Ray complains as its node disappears
    children = psutil.Process().children(recursive=True)
    for process in children:  # suspended first, so that none starts another or takes us down with it
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    children += psutil.Process().children(recursive=True)
    for process in children:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(children, timeout=3)
    os._exit(status)
