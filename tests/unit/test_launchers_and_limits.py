"""The rank, cores and memory that a process finds under each launcher and in each kind of container."""

import os
from pathlib import Path

import pytest

from headrace import handles
from headrace.errors import HeadraceError
from headrace.local import launcher, machine
from tests.support.tables import photos

ONE_TASK = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1"
LIGHTNING_BEFORE_FIT = "NODE_RANK=0 LOCAL_RANK=1 WORLD_SIZE=2"
TORCHRUN = "TORCHELASTIC_RUN_ID=a RANK=2 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2"


def launch(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(variable.split("=") for variable in variables.split()))


@pytest.mark.parametrize(
    ("variables", "ranks_sharing_cores", "nodes"),
    [
        (f"{ONE_TASK} OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2", 2, 2),
        (f"{ONE_TASK} PMI_RANK=2 PMI_SIZE=4 MPI_LOCALNRANKS=4", 4, 1),
        ("MV2_COMM_WORLD_RANK=2 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_SIZE=1", 1, 4),
        (f"{ONE_TASK} RANK=2 WORLD_SIZE=4", 4, 1),
        ("SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 PMIX_RANK=2", 1, 2),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 RANK=2 WORLD_SIZE=4", 2, 2),
        ("SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1 PMI_RANK=2 PMI_SIZE=4 WORLD_SIZE=4", 1, 1),
        ("HOROVOD_RANK=2 HOROVOD_SIZE=4 HOROVOD_LOCAL_SIZE=2", 2, 2),
        ("JSM_NAMESPACE_RANK=2 JSM_NAMESPACE_SIZE=4", 4, 1),
        (f"{ONE_TASK} FLUX_TASK_RANK=2 FLUX_JOB_SIZE=4", 4, 1),
        ("RANK=2 WORLD_SIZE=4 LOCAL_WORLD_SIZE= SLURM_STEP_NUM_NODES=", 4, 1),
        ("RANK=2 WORLD_SIZE=4 PMI_RANK=2 PMI_SIZE=4 MPI_LOCALNRANKS=1 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4", 1, 4),
        ("PALS_RANKID=2 PALS_LOCAL_SIZE=2 PMI_RANK=2 PMI_SIZE=4", 2, 2),
        (f"OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1 {TORCHRUN}", 2, 2),
        (f"SLURM_PROCID=7 SLURM_STEP_NUM_TASKS=8 {TORCHRUN}", 2, 2),
    ],
)
def test_the_innermost_launcher_decides(monkeypatch, variables, ranks_sharing_cores, nodes):
    launch(monkeypatch, variables)
    world = launcher.current_world()
    assert (world, world.ranks_sharing_cores(), world.nodes()) == ((2, 4), ranks_sharing_cores, nodes)


@pytest.mark.parametrize(
    ("variables", "sign"),
    [
        (f"{ONE_TASK} PMIX_RANK=2", "PMIX_RANK=2"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4", "NUM_TASKS=4"),
        ("PMI_RANK=1 PMI_SIZE=2 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4", "NUM_TASKS=4"),
        ("RANK=0 WORLD_SIZE=1 PMI_RANK=0 PMI_SIZE=4", "PMI_SIZE=4"),
        ("PMI_ID=0 MPI_LOCALNRANKS=4", "MPI_LOCALNRANKS=4"),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=4", "PALS_LOCAL_SIZE=4"),
        ("SLURM_PROCID=3 SLURM_NTASKS=4", "SLURM_PROCID=3"),
        ("WORLD_SIZE=4", "WORLD_SIZE=4"),
        ("RANK=1", "RANK=1"),
        ("LOCAL_RANK=1", "LOCAL_RANK=1"),
    ],
)
def test_a_rank_that_others_may_have_too_is_refused(monkeypatch, variables, sign):
    launch(monkeypatch, variables)
    with pytest.raises(HeadraceError, match=f"{sign} tells of more processes"):
        launcher.current_world()


@pytest.mark.parametrize("own", ["SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", "PMI_RANK=1 PMI_SIZE=2"])
def test_a_rank_that_the_job_script_gave_to_all_is_refused(monkeypatch, own):
    launch(monkeypatch, f"RANK=0 WORLD_SIZE=2 {own}")
    with pytest.raises(HeadraceError, match=f"RANK=0, but {own.split()[0]}"):
        launcher.current_world()


@pytest.mark.parametrize(
    "variables", ["", ONE_TASK, "SLURM_PROCID=0 SLURM_NTASKS=8", "LOCAL_RANK=-1 RANK=major", LIGHTNING_BEFORE_FIT]
)
def test_a_process_that_is_alone_is_a_world_of_one(monkeypatch, variables):
    launch(monkeypatch, variables)
    assert launcher.current_world() == (0, 1)


def test_copies_of_a_command_that_mpirun_starts_are_refused(monkeypatch):
    from app import command

    launch(monkeypatch, "PMI_RANK=0 PMI_SIZE=4")
    with pytest.raises(HeadraceError, match=r"PMI_SIZE=4 .* Have it start torchrun"):
        command._as_this_rank(pytest.fail, None, has_ranks=True)


def test_a_loader_for_a_gpu_starts_no_cuda_until_its_loop_begins(table, monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was initialised."))
    loader = photos(table).loader("cuda:1")
    assert (len(loader), loader.batch_size, loader.state_dict()["step"]) == (15, 8, 0)


V2 = {"cpu.max": "150000 100000", "memory.max": "1000"}
V1 = {"cpu/{}cpu.cfs_quota_us": "150000", "cpu/{}cpu.cfs_period_us": "100000", "memory/{}memory.limit_in_bytes": "1000"}
V1_MEMBER = "4:cpu,cpuacct:/job/step\n3:memory:/job/step\n1:name=systemd:/other\n"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", V2),
        ("0::/job/step\n", {f"job/{name}": text for name, text in V2.items()} | {"job/step/cpu.max": "max 100000"}),
        (V1_MEMBER, {name.format("job/"): text for name, text in V1.items()} | {"cpu/cpu.cfs_quota_us": "-1"}),
        (V1_MEMBER, {name.format(""): text for name, text in V1.items()}),  # Docker mounts only its own cgroup
    ],
)
def test_a_limit_on_any_cgroup_above_the_process_holds(tmp_path, monkeypatch, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "Path", lambda *parts: tmp_path / Path(*parts).relative_to("/"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (machine.cores(), machine.memory_bytes()) == (2, 1000)


def test_a_private_ray_is_told_of_limits_that_it_would_miss(monkeypatch):
    from pipelines.cluster import ray_internals, session

    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(machine, "memory_bytes", lambda: 1000)
    for detected, options in [((2, 1000), {}), ((64, 10**6), {"num_cpus": 2, "object_store_memory": 300})]:
        monkeypatch.setattr(ray_internals, "detected_limits", lambda detected=detected: detected)
        assert session._limits_that_ray_misses() == options


def test_a_memory_file_needs_no_memfd_create_in_os(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with handles.memory_file("test") as file:
        assert (file.write(b"abc"), os.get_inheritable(file.fileno())) == (3, False)
