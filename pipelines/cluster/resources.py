"""Fits ranks and actors into the cluster's CPUs, or says why they cannot fit."""

import os
import sys
from dataclasses import dataclass
from typing import Literal

from headrace.config.pipeline_settings import Loader, PipelineSettings
from headrace.errors import HeadraceError

# What a process may reserve, since processes may share a core. These fill a node of any size with no gap.
_FRACTIONS = (1.0, 0.5, 0.25)
LEAST_CPUS = _FRACTIONS[-1]


@dataclass(frozen=True, kw_only=True)
class Shares:
    """The size of the pool, and the CPUs that each actor and each rank reserves from Ray."""

    actors: int
    cpus_per_actor: float
    cpus_per_rank: float


def reservable(cpus: float) -> float:
    """Rounds down to a whole, a half or a quarter of a CPU, or else to 0."""
    return next((fraction for fraction in _FRACTIONS if fraction <= cpus), 0.0)


def check_this_machine(settings: PipelineSettings, *, ranks: int, cpus_per_rank: float | Literal["auto"]) -> None:
    """Refuses, before Ray is imported, what a private cluster could never hold. Ray's count of CPUs decides later."""
    if not settings.ray.address and "ray" not in sys.modules:
        share_cpus(os.cpu_count() or 1, settings.loader, ranks=ranks, cpus_per_rank=cpus_per_rank, ranks_are_ours=True)


def share_cpus(
    cpus: float,
    loader: Loader,
    *,
    ranks: int,
    cpus_per_rank: float | Literal["auto"],
    ranks_are_ours: bool,
    shrink_to_fit: bool = False,
) -> Shares:
    """Divides the CPUs between the ranks and the pool, settling each "auto". Raises if they cannot fit.

    It hands out fractions because Ray's default, a whole CPU for every process, would deadlock two cores.
    Ranks that the user starts (`ranks_are_ours=False`) are taken to reserve a CPU each, and the actors get the rest.
    With `shrink_to_fit`, the pool shrinks to what fits, and nothing is refused.
    """
    rank_is_auto, actor_is_auto = cpus_per_rank == "auto", loader.cpus_per_actor == "auto"
    least_per_rank = LEAST_CPUS if cpus_per_rank == "auto" else cpus_per_rank
    least_per_actor = LEAST_CPUS if loader.cpus_per_actor == "auto" else loader.cpus_per_actor
    our_ranks = ranks if ranks_are_ours else 0

    if loader.actors == "auto":
        cores_for_ranks = ranks if cpus > 4 else 0  # on a small machine, the ranks share the pool's cores
        actors = max(1, int(cpus) - cores_for_ranks)
    else:
        actors = loader.actors
    if loader.actors == "auto" or shrink_to_fit:
        actors_that_fit = int((cpus - our_ranks * least_per_rank) / least_per_actor)
        actors = max(1, min(actors, actors_that_fit))

    need = our_ranks * least_per_rank + actors * least_per_actor
    if need > cpus and shrink_to_fit:
        return Shares(actors=1, cpus_per_actor=0, cpus_per_rank=least_per_rank)
    if need > cpus:
        asked = f"loader.actors={actors} × {least_per_actor:g} CPUs (loader.cpus_per_actor)"
        if our_ranks:
            asked = f"scale.workers={ranks} × {least_per_rank:g} CPUs (scale.cpus_per_worker) + {asked}"
        raise HeadraceError(
            f"{asked} = {need:g} CPUs, but there are only {cpus:g}. "
            "Lower them, or use a larger cluster with ray.address."
        )
    if not ranks_are_ours:
        spare = reservable(max(0, cpus - ranks) / actors)
        return Shares(actors=actors, cpus_per_actor=spare if actor_is_auto else least_per_actor, cpus_per_rank=1)

    # The CPUs that are left over go evenly to the processes whose share is "auto".
    auto_processes = (ranks if rank_is_auto else 0) + (actors if actor_is_auto else 0)
    even_share = reservable(LEAST_CPUS + (cpus - need) / max(1, auto_processes))
    return Shares(
        actors=actors,
        cpus_per_actor=even_share if actor_is_auto else least_per_actor,
        cpus_per_rank=even_share if rank_is_auto else least_per_rank,
    )
