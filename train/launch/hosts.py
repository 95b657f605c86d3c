"""Checks that the cluster has room for the ranks, and that their nodes have the code and storage that they need."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import ray

from headrace.config.targets import user_modules
from headrace.errors import HeadraceError
from pipelines.cluster import nodes, preflight
from train.launch.ranks import Ranks
from train.rank.job import Job

log = logging.getLogger("headrace")

_NOTICE_AFTER_SECONDS, _ANSWER_SECONDS = 5, 180


def wait_for_room(ranks: Ranks, *, cpus: float, seconds: float, meanwhile: Callable[[], object]) -> None:
    """Waits up to `seconds` until the ranks' resources can be reserved, then releases them for Ray Train to take.

    `cpus` is for each rank. `meanwhile` is called about once a second, and may raise to end the wait.
    """
    wanted = f"{ranks.world_size} rank(s) of {cpus:g} CPU(s)"
    if ranks.gpus:
        wanted += " and a GPU"
    wanted += "".join(f", on nodes labelled {name}={value}" for name, value in ranks.labels.items())
    began, has_logged = time.monotonic(), False
    with nodes.reserving([{"CPU": cpus, "GPU": ranks.gpus}] * ranks.world_size, ranks.labels) as has_room:
        while not has_room(1):
            meanwhile()
            if time.monotonic() > began + seconds:
                raise HeadraceError(
                    f"The cluster has found no room for {wanted}, in scale.wait_seconds={seconds:g}. "
                    "Lower scale.workers, end other jobs, or add nodes; `ray status` shows what is in use."
                )
            if not has_logged and time.monotonic() > began + _NOTICE_AFTER_SECONDS:
                log.info(f"Waiting up to scale.wait_seconds={seconds:g} for room for {wanted}.")
                has_logged = True


def check(job: Job, hosts: Sequence[nodes.Node]) -> None:
    """Raises unless every host has the job's code, and reaches `run.dir` and any weights that the job starts from."""
    settings, run = job.settings, job.run
    targets = [settings.task.objective, {"_target_": settings.model.target}, settings.optimizer, settings.schedule]
    init_from = None if job.step_range.start_step else settings.model.init_from  # a resume reads its checkpoint
    readable = {"model.init_from": (init_from, None)} if init_from else {}
    requirements = preflight.Requirements(
        storage=run.storage, code=preflight.code_versions(user_modules(targets), training=True), readable=readable
    )
    preflight.check(hosts, requirements, {f"run.dir={run}": run.url})


def _gpu_problem() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # Ray may hide the GPUs from a task that reserves none
        del os.environ["CUDA_VISIBLE_DEVICES"]
    from headrace.loader.gpus import why_unusable

    return why_unusable()


def check_gpus(hosts: Sequence[nodes.Node]) -> None:
    """Raises if Torch cannot use a host's GPUs. The ranks would otherwise just seem to be lost, again and again."""
    calls = {nodes.pinned(_gpu_problem, node, max_calls=1, max_retries=0).remote(): node for node in hosts}
    for call in ray.wait(list(calls), num_returns=len(calls), timeout=_ANSWER_SECONDS)[0]:
        with suppress(ray.exceptions.RayError):  # a node that has died is the supervisor's to notice
            if problem := ray.get(call):
                raise HeadraceError(f"Node {calls[call]} {problem} To train on the CPU, set scale.gpus_per_worker=0.")
