"""Runs items through a Ray Data actor pool, and bounds its retries. Streams and table jobs both use it."""

import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import ray

from headrace.batching.crash_isolation import check_retries
from pipelines.cluster import nodes, ray_internals
from pipelines.cluster.placement import Placement

if TYPE_CHECKING:
    import ray.data

log = logging.getLogger("headrace")


def dataset_of(items: list[Any], *, verbose: bool) -> "ray.data.Dataset":
    """Returns a dataset with a block for each item, and no progress bar.

    Unless `verbose`, Ray Data's console log is turned off too, since it would bury Headrace's own. Its log file stays.
    """
    import ray.data

    # Not `from_arrow`, which runs a task for each block and so waits for a whole free CPU.
    dataset = ray.data.from_items(items, override_num_blocks=len(items))
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
    for handler in logging.getLogger("ray.data").handlers:
        if not verbose and ray_internals.is_console_handler(handler):
            handler.setLevel(logging.CRITICAL)
    return dataset


def map_on_pool(
    dataset: "ray.data.Dataset", actor: type, *arguments: Any, placement: Placement, in_flight: int, at_once: int = 1
) -> "ray.data.Dataset":
    """Lazily maps each block with a pool of `actor(*arguments)`. Each actor is sent `in_flight` blocks at a time.

    It is called with up to `at_once` of those, each on a thread.
    """
    threads: dict[str, Any] = {"max_concurrent_calls_per_actor": at_once, "enable_true_multi_threading": True}
    options = threads if at_once > 1 else {}
    return dataset.map_batches(
        actor,
        fn_constructor_args=arguments,
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=placement.actors, max_tasks_in_flight_per_actor=in_flight, **options),
        num_cpus=placement.cpus_per_actor,
        label_selector=nodes.among(placement.nodes),
    )


class Retries:
    """Counts a pool actor's attempts at work that may have killed it. Each actor makes one as it starts.

    Ray Data restarts an actor that dies, and would give it the same work for ever. Only the first `in_flight` pieces
    after a restart are suspects, since the dead actor had been sent no more. The monitor keeps the counts.
    """

    def __init__(self, monitor: Any, *, in_flight: int) -> None:
        self._monitor = monitor
        self._suspects_left = in_flight if ray.get_runtime_context().was_current_actor_reconstructed else 0
        if self._suspects_left:
            log.warning("An actor of the pool died, and has been restarted.")

    @contextmanager
    def attempt(self, work: Hashable, name: str) -> Iterator[bool]:
        """Wraps one piece of work, and yields whether to isolate crashes by first trying its rows in a child process.

        Raises, calling the work `name`, once it has killed its actor repeatedly in spite of that.
        """
        if not self._suspects_left:
            yield False
            return
        self._suspects_left -= 1
        check_retries(ray.get(self._monitor.attempt.remote(work)), name)
        yield True
        self._monitor.attempted.remote(work)
