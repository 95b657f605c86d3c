"""Has each source's rows made by a `Samples` of its own, since sources may store their columns in different ways."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from headrace.batching.padding import grown
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.source import SOURCE
from headrace.order.combined import places_by_value
from headrace.order.draws import Keys
from headrace.samples import buffers
from headrace.samples.base import Batch, Cost, Made, RowFailure, Runs, Samples
from headrace.samples.rows import Rows

_MAY_DIFFER = ("label_mean", "label_std")  # facts that only scale the model, for which the first source's will do
_OF_THE_FIRST = (
    "columns", "roles", "fields", "padding", "counters", "narrow", "vocabulary", "declares_inputs", "is_bucketed",
    "ragged", "joined", "functions", "packs_rows", "keeps_rows_whole", "collate", "facts", "normalizations",
)  # fmt: skip


class BySource(Samples):
    """Stands for the tasks of a split's sources, which it takes by name. The first finishes every batch."""

    def __init__(self, tasks: Mapping[str, Samples]) -> None:
        (first_name, first), *_ = tasks.items()
        self._by_key, self._tasks = dict(tasks), list(tasks.values())
        for name in _OF_THE_FIRST:
            setattr(self, name, getattr(first, name))
        self.is_thread_safe = all(task.is_thread_safe for task in self._tasks)
        self.cost = Cost(*map(max, zip(*(task.cost for task in self._tasks), strict=True)))
        self.gil_share = max(task.gil_share for task in self._tasks)
        self.hint_bytes = max(task.hint_bytes for task in self._tasks)
        shared = {fact: value for fact, value in first.facts().items() if not fact.startswith(_MAY_DIFFER)}
        for name, task in tasks.items():
            if uneven := sorted(task.padding.keys() ^ self.padding.keys()):
                raise HeadraceError(
                    f"Only one of data.sources.{first_name} and data.sources.{name} gives {uneven[0]}, but a batch has "
                    "the same arrays for all. Name the same roles in their columns."
                )
            facts = task.facts()
            for fact, value in shared.items():
                if (own := facts.get(fact)) != value:
                    raise HeadraceError(
                        f"data.sources.{name} gives {fact}={own}, but data.sources.{first_name} gives {value}. "
                        "Make them alike; for images, with a resize in `augment`."
                    )

    def of_source(self, key: str) -> Samples:
        return self._by_key[key]

    def recipe(self) -> dict[str, Any]:
        """The first source's, and the entries that only another has, such as the columns that it has found."""
        return {key: value for task in reversed(self._tasks) for key, value in task.recipe().items()}

    def _by_source(self, rows: Rows) -> Iterator[tuple[Any, np.ndarray]]:
        """Yields each source's task, with the places of its rows."""
        for source, places in places_by_value(rows.column(SOURCE).to_numpy()):
            yield self._tasks[source], places

    def names_files(self, index: Index) -> bool:
        return any(task.names_files(table) for task, table in zip(self._tasks, index.tables, strict=True))

    def named_paths(self, rows: Rows) -> list[Any]:
        return [own for task, places in self._by_source(rows) for own in task.named_paths(rows.take(places))]

    def make(self, rows: Rows, keys: Keys) -> Made:
        parts, bad = [], dict[int, str]()
        for task, places in self._by_source(rows):
            try:
                arrays, own_bad = task.make(rows.take(places), keys[places])
            except RowFailure as error:
                raise RowFailure(int(places[error.place]), error.setting, str(error)) from error
            parts.append((places, arrays))
            bad |= {int(places[place]): reason for place, reason in own_bad.items()}
        if len(parts) == 1:
            return Made(parts[0][1], bad)
        return Made({name: self._merged(name, parts, len(rows)) for name in parts[0][1]}, bad)

    def _merged(self, name: str, parts: list[tuple[np.ndarray, Batch]], count: int) -> np.ndarray:
        inner = [max(sizes) for sizes in zip(*(arrays[name].shape[1:] for _, arrays in parts), strict=True)]
        dtype = np.result_type(*(arrays[name] for _, arrays in parts))
        merged = (np.empty if dtype.kind not in "buif" else buffers.empty)((count, *inner), dtype)
        for places, arrays in parts:
            merged[places] = grown(arrays[name], (len(places), *inner), name, self.padding)
        return merged

    def pack(self, rows: Rows, runs: Runs, arrays: Batch) -> dict[int, str]:
        bad: dict[int, str] = {}
        sources = rows.column(SOURCE).to_numpy()
        places_of = dict(places_by_value(sources))
        for source, chosen in places_by_value(sources[runs.places]):
            task, places = self._tasks[source], places_of[source]
            own = runs.take(chosen)._replace(places=np.searchsorted(places, runs.places[chosen]))
            bad |= {int(chosen[run]): reason for run, reason in task.pack(rows.take(places), own, arrays).items()}
        return bad
