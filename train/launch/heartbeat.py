"""The heartbeats by which each rank tells the driver what it is doing, and learns whether to stop."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import NamedTuple

from headrace.background import in_background
from headrace.samples.base import Batch
from train.events import StopRequested

_BEAT_SECONDS = 0.5
_BEATS_A_SECOND = 32  # the most of all ranks together
WAITS_FOR_DATA, WAITS_FOR_RANKS = "waits for data", "waits for the other ranks"
# A rank whose innermost Python frame is in one of these Torch files is taken to be waiting for its peers.
_COLLECTIVE_FILES = ("distributed_c10d.py", "parallel/distributed.py", "autograd/graph.py")


def beat_seconds(rank: int, world_size: int) -> float:
    """Rank 0 keeps its pace in any world, since it is the one that is told to stop."""
    return max(_BEAT_SECONDS, world_size / _BEATS_A_SECOND) if rank else _BEAT_SECONDS


class Heartbeat(NamedTuple):
    rank: int
    batches: int  # taken since this rank started
    doing: str  # completes "rank 3 ..." in the watchdog's message


class HeartbeatSender:
    """Sends a rank's heartbeats from a background thread, until it is closed.

    Create it on the thread that trains, whose stack it samples. `send` returns whether the run should stop.
    """

    def __init__(self, rank: int, send: Callable[[Heartbeat], bool], world_size: int = 1) -> None:
        self._seconds = beat_seconds(rank, world_size)
        self._rank, self._send, self._rank_thread = rank, send, threading.get_ident()
        self._batches, self._fetching = 0, False
        self._stop_requested, self._closed = False, threading.Event()
        in_background(self._beat)

    def _beat(self) -> None:
        while not self._closed.wait(self._seconds):
            doing = WAITS_FOR_DATA if self._fetching else _describe_activity(sys._current_frames()[self._rank_thread])
            self._stop_requested = self._send(Heartbeat(self._rank, self._batches, doing))

    def check(self) -> None:
        """Raises `StopRequested` on rank 0 if the driver has asked the run to stop.

        The other ranks carry on, since only rank 0 saves, and it may need them to finish its step.
        """
        if self._stop_requested and self._rank == 0:
            raise StopRequested

    def counting(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches, counting them, noting when the rank waits for one, and checking for a request to stop."""
        self._fetching = True
        for batch in batches:
            self._batches, self._fetching = self._batches + 1, False
            self.check()
            yield batch
            self._fetching = True
        self._fetching = False

    def close(self) -> None:
        self._closed.set()


def _describe_activity(frame: FrameType) -> str:
    (innermost,) = traceback.extract_stack(frame, limit=1)
    if innermost.filename.endswith(_COLLECTIVE_FILES):
        return WAITS_FOR_RANKS
    return f"is in {innermost.name} ({innermost.filename}:{innermost.lineno})"
