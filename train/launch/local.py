"""Runs a job's ranks on the local engine, with no Ray: in this process, and in others that it or torchrun started.

Rank 0 is also the driver. It opens the run, and then hands the job to the other ranks, which only train. The ranks
tell it of their heartbeats, bad rows and failures through the key-value store at which they met.
"""

import os
import queue
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import distributed

from headrace.background import in_background, until_done
from headrace.config.training_settings import Scale
from headrace.errors import HeadraceError, first_line
from headrace.loader import gpus
from headrace.local import launcher, machine
from headrace.local.launcher import World
from headrace.local.stream import LocalStream
from headrace.pipeline.pipeline import Pipeline
from train.events import Failed, OnEvent, PoolTimed, Progress, Started
from train.launch import termination
from train.launch.board import Board
from train.launch.heartbeat import Heartbeat, HeartbeatSender
from train.launch.outcomes import lost_a_peer, relay
from train.launch.ranks import Ranks, settle_ranks_on
from train.launch.watchdog import Watchdog, collective_timeout
from train.rank.job import Job
from train.rank.loop import run_rank

_SET_UP_TIMEOUT = timedelta(days=7)  # rank 0 may build a snapshot first; if it fails, the launcher ends the others


class _Work(NamedTuple):
    job: Job
    pipe: Pipeline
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
    here = settle_ranks_on(scale, cpus=[machine.cores()], gpus=torch.cuda.device_count())
    if here.gpus and (problem := gpus.why_unusable()):
        raise HeadraceError(f"This machine {problem} To train on the CPU, set scale.gpus_per_worker=0.")
    return here._replace(world_size=world.size) if world.size > 1 else here


