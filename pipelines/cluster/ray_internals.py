"""Every name that Headrace uses outside Ray's public API. They hold for Ray 2.61: check each on an upgrade."""

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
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


@contextmanager
def without_helper_processes(*, keeps_logs: bool) -> Iterator[None]:
    """Leaves out what a private cluster has no use for: the dashboard, the autoscaler, and the relay of workers' logs.

    Ray starts the first even with the dashboard off, and it asks cloud metadata addresses for the provider.
    """
    with ExitStack() as patches:
        patches.enter_context(patch("ray._private.services.start_api_server", return_value=(None, None)))
        for method in ["start_monitor", *["start_log_monitor"] * (not keeps_logs)]:
            patches.enter_context(patch(f"ray._private.node.Node.{method}"))
        yield


def trainer_without_torch(function: Callable[..., None], *, torch_config: Any, **options: Any) -> Any:
    """Builds `TorchTrainer`'s base class, which does the same given a backend, and does not import Torch."""
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    return DataParallelTrainer(function, backend_config=torch_config, **options)


def without_train_helpers(trainer: Any, *, is_private: bool) -> None:
    """Keeps Ray Train from starting an actor for `datasets`, which it is not given. Each actor costs seconds.

    A private cluster ends with the driver, so it also needs none to free the ranks' resources after a crash. Nor does
    it need the one that passes requests on to an autoscaler, for which the ranks would wait.
    """
    idle = {"DatasetsCallback", *["PlacementGroupCleanerCallback"] * is_private}
    callbacks = [own for own in trainer._create_default_callbacks() if type(own).__name__ not in idle]
    trainer._create_default_callbacks = lambda: callbacks
    if is_private:
        run_controller = trainer._initialize_and_run_controller

        def run_without_requests(*, scaling_policy: Any, **arguments: Any) -> Any:
            scaling_policy._send_resource_request = scaling_policy._maybe_send_resource_request = _nothing
            scaling_policy._cancel_resource_request = _nothing
            return run_controller(scaling_policy=scaling_policy, **arguments)

        trainer._initialize_and_run_controller = run_without_requests


def without_data_helpers() -> None:
    """Keeps this process's datasets from starting the actors that serve a dashboard and an autoscaler.

    It is for a private cluster, which has neither, and for a process that runs only Headrace's datasets.
    """
    from ray.data import ExecutionResources

    patch.multiple(
        "ray.data._internal.stats._StatsManager",
        gen_dataset_id_from_stats_actor=lambda: uuid.uuid4().hex,
        register_dataset_to_stats_actor=_nothing,
        update_execution_metrics=_nothing,
        update_iteration_metrics=_nothing,
    ).start()
    resources = ExecutionResources.from_resource_dict(ray.cluster_resources())
    fixed = SimpleNamespace(
        try_trigger_scaling=_nothing, on_executor_shutdown=_nothing, get_total_resources=lambda: resources
    )
    patch("ray.data._internal.execution.streaming_executor.create_cluster_autoscaler", lambda *_, **__: fixed).start()


def _nothing(*_: Any, **__: Any) -> None:
    pass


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
