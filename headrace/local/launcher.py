"""Finds this process's rank, from `torch.distributed` or from the environment that a launcher gave it."""

import os
import sys
from typing import NamedTuple

from headrace.errors import HeadraceError

# The variables that hold the rank and the world size under torchrun (and all that imitate it), srun and mpirun.
# Slurm sets SLURM_NTASKS in a batch script too, where one process runs, but the step's count only under srun.
_TORCHRUN = ("RANK", "WORLD_SIZE")
_LAUNCHERS = (_TORCHRUN, ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "GROUP_RANK", "SLURM_JOB_ID", "SLURM_STEP_ID")


class World(NamedTuple):
    """A rank, and how many ranks there are."""

    rank: int = 0
    size: int = 1

    def ranks_sharing_cores(self) -> int:
        """How many ranks run on this process's cores. All do, unless the launcher says otherwise."""
        for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
            if name in os.environ:
                return min(self.size, int(os.environ[name]))
        if "SLURM_STEP_NUM_TASKS" in os.environ:  # srun gives each task cores of its own
            return 1
        return self.size

    def nodes(self) -> int:
        """How many machines the ranks are on."""
        return int(os.environ.get("SLURM_STEP_NUM_NODES", 0)) or self.size // self.ranks_sharing_cores()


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
    return None


def torch_world() -> World:
    """The world of `torch.distributed` or torchrun, or else a world of one."""
    return _from_torch() or _from_environment(*_TORCHRUN) or World()


def current_world() -> World:
    """The world of `torch.distributed` or of any known launcher, or else a world of one."""
    return _from_torch() or next(filter(None, (_from_environment(*names) for names in _LAUNCHERS)), World())


def job_id() -> str:
    """Text that the ranks of one job agree on, and that tells it from other jobs as far as the launcher allows."""
    return " ".join(os.environ.get(name, "") for name in _JOB_VARIABLES)
