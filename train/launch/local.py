"""Runs a job's ranks on the local engine, with no Ray: in this process, and in others that it or torchrun started.

Rank 0 is also the driver. It opens the run, and then hands the job to the other ranks, which only train. The ranks
tell it of their heartbeats, bad rows and failures through the key-value store at which they met.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from itertools import count
from typing import NamedTuple

import torch
from torch import distributed

from headrace.background import in_background
from headrace.batching.split import Split
from headrace.config.training_settings import Scale
from headrace.engine import local_engine
from headrace.errors import HeadraceError, first_line
from headrace.loader import gpus
from headrace.local import launcher, machine
from headrace.local.engine import LocalEngine
from headrace.local.launcher import World
from headrace.pipeline.pipeline import Pipeline
from pipelines.cluster.node import Node
from train.events import OnEvent, PoolTimed, Started
from train.launch import process_group, termination
from train.launch.board import StoreBoard
from train.launch.heartbeat import HeartbeatSender
from train.launch.outcomes import lost_a_peer, reporting_failure
from train.launch.ranks import Ranks, settle_ranks
from train.launch.watch import watch
from train.launch.watchdog import collective_timeout
from train.rank.job import Job
from train.rank.loop import run_rank

_SET_UP_TIMEOUT = timedelta(days=7)  # rank 0 may build a snapshot first; if it fails, the launcher ends the others
_LEAVING_SECONDS = 3  # that ranks get to destroy their process group, once the job is over


class _Work(NamedTuple):
    job: Job
    engine: LocalEngine
    splits: list[Split]
    ranks: Ranks


def settle_local_ranks(scale: Scale) -> Ranks:
    """The ranks that torchrun has started, or else those that `scale` asks for on this machine."""
    world = launcher.torch_world()
    if world.size > 1 and scale.workers not in ("auto", world.size):
        raise HeadraceError(
            f"scale.workers={scale.workers}, but the launcher started {world.size} ranks. Leave it out."
        )
    if world.size > 1:
        scale = scale.model_copy(update={"workers": world.ranks_sharing_cores()})
    here = settle_ranks(scale, [Node(cpus=machine.cores(), gpus=torch.cuda.device_count())])
    if here.gpus and (problem := gpus.why_unusable()):
        raise HeadraceError(f"This machine {problem} To train on the CPU, set scale.gpus_per_worker=0.")
    return here._replace(world_size=world.size) if world.size > 1 else here


@cache
def _launchers_store() -> distributed.Store:
    """torchrun keeps its store through a restart of the ranks, so each attempt has keys of its own."""
    store, _, _ = next(distributed.rendezvous("env://"))
    return distributed.PrefixStore(f"headrace/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _stores_of_jobs() -> Iterator[distributed.Store]:
    """A command may run any number of jobs, one after another, and each has keys of its own."""
    return (distributed.PrefixStore(f"job {number}", _launchers_store()) for number in count())


def _store_of_next_job() -> distributed.Store:
    return next(store for store in _stores_of_jobs() if not store.check(["has_job"]))


def follow() -> None:
    """What every rank but 0 does under torchrun: trains on each of rank 0's jobs, until it has no more."""
    world = launcher.torch_world()
    for store in _stores_of_jobs():
        store.wait(["has_job"], _SET_UP_TIMEOUT)
        if store.get("has_job") == b"no":
            store.set(f"left/{world.rank}", "")
            return
        _follow(store, world, int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def leading() -> Iterator[None]:
    """What rank 0 does around its command under torchrun. At the end, it tells the others that no job is left."""
    _launchers_store()
    yield
    store = _store_of_next_job()
    store.set("has_job", "no")
    store.wait([f"left/{rank}" for rank in range(1, launcher.torch_world().size)])


def _follow(store: distributed.Store, world: World, local_rank: int) -> None:
    """Trains on one job. After a failure it leaves in silence, since rank 0 prints the message."""
    # A signal is deferred, since rank 0 needs this rank in order to finish its step and save.
    with termination.deferred(), process_group.destroyed_afterwards():
        work = _join(store, world, None)
        board = StoreBoard(store, work.job, world.size)
        try:
            with reporting_failure(world.rank, board.post):
                _train(work, world, local_rank, board)
        except Exception:
            raise SystemExit(1) from None


def _join(store: distributed.Store, world: World, work: _Work | None) -> _Work:
    """Forms the process group, and gives every rank the work that rank 0 passes."""
    if work:
        store.set("backend", "cpu:gloo,cuda:nccl" if work.ranks.gpus else "gloo")
        store.set("timeout", str(collective_timeout(work.job.settings, world.size).total_seconds()))
        store.set("has_job", "yes")
    group_store = distributed.PrefixStore("group", store)
    backend, timeout = store.get("backend").decode(), timedelta(seconds=float(store.get("timeout")))
    distributed.init_process_group(backend, store=group_store, rank=world.rank, world_size=world.size, timeout=timeout)
    message = [work]
    distributed.broadcast_object_list(message, device=torch.device("cpu"))
    assert message[0]
    return message[0]


def _train(work: _Work, world: World, local_rank: int, board: StoreBoard) -> None:
    """One rank's part, from its stream of batches to the end of the job."""
    job, engine, splits, ranks = work
    with closing(HeartbeatSender(world.rank, board.heartbeat, world.size)) as heartbeats:
        stream = engine.open_stream(
            splits, job.step_range, world, count_bad_rows=board.count_bad_rows, meanwhile=heartbeats.check
        )
        with closing(stream):
            device = torch.device("cuda", local_rank) if ranks.gpus else torch.device("cpu")
            run_rank(job, heartbeats.counting(stream), device, board.post, threads=ranks.threads)
        board.post(PoolTimed(stream.stage_times()))


@contextmanager
def _own_followers(world_size: int) -> Iterator[tuple[distributed.Store, list[subprocess.Popen[bytes]]]]:
    """Starts the other ranks on this machine. They meet through a file: a TCP store listens on every interface."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        path, followers = f"{folder}/store", []
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        try:
            for rank in range(1, world_size):
                argv = [sys.executable, "-P", "-m", __name__, path, str(rank), str(world_size)]
                followers.append(subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, start_new_session=True))
            yield distributed.FileStore(path, -1), followers
        finally:
            _end(followers)


def _end(followers: list[subprocess.Popen[bytes]]) -> None:
    """Closes their input, at which they leave, and kills any that does not."""
    deadline = time.monotonic() + _LEAVING_SECONDS
    try:
        for follower in followers:
            assert follower.stdin
            follower.stdin.close()
        for follower in followers:
            with suppress(subprocess.TimeoutExpired):
                follower.wait(max(0, deadline - time.monotonic()))
    finally:
        for follower in followers:
            follower.kill()
            follower.wait()


def launch(job: Job, pipe: Pipeline, on_event: OnEvent) -> None:
    """Runs the job's step range to its end, as rank 0. Raises the first error of any rank."""
    settings, ranks = job.settings, settle_local_ranks(job.settings.scale)
    pipe.check_world_size(ranks.world_size)
    world, work = World(0, ranks.world_size), _Work(job, local_engine(pipe.settings, pipe.storage), pipe.splits, ranks)
    on_event(Started(pipe, job.step_range, ranks.world_size, bool(ranks.gpus)))
    with ExitStack() as cleanup:
        sigterm = cleanup.enter_context(termination.deferred())
        has_left = threading.Event()
        if world.size > 1:
            cleanup.callback(_see_off_rank_0, has_left)
        followers: list[subprocess.Popen[bytes]] = []
        store: distributed.Store = distributed.HashStore()
        if launcher.torch_world().size > 1:
            store = _store_of_next_job()
        elif world.size > 1:
            store, followers = cleanup.enter_context(_own_followers(world.size))
        board = StoreBoard(store, job, world.size)

        def train_rank_0() -> None:
            with ExitStack() as afterwards:
                afterwards.callback(has_left.set)
                if world.size > 1:
                    afterwards.enter_context(process_group.destroyed_afterwards())
                    _join(store, world, work)
                _train(work, world, 0, board)

        check = partial(_check_alive, followers)
        error = watch(train_rank_0, board, on_event, sigterm, settings=settings, world_size=world.size, meanwhile=check)
        if error and lost_a_peer(error):
            raise HeadraceError(f"Lost a rank: {first_line(error)}\nThe same command goes on from the last checkpoint.")
        if error:
            raise error


def _see_off_rank_0(has_left: threading.Event) -> None:
    """After another rank's failure, rank 0's thread ends as it finds the others gone. If not, it is stuck."""
    if not has_left.wait(_LEAVING_SECONDS):
        process_group.abandon()


def _check_alive(followers: list[subprocess.Popen[bytes]]) -> None:
    for rank, follower in enumerate(followers, 1):
        if follower.poll():
            raise HeadraceError(f"Lost a rank: rank {rank} died. The same command goes on from the last checkpoint.")


def _exit_with_rank_0() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when rank 0, at the other end, has gone or closed it
    process_group.abandon()
    os._exit(1)


if __name__ == "__main__":
    from train.launch import local  # under its own name, by which rank 0's pickle knows `_Work`

    in_background(_exit_with_rank_0)
    _path, _rank, _size = sys.argv[1:]
    local._follow(distributed.FileStore(_path, -1), World(int(_rank), int(_size)), int(_rank))
