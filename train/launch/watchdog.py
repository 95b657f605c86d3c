"""Ends a run that stands still, and names the rank that is to blame."""

import time
from collections import Counter
from datetime import timedelta

from headrace.batching.stalls import POOL_START_SECONDS
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from train.launch.heartbeat import WAITS_FOR_DATA, WAITS_FOR_RANKS, Heartbeat, beat_seconds

_SILENT_SECONDS = 10  # a rank whose heartbeat is this late counts as not answering


def collective_timeout(settings: RunSettings, world_size: int) -> timedelta:
    """How long a rank may wait for the others: longer than the watchdog does, since that names the one to blame."""
    silent_seconds = _SILENT_SECONDS + beat_seconds(1, world_size)
    longest = max(settings.loader.timeout_seconds, settings.scale.wait_seconds)
    return timedelta(seconds=longest + POOL_START_SECONDS + 4 * silent_seconds)


class Watchdog:
    """Raises on the driver when no rank has taken a batch for too long.

    Until the first batch, the limit is the longer of the two that it is given.
    """

    def __init__(self, *, world_size: int, timeout_seconds: float, start_up_seconds: float) -> None:
        self._world_size, self._timeout_seconds = world_size, timeout_seconds
        self._silent_seconds = _SILENT_SECONDS + beat_seconds(1, world_size) - beat_seconds(0, world_size)
        self._latest: dict[int, tuple[Heartbeat, float]] = {}  # each rank's last heartbeat, and when it came
        # The limit in force, and the setting that it comes from.
        self._limit = max((timeout_seconds, "loader.timeout_seconds"), (start_up_seconds, "scale.wait_seconds"))
        self._deadline = time.monotonic() + self._limit[0]
        self.has_trained = False  # whether any rank has taken a batch

    def note(self, heartbeat: Heartbeat) -> None:
        """Records a heartbeat, and moves the deadline if its rank has taken another batch."""
        previous, now = self._latest.get(heartbeat.rank), time.monotonic()
        batches_before = previous[0].batches if previous else 0
        if heartbeat.batches > batches_before:
            self._limit = self._timeout_seconds, "loader.timeout_seconds"
            self._deadline, self.has_trained = now + self._timeout_seconds, True
        self._latest[heartbeat.rank] = heartbeat, now

    def check(self) -> None:
        """Raises if the deadline has passed, saying what the likeliest culprits are doing."""
        now = time.monotonic()
        if now < self._deadline:
            return
        recent = {rank: beat.doing for rank, (beat, at) in self._latest.items() if now < at + self._silent_seconds}
        activities = {rank: recent.get(rank, "does not answer") for rank in range(self._world_size)}
        stuck = {rank: doing for rank, doing in activities.items() if doing not in (WAITS_FOR_DATA, WAITS_FOR_RANKS)}
        # A better diagnosis may yet come: a rank that waits for data raises an error of its own, which names the
        # slow stage, and one that seems to wait for the others may prove to be frozen.
        waits_for_data = WAITS_FOR_DATA in activities.values()
        cause_is_unclear = waits_for_data or not stuck
        last_deadline = self._deadline + 3 * self._silent_seconds + (POOL_START_SECONDS if waits_for_data else 0)
        if cause_is_unclear and now < last_deadline:
            return
        # On GPUs, ranks that only wait look stuck too, but all on the same line. So the rarest activity comes first.
        counts = Counter(activities.values())
        suspects = sorted((stuck or activities).items(), key=lambda pair: counts[pair[1]])
        named = "; ".join(f"rank {rank} {doing}" for rank, doing in suspects[:4])
        seconds, setting = self._limit
        raise HeadraceError(
            f"Training has stood still for {seconds:g} s: {named}. "
            f"If that is to be expected, raise {setting}={seconds:g}."
        )
