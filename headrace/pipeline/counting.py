"""Gives the orders that pack a split the lengths of its rows: from the cache, or else counted on an engine."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from headrace.batching.engine import Engine
from headrace.batching.lengths import prepared_lengths
from headrace.config.pipeline_settings import PipelineSettings
from headrace.engine import local_engine, make_engine
from headrace.lake.index import Index
from headrace.lake.row_lengths import LENGTHS, RowLengths
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order.packed import CountLengths
from headrace.pipeline.lengths import in_turn
from headrace.progress_bar import bar

_QUIET_SECONDS = 1


@dataclass(frozen=True)
class _Tables:
    """A split's tables, whose row groups are numbered through all of them. The engine's workers get a copy."""

    index: Index
    sources: Sequence[Source]  # one for each of its tables, whose rows come without the column that tells which

    def place_of(self, group: int) -> tuple[Source, int]:
        table, own = self.index.place_of(group)
        return self.sources[table], own

    def count(self, group: int, isolate_crashes: bool) -> tuple[int, np.ndarray]:
        source, own = self.place_of(group)
        if source.index.is_tokenised:
            return group, source.read_tokens(own)[LENGTHS].to_numpy()
        if source.index.is_prepared:
            return group, prepared_lengths(source.index, own, partial(source.read_stored, own))
        return group, source.read(own)[LENGTHS].to_numpy()


class LengthCounter:
    """The `CountLengths` of a split, whose `index` may join several tables. An engine is made only if one is needed."""

    def __init__(self, engine: Callable[[], Engine], index: Index, storage: Storage) -> None:
        self._engine, self._tables = engine, _Tables(index, [Source(table, storage) for table in index.tables])
        self._in_turn = partial(in_turn, self._entry(0)[0].cache, index.fingerprint())

    def __call__(self, groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        with self.one_pass(groups) as count:
            yield from count(groups)

    @contextmanager
    def one_pass(self, all_groups: np.ndarray) -> Iterator[CountLengths]:
        """Yields a function that is to be asked for these row groups in their order, some at a time.

        One job counts all that the cache lacks, since an engine takes longer to start than a small table to count.
        """
        lacking: set[int] | None = None  # found when the first is met
        job: Iterator[tuple[int, np.ndarray]] = iter(())
        early: dict[int, np.ndarray] = {}  # what the job has given before it was asked for

        def count(groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
            nonlocal lacking, job
            missing = set()
            for group in groups.tolist():
                if (lengths := early.pop(group, None) if group in (lacking or ()) else self._cached(group)) is None:
                    missing.add(group)
                else:
                    yield group, lengths
            if missing and lacking is None:
                later = all_groups[all_groups > groups.max()].tolist()
                lacking = missing | {group for group in later if self._cached(group) is None}
                job = cleanup.enter_context(closing(self._count(sorted(lacking))))
            elif lost := missing.difference(lacking or ()):  # by the cache, to another job that needed the room
                job = iter([*job, *self._count(sorted(lost))])
            while missing:
                group, lengths = next(job)
                if group in missing:
                    missing.remove(group)
                    yield group, lengths
                else:
                    early[group] = lengths

        with self._in_turn(), ExitStack() as cleanup:
            yield count
            list(job)  # lets it end by itself

    def _entry(self, group: int) -> tuple[RowLengths, str | None]:
        """Where a row group's lengths are kept, and under what."""
        source, own = self._tables.place_of(group)
        assert source.index.lengths
        return source.index.lengths, source.index.group_identity(own)

    def _cached(self, group: int) -> np.ndarray | None:
        kept, identity = self._entry(group)
        return kept.cached(identity)

    def _count(self, groups: list[int]) -> Generator[tuple[int, np.ndarray], None, None]:
        places = [(source.index, own) for source, own in map(self._tables.place_of, groups)]
        rows = sum(int(index.column("rows")[own]) for index, own in places)
        reads = list(dict.fromkeys(index for index, _ in places))
        work = "Counting tokens" if reads[0].is_tokenised else "Measuring rows"
        with bar(rows, unit=f"{work}: row", quiet_seconds=_QUIET_SECONDS) as counted:
            for group, lengths in self._engine().run_table_job(self._tables.count, groups, reads=reads):
                counted.update(len(lengths))
                kept, identity = self._entry(group)
                kept.keep(identity, lengths)  # a cluster's node has kept it only for itself
                yield group, lengths


def length_counter(settings: PipelineSettings, storage: Storage, index: Index) -> LengthCounter:
    """A private Ray has only this machine's cores too, and a loader needs none."""
    engine = partial(make_engine if settings.ray.address else local_engine, settings, storage)
    return LengthCounter(engine, index, storage)
