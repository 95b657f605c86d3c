"""The driver's loop while the ranks train, on either engine."""

from collections.abc import Callable
from typing import Any, Protocol

from headrace.background import in_background, until_done
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from train.events import Failed, OnEvent, Progress, Stopped
from train.launch.heartbeat import Heartbeat
from train.launch.termination import Termination
from train.launch.watchdog import Watchdog

_LOOK_SECONDS = 0.2


class RankError(Exception):
    """A rank raised something other than a `HeadraceError`. The message holds its traceback."""


class Board(Protocol):
    """Carries the ranks' messages to the driver: a `MonitorClient` on Ray, and a `StoreBoard` on the local engine."""

    def drain(self) -> list[Any]:
        """Returns the events and heartbeats that have been posted since the last call."""

    def ask_to_stop(self) -> None:
        """Has rank 0's next heartbeat tell it to save a checkpoint and leave."""


def watch(
    run_ranks: Callable[[], object],
    board: Board,
    on_event: OnEvent,
    sigterm: Termination,
    *,
    settings: RunSettings,
    world_size: int,
    meanwhile: Callable[[], object] = lambda: None,
) -> BaseException | None:
    """Calls `run_ranks` on another thread, and passes on the ranks' events until it ends. Returns its error, if any.

    Raises, without waiting for that thread, if a rank reports a failure or stands still, or a signal stops the run.
    """
    watchdog = Watchdog(
        world_size=world_size,
        timeout_seconds=settings.loader.timeout_seconds,
        start_up_seconds=settings.scale.wait_seconds,
    )
    running = in_background(run_ranks)
    try:
        for _ in until_done([running], _LOOK_SECONDS):
            for event in board.drain():
                if isinstance(event, Heartbeat):
                    watchdog.note(event)
                elif isinstance(event, Stopped):
                    sigterm.end(f", with a checkpoint at step {event.step}. The same command goes on.")
                elif isinstance(event, Failed) and event.expected:
                    raise HeadraceError(event.message)
                elif isinstance(event, Failed):
                    raise RankError(f"Rank {event.rank} failed:\n{event.message}")
                else:
                    watchdog.has_trained |= isinstance(event, Progress)
                    on_event(event)
            meanwhile()
            watchdog.check()
            sigterm.check_grace(has_trained=watchdog.has_trained)
            if sigterm.requested_at:
                board.ask_to_stop()
    except BaseException:
        board.ask_to_stop()  # in a notebook the process lives on, and the ranks would keep training
        raise
    return running.exception()
