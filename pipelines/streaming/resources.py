"""Fits ranks and actors into the cluster's CPUs, or says why they cannot fit."""

import math
import os
import sys
from dataclasses import dataclass
from typing import Literal

from pipelines.core.errors import HeadraceError
from pipelines.settings import Loader, PipelineSettings

_LEAST_CPUS = 0.25  # processes may share a core, up to four of them


@dataclass(frozen=True, kw_only=True)
class Shares:
    actors: int
    cpus_per_actor: float
    cpus_per_rank: float


def _reservable(cpus: float) -> float:
    """Ray takes fractions only below 1."""
    return min(1.0, math.floor(cpus * 100) / 100)


def check_this_machine(settings: PipelineSettings, *, ranks: int, cpus_per_rank: float | Literal["auto"]) -> None:
    """Refuses at once what a private cluster could never hold. The cluster's own count decides later."""
    if not settings.ray.address and "ray" not in sys.modules:
        share_cpus(os.cpu_count() or 1, settings.loader, ranks=ranks, cpus_per_rank=cpus_per_rank, ranks_are_ours=True)


def share_cpus(
    cpus: float, loader: Loader, *, ranks: int, cpus_per_rank: float | Literal["auto"], ranks_are_ours: bool
) -> Shares:
    """Ray's defaults, a whole CPU for every process, would deadlock two cores.

    Ranks that the user starts are taken to reserve a CPU each, and the actors make do with the rest.
    """
    actors = max(1, int(cpus) - (ranks if cpus > 4 else 0)) if loader.actors == "auto" else loader.actors
    for_rank = _LEAST_CPUS if cpus_per_rank == "auto" else cpus_per_rank
    for_actor = _LEAST_CPUS if loader.cpus_per_actor == "auto" else loader.cpus_per_actor
    if loader.actors == "auto":
        actors = max(1, min(actors, int((cpus - ranks * for_rank * ranks_are_ours) / for_actor)))
    need = ranks * for_rank * ranks_are_ours + actors * for_actor
    if need > cpus:
        asks = [f"scale.workers={ranks} × {for_rank:g} CPUs (scale.cpus_per_worker)"] * ranks_are_ours
        asks += [f"loader.actors={actors} × {for_actor:g} CPUs (loader.cpus_per_actor)"]
        raise HeadraceError(
            f"{' + '.join(asks)} = {need:g} CPUs, but there are only {cpus:g}. "
            "Lower them, or use a larger cluster with ray.address."
        )
    if not ranks_are_ours:
        spare = _reservable(max(0, cpus - ranks) / actors)
        return Shares(
            actors=actors, cpus_per_actor=spare if loader.cpus_per_actor == "auto" else for_actor, cpus_per_rank=1
        )
    free = ranks * (cpus_per_rank == "auto") + actors * (loader.cpus_per_actor == "auto")
    even = _reservable(_LEAST_CPUS + (cpus - need) / max(1, free))
    return Shares(
        actors=actors,
        cpus_per_actor=even if loader.cpus_per_actor == "auto" else for_actor,
        cpus_per_rank=even if cpus_per_rank == "auto" else for_rank,
    )
