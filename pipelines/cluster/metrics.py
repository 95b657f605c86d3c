"""Headrace's counters among Ray's own metrics, which Prometheus reads from each node with the prefix `ray_`."""

import time
from collections import Counter
from collections.abc import Callable, Mapping

from ray.util import metrics

from headrace.background import in_background

_EXPORT_SECONDS = 2
_OF_CACHES = {
    "needed_bytes": "Bytes of the row groups in the shuffle windows that a row store's clients have visited.",
    "missed_bytes": "Bytes that a row store had to read. The hit rate is 1 - missed / needed.",
}


def export_cache(counts: Callable[[], Mapping[str, int]]) -> None:
    """Follows a row store's counts for as long as this process lives."""
    counters = {name: metrics.Counter(f"headrace_cache_{name}", text) for name, text in _OF_CACHES.items()}

    def follow() -> None:
        before = Counter[str]()
        while True:
            now = Counter(counts())
            for name, counter in counters.items():
                if now[name] > before[name]:
                    counter.inc(now[name] - before[name])
            before = now
            time.sleep(_EXPORT_SECONDS)

    in_background(follow)


class RankMetrics:
    def __init__(self, rank: int) -> None:
        def counter(name: str, text: str) -> metrics.Counter:
            return metrics.Counter(f"headrace_{name}", text, ("rank",)).set_default_tags({"rank": str(rank)})

        self._samples = counter("samples", "Samples that a rank has been given.")
        self._waited = counter("wait_seconds", "Seconds that a rank has waited for its next ticket.")

    def note(self, *, samples: int, wait_seconds: float) -> None:
        self._samples.inc(samples)
        if wait_seconds > 0:
            self._waited.inc(wait_seconds)
