"""Ends a run that stands still, and names the rank that is to blame."""

import time
from collections import Counter

from headrace.batching.stalls import POOL_START_SECONDS
from headrace.errors import HeadraceError
from train.launch.heartbeat import WAITS_FOR_DATA, WAITS_FOR_RANKS, Heartbeat

_SILENT_SECONDS = 10  # a rank with no heartbeat for this long counts as not answering


class Watchdog:
    """Raises on the driver when no rank has taken a batch for too long.

    Until the first batch, the limit is the longer of the two that it is given.
    """

    def __init__(self, *, world_size: int, timeout_seconds: float, start_up_seconds: float) -> None:
        self._world_size, self._timeout_seconds = world_size, timeout_seconds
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
        recent = {rank: beat.doing for rank, (beat, at) in self._latest.items() if now < at + _SILENT_SECONDS}
        activities = {rank: recent.get(rank, "does not answer") for rank in range(self._world_size)}
        stuck = {rank: doing for rank, doing in activities.items() if doing not in (WAITS_FOR_DATA, WAITS_FOR_RANKS)}
        # A better diagnosis may yet come: a rank that waits for data raises an error of its own, which names the
        # slow stage, and one that seems to wait for the others may prove to be frozen.
        waits_for_data = WAITS_FOR_DATA in activities.values()
        cause_is_unclear = waits_for_data or not stuck
        last_deadline = self._deadline + 3 * _SILENT_SECONDS + (POOL_START_SECONDS if waits_for_data else 0)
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