@cache
def _launchers_store() -> distributed.Store:
    """torchrun keeps its store through a restart of the ranks, so each attempt has keys of its own."""
    store, _, _ = next(distributed.rendezvous("env://"))
    return distributed.PrefixStore(f"headrace/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _store_of_job(number: int) -> distributed.Store:
    return distributed.PrefixStore(f"job {number}", _launchers_store())


def _store_of_next_job() -> distributed.Store:
    """Rank 0's view. A run has one job, or under `data.refresh` one for each epoch."""
    return next(store for store in map(_store_of_job, count()) if not store.check(["has_job"]))


def follow() -> None:
    """What every rank but 0 does under torchrun: waits for rank 0's jobs, if it has any, and trains on them."""
    for store in map(_store_of_job, count()):
        if not _follow(store, launcher.torch_world(), int(os.environ.get("LOCAL_RANK", 0))):
            return
        distributed.destroy_process_group()


@contextmanager
def leading() -> Iterator[None]:
    """What rank 0 does around its command under torchrun. At the end, it lets any ranks go that wait for a job."""
    _launchers_store()
    yield
    if not _launchers_store().check(["is_last_job"]):
        store = _store_of_next_job()
        store.set("has_job", "no")
        store.wait([f"left/{rank}" for rank in range(1, launcher.torch_world().size)])


def _follow(store: distributed.Store, world: World, local_rank: int) -> bool:
    """Trains on one job. Returns whether another may follow."""
    store.wait(["has_job"], _SET_UP_TIMEOUT)
    if store.get("has_job") == b"no":
        store.set(f"left/{world.rank}", "")
        return False
    with termination.deferred():  # rank 0 needs this one in order to finish its step and save
        work = _join(store, world, None)
        board = Board(store, work.job, world.size)
        try:
            _train(work, world, local_rank, board, lambda event: None, should_stop=lambda: False)
        except Exception as error:
            if not lost_a_peer(error):  # otherwise rank 0 has ended, or knows which rank has
                expected = isinstance(error, HeadraceError)
                board.post_failure(Failed(world.rank, str(error) if expected else traceback.format_exc(), expected))
            raise SystemExit(1) from None
    return work.job.settings.data.refresh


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


def _train(
    work: _Work, world: World, local_rank: int, board: Board, on_event: OnEvent, *, should_stop: Callable[[], bool]
) -> None:
    """One rank's part, from its stream of batches to the end of the job."""
    job, pipe, ranks = work

    def send_heartbeat(heartbeat: Heartbeat) -> bool:
        board.post_heartbeat(heartbeat)
        return should_stop()

    with closing(HeartbeatSender(world.rank, send_heartbeat, world.size)) as heartbeats:
        splits = pipe.splits if job.step_range.val_steps else [pipe.split]
        stream = LocalStream(
            pipe.settings,
            pipe.storage,
            splits,
            job.step_range,
            world,
            count_bad_rows=board.count_bad_rows,
            meanwhile=heartbeats.check,
        )
        with closing(stream):
            device = torch.device("cuda", local_rank) if ranks.gpus else torch.device("cpu")
            run_rank(job, heartbeats.counting(stream), device, on_event, threads=ranks.threads)
        on_event(PoolTimed(stream.stage_times()))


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
            for follower in followers:
                follower.kill()
                follower.communicate()


def launch(job: Job, pipe: Pipeline, on_event: OnEvent) -> None:
    """Runs the job's step range to its end, as rank 0. Raises the first error of any rank."""
    settings, ranks = job.settings, settle_local_ranks(job.settings.scale)
    pipe.split.batcher.rank_batch_size(ranks.world_size)  # raises if the batch does not divide among the ranks
    world, work = World(0, ranks.world_size), _Work(job, pipe, ranks)
    on_event(Started(pipe, job.step_range, ranks.world_size, bool(ranks.gpus)))
    with ExitStack() as cleanup:
        sigterm = cleanup.enter_context(termination.deferred())
        followers: list[subprocess.Popen[bytes]] = []
        store: distributed.Store = distributed.HashStore()
        if launcher.torch_world().size > 1:
            store = _store_of_next_job()
            if not settings.data.refresh:
                _launchers_store().set("is_last_job", "")
        elif world.size > 1:
            store, followers = cleanup.enter_context(_own_followers(world.size))
        board, events, is_over = Board(store, job, world.size), queue.SimpleQueue[Any](), threading.Event()
        cleanup.callback(is_over.set)  # in a notebook the process lives on, and the thread must not train on

        def should_stop() -> bool:
            return bool(sigterm.requested_at) or is_over.is_set()

        def train_rank_0() -> None:
            if world.size > 1:
                _join(store, world, work)
            try:
                _train(work, world, 0, board, events.put, should_stop=should_stop)
            except BaseException:
                if world.size > 1 and ranks.gpus:  # NCCL's orderly end waits for ranks that still wait for this one
                    distributed.distributed_c10d._abort_process_group()
                raise
            finally:
                if world.size > 1 and distributed.is_initialized():
                    distributed.destroy_process_group()

        watchdog = Watchdog(
            world_size=world.size,
            timeout_seconds=settings.loader.timeout_seconds,
            start_up_seconds=settings.scale.wait_seconds,
        )
        training = in_background(train_rank_0)  # so that this thread can end a run whose rank 0 is stuck
        for _ in until_done([training], 0.1):
            while not events.empty():
                relay(event := events.get(), on_event, sigterm)
                watchdog.has_trained |= isinstance(event, Progress)
            _check_ranks(board, followers, watchdog)
            sigterm.check_grace(has_trained=watchdog.has_trained)
        if (error := training.exception()) and lost_a_peer(error):
            _check_ranks(board, followers, watchdog)
            raise HeadraceError(f"Lost a rank: {first_line(error)}\nThe same command goes on from the last checkpoint.")
        training.result()


def _check_ranks(board: Board, followers: list[subprocess.Popen[bytes]], watchdog: Watchdog) -> None:
    """Raises if a rank has failed, died or got stuck."""
    if failure := board.failure():
        relay(failure, print)
    for rank, follower in enumerate(followers, 1):
        if follower.poll():
            raise HeadraceError(f"Lost a rank: rank {rank} died. The same command goes on from the last checkpoint.")
    for heartbeat in board.new_heartbeats():
        watchdog.note(heartbeat)
    watchdog.check()


def _exit_with_rank_0() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when rank 0, at the other end, has gone
    os._exit(1)


if __name__ == "__main__":
    from train.launch import local  # under its own name, by which rank 0's pickle knows `_Work`

    in_background(_exit_with_rank_0)
    _path, _rank, _size = sys.argv[1:]
    local._follow(distributed.FileStore(_path, -1), World(int(_rank), int(_size)), int(_rank))
