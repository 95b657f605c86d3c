"""Tells a rank's own failure, which ends the run, from the loss of a peer, which a restart may mend."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from torch import distributed

from headrace.errors import HeadraceError
from train.events import Failed, OnEvent

_PEER_IS_GONE = re.compile(
    r"ncclRemoteError|remote process exited|connection (reset|closed|refused)|broken pipe|was aborted|timed? ?out",
    re.IGNORECASE,
)
_NEVER_CONNECTED = re.compile(r"socket(Start|Poll)Connect")  # a wrong NCCL_SOCKET_IFNAME, or a firewall


@contextmanager
def reporting_failure(rank: int, post: OnEvent) -> Iterator[None]:
    """Posts an exception to the driver as `Failed`, unless it only says that a peer was lost, and raises it again."""
    try:
        yield
    except Exception as error:
        if not lost_a_peer(error):
            expected = isinstance(error, HeadraceError)
            post(Failed(rank, str(error) if expected else traceback.format_exc(), expected))
        raise


def lost_a_peer(error: BaseException) -> bool:
    """Whether the error only says that another rank has gone.

    Gloo reports that as a plain RuntimeError. NCCL has one type for that and for mistakes in its set-up.
    """
    if isinstance(error, distributed.DistBackendError):
        return bool(_PEER_IS_GONE.search(str(error))) and not _NEVER_CONNECTED.search(str(error))
    return isinstance(error, distributed.DistError) or (type(error) is RuntimeError and "/gloo/" in str(error))
