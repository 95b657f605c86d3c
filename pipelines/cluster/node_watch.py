"""Follows the cluster's nodes, plans the pool anew when they change, and asks an autoscaler for what it lacks."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from pipelines.cluster import nodes, preflight
from pipelines.cluster.nodes import Node
from pipelines.cluster.placement import Demand, Placement, plan_placement

log = logging.getLogger("headrace")

_WATCH_SECONDS = 1
_SETTLE_SECONDS = 5  # wait this long for more new nodes: they come in groups, and each new stream costs a few seconds
_RECHECK_SECONDS = 600  # how long a node that failed its preflight check stays out of the pool


def _nothing() -> None:
    """Does nothing. As a pending task, it shows the autoscaler a demand for CPUs."""


class NodeWatch:
    def __init__(self, demand: Demand, placement: Placement, requirements: preflight.Requirements) -> None:
        self._demand, self._placement, self._requirements = demand, placement, requirements
        self._approved = set(placement.nodes)  # those that need no further preflight check
        self._barred_until: dict[Node, float] = {}
        self._cpu_requests: list[Any] = []

    def follow(self, on_change: Callable[[Placement], None]) -> None:
        """Runs for ever. It reports a lost node at once, and new ones when they have settled."""
        self._ask_for_missing_cpus()
        last_seen, changed_at, planned_on = nodes.alive(), time.monotonic(), None
        while True:
            time.sleep(_WATCH_SECONDS)
            if (alive := nodes.alive()) != last_seen:
                last_seen, changed_at = alive, time.monotonic()
            has_lost = not {*self._placement.nodes, *self._placement.trainers} <= set(alive)
            if self._usable(alive) != planned_on and (has_lost or time.monotonic() > changed_at + _SETTLE_SECONDS):
                try:
                    self._replan(alive, on_change)
                    planned_on = self._usable(alive)
                except RayError as error:
                    log.warning(f"Cannot follow the cluster's change yet: {error}")

    def _usable(self, alive: list[Node]) -> list[Node]:
        return [node for node in alive if self._barred_until.get(node, 0) < time.monotonic()]

    def _replan(self, alive: list[Node], on_change: Callable[[Placement], None]) -> None:
        """Plans the pool on the live nodes that pass their preflight check."""
        while usable := self._usable(alive):
            before, placement = self._placement, plan_placement(self._demand, usable, shrink_to_fit=True)
            if unchecked := [node for node in placement.nodes if node not in self._approved]:
                self._approve_or_bar(unchecked)
                continue
            moves = placement.nodes != before.nodes
            self._placement = placement if moves else replace(before, trainers=placement.trainers)
            on_change(self._placement)
            if moves:
                lost = [str(node) for node in before.nodes if node not in alive]
                reason = f"Lost node {', '.join(lost)}" if lost else "The cluster has changed"
                size = f"{placement.actors} actor(s) on {len(placement.nodes)} node(s)"
                log.log(logging.WARNING if lost else logging.INFO, f"{reason}; going on with {size}.")
                self._ask_for_missing_cpus()
            return

    def _approve_or_bar(self, unchecked: list[Node]) -> None:
        problems = preflight.problems(unchecked, self._requirements)
        self._approved |= set(unchecked) - problems.keys()
        self._barred_until |= dict.fromkeys(problems, time.monotonic() + _RECHECK_SECONDS)
        for problem in problems.values():
            log.warning(f"Leaving a node out of the pool. {problem}")

    def _ask_for_missing_cpus(self) -> None:
        """Shows the autoscaler a pending task for each missing actor. No present node may run these tasks."""
        for request in self._cpu_requests:
            ray.cancel(request)
        task = ray.remote(num_cpus=self._placement.cpus_per_actor or 1, label_selector=nodes.new_cpu_node())(_nothing)
        self._cpu_requests = [task.remote() for _ in range(self._placement.missing_actors)]
