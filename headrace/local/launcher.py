"""Finds this process's rank, from `torch.distributed` or from the environment that a launcher gave it."""

import os
import sys
from typing import NamedTuple

from headrace.errors import HeadraceError

# The variables that hold the rank and the world size under torchrun, horovodrun, the mpirun of Open MPI, MVAPICH, and
# MPICH, Intel or Cray, then jsrun, Flux and srun. A launcher passes on those of the one that started it, so those that
# are usually inner come first.
# Slurm sets SLURM_NTASKS in a batch script too, where one process runs, but the step's count only under srun.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
# Those that hold how many processes a launcher has started on this machine, and on all.
_LOCAL_SIZES = (
    ("LOCAL_WORLD_SIZE", "WORLD_SIZE"),
    ("HOROVOD_LOCAL_SIZE", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE"),
    ("MPI_LOCALNRANKS", "PMI_SIZE"),
    ("PALS_LOCAL_SIZE", "PMI_SIZE"),
)
# All that tell of other processes, also where a launcher gives no whole world.
_RANKS = (*(rank for rank, _ in _LAUNCHERS), "LOCAL_RANK", "PMIX_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE")
_COUNTS = (*(size for _, size in _LAUNCHERS), *(local_size for local_size, _ in _LOCAL_SIZES))
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "GROUP_RANK", "SLURM_JOB_ID", "SLURM_STEP_ID")


class World(NamedTuple):
    """A rank, and how many ranks there are."""

    rank: int = 0
    size: int = 1

    def ranks_sharing_cores(self) -> int:
        """How many ranks run on this process's cores. All do, unless the launcher says otherwise."""
        if ranks := self._ranks_on_machine():
            return ranks
        return self._ranks_for_each("SLURM_STEP_NUM_TASKS") or self.size  # srun gives each task cores of its own

    def nodes(self) -> int:
        """How many machines the ranks are on."""
        step_nodes = _count("SLURM_STEP_NUM_NODES")
        if ranks := self._ranks_on_machine():
            return max(step_nodes, self.size // ranks)
        return step_nodes or self.size // self.ranks_sharing_cores()

    def _ranks_on_machine(self) -> int | None:
        for local_size, size in _LOCAL_SIZES:
            if processes := _count(local_size):
                return min(self.size, processes * (self._ranks_for_each(size) or 1))
        return None

    def _ranks_for_each(self, size: str) -> int | None:
        """The ranks for each process that a launcher started. Lightning and `mp.spawn` make several out of one."""
        return -(-self.size // _count(size)) if _count(size) else None


def _count(name: str) -> int:
    """The number in a variable. It is 0 for one that is not set, or that a job script has passed on empty."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _from_environment(rank: str, size: str) -> World | None:
    if rank not in os.environ or size not in os.environ:
        return None
    try:
        return World(int(os.environ[rank]), int(os.environ[size]))
    except ValueError:
        raise HeadraceError(f"{rank}={os.environ[rank]} and {size}={os.environ[size]} must be numbers.") from None


def _from_process_group() -> World | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return World(distributed.get_rank(), distributed.get_world_size())
    return None


def torch_world() -> World:
    """The world of `torch.distributed` or torchrun, or else a world of one."""
    return _from_process_group() or _from_environment("RANK", "WORLD_SIZE") or World()


def current_world() -> World:
    """The world of `torch.distributed` or of any known launcher, or else a world of one.

    Raises if the environment tells of more processes than that, since several would then take the same rank.
    """
    if world := _from_process_group():
        return world
    world = next(filter(None, (_from_environment(*names) for names in _LAUNCHERS)), World())
    if sign := sign_of_more_than(world.size):
        raise HeadraceError(
            f"{sign} tells of more processes than the {world.size} whose ranks are known, so several would get the "
            "same rows. Start torch.distributed first, or give pipe.loader its rank and world_size."
        )
    _refuse_inherited_rank(world)
    return world


def _refuse_inherited_rank(world: World) -> None:
    """A job script that exports RANK before srun or mpirun gives all their processes the same one."""
    if "TORCHELASTIC_RUN_ID" in os.environ or not _from_environment(*_LAUNCHERS[0]):
        return
    for rank, size in _LAUNCHERS[1:]:
        if other := _from_environment(rank, size):
            if other.size == world.size and other.rank != world.rank:
                raise HeadraceError(
                    f"RANK={world.rank}, but {rank}={other.rank}, so several processes may get the same rows. Set RANK "
                    "in each process or not at all, or give pipe.loader its rank and world_size."
                )
            return


def sign_of_more_than(size: int) -> str | None:
    """A variable, with its value, which says that a launcher has started more processes than `size`."""
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun knows its world. Around it, srun may start several.
        return None
    # Lightning starts a script's other ranks so. Each is alone, like the first, until it joins their process group.
    is_lightnings = "NODE_RANK" in os.environ and "LOCAL_RANK" in os.environ and "RANK" not in os.environ
    for name in (*_COUNTS, *_RANKS):
        value = 0 if is_lightnings and name in ("WORLD_SIZE", "LOCAL_RANK") else _count(name)
        if value > (size if name in _COUNTS else size - 1):
            return f"{name}={value}"
    return None


def job_id() -> str:
    """Text that the ranks of one job agree on, and that tells it from other jobs as far as the launcher allows."""
    return " ".join(os.environ.get(name, "") for name in _JOB_VARIABLES)
