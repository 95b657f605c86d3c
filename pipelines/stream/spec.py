"""Describes a stream to the processes that run it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from headrace.imports.aliases import formerly
from headrace.order.tickets import StepRange, Ticket


class StartupThrottle(NamedTuple):
    """Limits the pool to a stream's first rounds, until a rank asks for a later one.

    Working far ahead would take the cores from ranks that are still starting on the same nodes.
    """

    early: frozenset[Ticket]  # the tickets that need not wait
    lifted: Any  # an object reference that becomes ready once a rank asks for a later ticket


@formerly(course="step_range", held="throttled")
@dataclass(frozen=True, kw_only=True)
class StreamSpec:
    """The splits, step range, rank count and ticket size of one stream."""

    splits: Any  # an object reference to the list of `Split`s, which only the pool's actors fetch
    names: list[str]  # of the splits
    narrow: tuple[str, ...]  # see `Samples.narrow`
    step_range: StepRange
    world_size: int
    ticket_steps: int  # the most steps in a ticket
    block_bytes: int  # the estimated size of a built ticket
    prefetch_tickets: int  # how many tickets each actor has in flight
    verbose: bool
    throttled: bool = False  # whether the stream begins with a `StartupThrottle`
    # Ray stores every ticket of a dataset before it runs the first, so a long stream is cut into segments.
    first_segment_tickets: int = 2000
    segment_tickets_per_actor: int = 5000

    def tickets(self, first_round: int = 0) -> Iterator[Ticket]:
        """Yields the tickets from this round on, with each round in the order of the ranks."""
        tickets = self.step_range.tickets(ticket_steps=self.ticket_steps, world_size=self.world_size)
        return islice(tickets, first_round * self.world_size, None)

    def segments(self, first_round: int, actors: int) -> Iterator[list[Ticket]]:
        """Cuts the tickets from this round on into segments, each of which becomes one Ray Data dataset.

        A segment is prepared while the one before it runs, so it is at most eight times as long as that one.
        """
        tickets, count = self.tickets(first_round), self.first_segment_tickets
        while segment := list(islice(tickets, count)):
            yield segment
            count = min(8 * count, self.segment_tickets_per_actor * min(actors, 20))
