"""The cluster's nodes, which of them train, and whether more can come."""

import ipaddress
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import ray

from headrace.config import pipeline_settings
from pipelines.cluster import ray_internals
from pipelines.cluster.node import ROLE, Node

log = logging.getLogger("headrace")

_NODE_ID = "ray.io/node-id"


def alive() -> list[Node]:
    """Returns the live nodes that offer CPUs, sorted by id. A head node may offer none."""
    return sorted(
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["Resources"]["CPU"],
            node["Resources"].get("GPU", 0),
            node["Resources"].get("object_store_memory", 0),
            node["Labels"].get(ROLE) == "train",
        )
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    )


def among(nodes: Iterable[Node]) -> dict[str, str]:
    """Returns a Ray label selector that matches only these nodes."""
    return {_NODE_ID: f"in({','.join(node.id for node in nodes)})"}


def pinned(code: Any, node: Node | None = None, **options: Any) -> Any:
    """Wraps a function or class with `ray.remote`, to run on `node`, or by default on the caller's node.

    The task or actor reserves no CPU, and stays out of a Tune trial's placement group.
    """
    selector = {_NODE_ID: node.id if node else ray.get_runtime_context().get_node_id()}
    return ray.remote(num_cpus=0, label_selector=selector, scheduling_strategy="DEFAULT", **options)(code)


@contextmanager
def reserving(bundles: list[dict[str, float]], selector: dict[str, str]) -> Iterator[Callable[[float], bool]]:
    """Asks Ray for these resources until the context ends. An autoscaler sees the request meanwhile.

    Yields a function that waits up to a number of seconds, and returns whether Ray has found the room.
    """
    group = ray.util.placement_group(bundles, bundle_label_selector=[selector] * len(bundles) if selector else None)
    try:
        yield group.wait
    finally:
        ray.util.remove_placement_group(group)


def at_least_one(config: pipeline_settings.Ray, seconds: float) -> list[Node]:
    """Returns `alive()`. If there is no such node yet, it first waits up to `seconds` for an autoscaler to add one."""
    if not alive() and can_grow(config):
        log.info("Waiting for the autoscaler to start a CPU node.")
        with reserving([{"CPU": 1}], {ROLE: "!train"}) as has_room:
            has_room(seconds)
    return alive()


def new_cpu_node() -> dict[str, str]:
    """Returns a label selector for a node that is not here yet and not labelled to train; an autoscaler must add it."""
    return {_NODE_ID: f"!in({','.join(node.id for node in alive())})", ROLE: "!train"}


def all_on_loopback() -> bool:
    return all(ipaddress.ip_address(n["NodeManagerAddress"]).is_loopback for n in ray.nodes() if n["Alive"])


def can_grow(config: pipeline_settings.Ray) -> bool:
    """Whether an autoscaler may add nodes. With `ray.autoscaler=auto`, a cluster at `ray.address` is asked."""
    if config.autoscaler != "auto":
        return config.autoscaler
    return bool(config.address) and ray_internals.has_autoscaler()
