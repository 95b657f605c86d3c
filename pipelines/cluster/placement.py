"""Decides on which nodes the pool and the row stores run, and how large the pool is."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from headrace.config.pipeline_settings import Loader
from headrace.errors import HeadraceError
from pipelines.cluster.nodes import Node, among, reserving
from pipelines.cluster.resources import LEAST_CPUS, reservable, share_cpus

log = logging.getLogger("headrace")

_RESERVING_SECONDS = 3
_RANKS_OF_A_STREAM = 8


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a run asks of its cluster."""

    loader: Loader
    ranks: int
    cpus_per_rank: float | Literal["auto"] | None = None  # None if the user starts the ranks, and not Headrace
    on_gpu: bool = True
    can_grow: bool = False  # whether an autoscaler may add nodes
    parts: int = 1  # how many runs share the cluster

    def cpus_of(self, nodes: Sequence[Node]) -> float:
        """Returns this run's share of these nodes' CPUs."""
        return sum(node.cpus for node in nodes) / self.parts


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The nodes on which the pool and its row stores run, and the CPUs that each actor and each rank reserves."""

    nodes: tuple[Node, ...]
    actors: int
    cpus_per_actor: float
    cpus_per_rank: float
    missing_actors: int  # asked for, but with no CPU yet
    apart: bool  # whether the pool's nodes are separate from the trainer nodes
    trainers: tuple[Node, ...] = ()

    def share(self, stream: int, streams: int) -> "Placement":
        """The part of the pool that serves one of several streams.

        Like nodes are cut into as many equal groups as the streams can be, so that a stream and its lanes have nodes of
        their own. Otherwise every stream has actors on all of them.
        """
        are_alike = len({node.cpus for node in self.nodes}) == 1
        groups = math.gcd(len(self.nodes), streams) if are_alike and self.apart else 1
        group, size = stream * groups // streams, len(self.nodes) // groups
        actors = (stream + 1) * self.actors // streams - stream * self.actors // streams
        # After the loss of nodes there may be more streams than CPUs.
        reserved = self.cpus_per_actor if self.actors >= streams else 0
        return replace(self, nodes=self.nodes[group * size :][:size], actors=max(1, actors), cpus_per_actor=reserved)


def plan_placement(demand: Demand, nodes: Sequence[Node], *, shrink_to_fit: bool = False) -> Placement:
    """Places the pool on the nodes that don't train; or on all, if all train or `loader.on_trainer_nodes` is set.

    Raises if the actors or the ranks do not fit. With `shrink_to_fit`, the pool shrinks instead.
    """
    if not nodes:
        raise HeadraceError("No node of the cluster offers a CPU. Add one, or start Ray with --num-cpus above 0.")
    loader = demand.loader
    ranks_are_ours = demand.cpus_per_rank is not None
    trainers = [node for node in nodes if node.trains(on_gpu=demand.on_gpu)]
    others = [node for node in nodes if node not in trainers]
    apart = bool(trainers and others) and not loader.on_trainer_nodes
    pool_nodes = others if apart else nodes
    cpus = demand.cpus_of(pool_nodes)

    missing_actors = 0
    if demand.can_grow and loader.actors != "auto":
        # Actors are not squeezed into fractions of a CPU, since the autoscaler can be asked for those that don't fit.
        cpus_per_actor = 1 if loader.cpus_per_actor == "auto" else loader.cpus_per_actor
        missing_actors = max(0, loader.actors - max(1, int(cpus / cpus_per_actor)))
        loader = loader.model_copy(update={"actors": loader.actors - missing_actors})
    shares = share_cpus(
        cpus,
        loader,
        ranks=0 if apart else demand.ranks,
        cpus_per_rank=demand.cpus_per_rank or "auto",
        ranks_are_ours=ranks_are_ours,
        shrink_to_fit=shrink_to_fit,
    )
    cpus_per_rank = shares.cpus_per_rank
    if trainers and demand.cpus_per_rank == "auto":
        trainers_offer = reservable(demand.cpus_of(trainers) / demand.ranks) or LEAST_CPUS
        cpus_per_rank = min(1 if apart else cpus_per_rank, trainers_offer)

    if not shrink_to_fit:
        _check_fit(pool_nodes, shares.actors, shares.cpus_per_actor, "loader.actors", "loader.cpus_per_actor")
        if ranks_are_ours and not demand.can_grow:
            _check_fit(trainers or nodes, demand.ranks, cpus_per_rank, "scale.workers", "scale.cpus_per_worker")
    return Placement(
        nodes=tuple(pool_nodes),
        actors=shares.actors,
        cpus_per_actor=shares.cpus_per_actor,
        cpus_per_rank=cpus_per_rank,
        missing_actors=missing_actors,
        apart=apart,
        trainers=tuple(trainers),
    )


def count_streams(placement: Placement, demand: Demand) -> int:
    """One for each trainer node that the ranks need, as long as each can have an actor of its own."""
    most_ranks = max(
        (node.gpus if demand.on_gpu and node.gpus else node.cpus for node in placement.trainers), default=0
    )
    if not most_ranks:  # no trainer node is up yet, or the ranks run anywhere
        return 1 + (demand.ranks - 1) // _RANKS_OF_A_STREAM
    nodes_needed = min(math.ceil(demand.ranks / most_ranks), len(placement.trainers), demand.ranks)
    return max(1, min(nodes_needed, placement.actors + placement.missing_actors))


def _check_fit(nodes: Sequence[Node], count: int, cpus: float, count_setting: str, cpus_setting: str) -> None:
    """Raises unless the nodes have room for `count` processes of `cpus` each. A process cannot span two nodes."""
    if not cpus:
        return
    room = sum(int(node.cpus / cpus) for node in nodes)
    if room < count:
        raise HeadraceError(
            f"{count_setting}={count} × {cpus:g} CPUs ({cpus_setting}) do not fit their "
            f"{len(nodes)} node(s), which have room for {room}. Lower them, or add nodes."
        )


def unreserved_if_busy(placement: Placement, demand: Demand) -> Placement:
    """Returns the placement, with actors that reserve no CPU if another pool or job has reserved the CPUs they need.

    The pool then shares those CPUs, rather than wait for ever. An explicit `loader.cpus_per_actor` is left as it is.
    """
    if demand.loader.cpus_per_actor != "auto" or not placement.cpus_per_actor:
        return placement
    with reserving([{"CPU": placement.cpus_per_actor}] * placement.actors, among(placement.nodes)) as has_room:
        if has_room(_RESERVING_SECONDS):
            return placement
    log.info("The pool's CPUs are in use by another pool or job, so it shares them.")
    return replace(placement, cpus_per_actor=0)
