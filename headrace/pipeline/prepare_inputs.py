"""Keeps cached ids from outliving a change to a file, module or variable that `prepare` read while they were made.

Which those are shows only as it runs, and perhaps on a single row. So whoever tokenises lists them in the cache, each
with its version, beside the key of the ids. A later run that finds one of them changed takes another key.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256

from headrace.lake.disk_cache import DiskCache
from headrace.samples.opened_files import version

_MOST_INPUTS = 256  # a function may open a file for each row
_RAY_COPIES = "/runtime_resources/"  # of the user's files, which do not outlast a job


@dataclass(frozen=True)
class PrepareInputs:
    """The list under one key. Each input has a numbered entry, since an entry cannot be rewritten."""

    cache: DiskCache
    key: str

    def current(self) -> "PrepareInputs":
        """This list if nothing in it has changed, or else the one for the inputs as they are now."""
        changed = sorted((name, now) for name, then in self._listed() if (now := version(name)) != then)
        if not changed:
            return self
        return PrepareInputs(self.cache, sha256(repr([self.key, changed]).encode()).hexdigest()).current()

    def add(self, names: Iterable[str]) -> None:
        """Lists those that are new. Another process may take an entry first, and then it tries the next."""
        if not (new := [name for name in names if _RAY_COPIES not in name]):
            return
        for number in range(_MOST_INPUTS):
            if self._at(number) is None:
                self.cache.put(self._entry(number), json.dumps([new[0], version(new[0])]).encode())
            listed = self._at(number)
            if not listed or not (new := [name for name in new if name != listed[0]]):
                return

    def _listed(self) -> Iterator[list[str]]:
        for number in range(_MOST_INPUTS):
            if not (listed := self._at(number)):
                return
            yield listed

    def _at(self, number: int) -> list[str] | None:
        content = self.cache.get(self._entry(number))
        return None if content is None else json.loads(bytes(content))

    def _entry(self, number: int) -> str:
        return f"{self.key} input {number}"
