"""Ends a rank's process group, on either engine, however its job ended."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import distributed

from headrace.background import clean_up

_lock = threading.Lock()


def _destroy(*, is_orderly: bool) -> None:
    with _lock:
        if not is_orderly and distributed.is_initialized() and "nccl" in distributed.get_backend_config():
            distributed.distributed_c10d._abort_process_group()  # an orderly end waits for ranks that wait for this one
        if distributed.is_initialized():
            distributed.destroy_process_group()


def abandon() -> None:
    """Destroys any process group after a failure. It waits for no other rank, and hides no error behind its own."""
    with suppress(Exception):
        clean_up(lambda: _destroy(is_orderly=False))


@contextmanager
def destroyed_afterwards() -> Iterator[None]:
    try:
        yield
    except BaseException:
        abandon()
        raise
    _destroy(is_orderly=True)
