"""Has a worker fetch the files that its next ticket's cells name, while it builds the present one."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress

from headrace import forks
from headrace.background import helper_threads
from headrace.batching.builder import BatchBuilder, BuiltBatch
from headrace.batching.split import Split
from headrace.cells.downloads import Downloads
from headrace.order.tickets import Ticket
from headrace.samples.rows import Fetch
from headrace.samples.stage_clock import timing


def names_files(splits: Sequence[Split]) -> bool:
    """Whether workers gain from knowing their next ticket. Paths that `prepare` may change are known only in turn."""
    return any(not split.index.is_prepared and split.samples.names_files(split.index) for split in splits)


class FilesAhead(BatchBuilder):
    """A builder that can be told of tickets in advance. It finds their rows through `fetch_ahead`, on a thread."""

    def __init__(self, splits: Sequence[Split], fetch: Fetch, fetch_ahead: Fetch) -> None:
        super().__init__(splits, fetch)
        self._scout, self._downloads = BatchBuilder(splits, fetch_ahead), Downloads()
        self._looks: dict[Ticket, Future[None]] = {}
        self._last_look: list[Future[None]] = []

    def expect(self, ticket: Ticket, world_size: int) -> None:
        """Begins to fetch the files of a ticket that this builder will be given. It returns at once."""
        if ticket not in self._looks:
            thread = helper_threads(1)  # which ends with its work, so a builder needs no closing
            self._looks[ticket] = look = thread.submit(self._look, ticket, world_size, self._last_look)
            self._last_look = [look]
            thread.shutdown(wait=False)

    def _look(self, ticket: Ticket, world_size: int, earlier: list[Future[None]]) -> None:
        wait(earlier)
        split = self._splits[ticket.split]
        with suppress(Exception), forks.working():  # building the ticket meets the same error, in its turn
            if not split.index.is_prepared:
                each = self._scout.stored_rows(ticket, world_size)
                self._downloads.expect(ticket, [paths for rows in each for paths in split.samples.named_paths(rows)])

    def build(self, ticket: Ticket, world_size: int, *, isolate_crashes: bool = False) -> list[BuiltBatch]:
        self.expect(ticket, world_size)
        with timing("store"), forks.waiting():
            self._looks[ticket].result()
        del self._looks[ticket]
        with self._downloads.serving(ticket):
            return super().build(ticket, world_size, isolate_crashes=isolate_crashes)
