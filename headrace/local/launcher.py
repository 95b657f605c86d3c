"""Finds this process's rank, from `torch.distributed` or from the environment that a launcher gave it."""

import os
import sys
from typing import NamedTuple

from headrace.errors import HeadraceError

# The variables that hold the rank and the world size under the mpirun of Open MPI, MVAPICH, and MPICH or Intel, and
# under srun. A launcher passes on those of the one that started it, so the inner come first, and torchrun's before all.
# Slurm sets SLURM_NTASKS in a batch script too, where one process runs, but the step's count only under srun.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_RANKS_WITHOUT_SIZE = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE")
# Those that hold how many processes a launcher has started on this machine, and on all.
_LOCAL_SIZES = (
    ("LOCAL_WORLD_SIZE", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE"),
    ("MPI_LOCALNRANKS", "PMI_SIZE"),
)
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
        step_nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", 0))
        if ranks := self._ranks_on_machine():
            return max(step_nodes, self.size // ranks)
        return step_nodes or self.size // self.ranks_sharing_cores()

    def _ranks_on_machine(self) -> int | None:
        for local_size, size in _LOCAL_SIZES:
            if local_size in os.environ:
                return min(self.size, int(os.environ[local_size]) * (self._ranks_for_each(size) or 1))
        return None

    def _ranks_for_each(self, size: str) -> int | None:
        """The ranks for each process that a launcher started. Lightning and `mp.spawn` make several out of one."""
        return -(-self.size // int(os.environ[size])) if size in os.environ else None


def _from_environment(rank: str, size: str) -> World | None:
    if rank not in os.environ or size not in os.environ:
        return None
    try:
        return World(int(os.environ[rank]), int(os.environ[size]))
    except ValueError:
        raise HeadraceError(f"{rank}={os.environ[rank]} and {size}={os.environ[size]} must be numbers.") from None


def _from_torch() -> World | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return World(distributed.get_rank(), distributed.get_world_size())
    return _from_environment("RANK", "WORLD_SIZE")


def torch_world() -> World:
    """The world of `torch.distributed` or torchrun, or else a world of one."""
    return _from_torch() or World()


def current_world() -> World:
    """The world of `torch.distributed` or of any known launcher, or else a world of one."""
    if world := _from_torch():
        return world
    world = next(filter(None, (_from_environment(*names) for names in _LAUNCHERS)), World())
    for name in _RANKS_WITHOUT_SIZE:
        if world.size == 1 and os.environ.get(name, "0") != "0":
            raise HeadraceError(
                f"{name}={os.environ[name]} says that this process is one of several, but not of how many. Start "
                "torch.distributed first, or give pipe.loader its rank and world_size."
            )
    return world


def job_id() -> str:
    """Text that the ranks of one job agree on, and that tells it from other jobs as far as the launcher allows."""
    return " ".join(os.environ.get(name, "") for name in _JOB_VARIABLES)
