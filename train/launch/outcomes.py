"""How a rank's last event or exception ends a run, on either engine."""

import re
from typing import Any

from headrace.errors import HeadraceError
from train.events import Failed, OnEvent, Stopped
from train.launch.termination import Termination

_PEER_IS_GONE = re.compile(
    r"ncclRemoteError|remote process exited|connection (reset|closed|refused)|broken pipe|was aborted|timed? ?out",
    re.IGNORECASE,
)
_NEVER_CONNECTED = re.compile(r"socket(Start|Poll)Connect")  # a wrong NCCL_SOCKET_IFNAME, or a firewall


class RankError(Exception):
    """A rank raised something other than a `HeadraceError`. The message holds its traceback."""


def relay(event: Any, on_event: OnEvent, termination: Termination | None = None) -> None:
    """Passes a rank's event to the caller, or raises if the event ends the run."""
    if isinstance(event, Stopped):
        (termination or Termination()).end(f", with a checkpoint at step {event.step}. The same command goes on.")
    if isinstance(event, Failed):
        if event.expected:
            raise HeadraceError(event.message)
        raise RankError(f"Rank {event.rank} failed:\n{event.message}")
    on_event(event)


def lost_a_peer(error: BaseException) -> bool:
    """Whether the error only says that another rank has gone, which a restart may mend.

    Gloo reports that as a plain RuntimeError. NCCL has one type for that and for mistakes in its set-up.
    """
    from torch import distributed  # here, since only ranks ask, and Ray's driver has no Torch

    if isinstance(error, distributed.DistBackendError):
        return bool(_PEER_IS_GONE.search(str(error))) and not _NEVER_CONNECTED.search(str(error))
    return isinstance(error, distributed.DistError) or (type(error) is RuntimeError and "/gloo/" in str(error))
