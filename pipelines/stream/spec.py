"""Describes a stream to the processes that run it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from headrace.order.tickets import StepRange, Ticket


@dataclass(frozen=True, kw_only=True)
class StreamSpec:
    """The splits, step range, rank count and ticket size of a feed's streams, or of one of them."""

    splits: Any  # an object reference to the list of `Split`s, which only the pool's actors fetch
    names: list[str]  # of the splits
    narrow: tuple[str, ...]  # see `Samples.narrow`
    step_range: StepRange
    world_size: int
    ticket_steps: int  # the most steps in a ticket
    block_bytes: int  # the estimated size of a built ticket
    prefetch_tickets: int  # how many tickets each actor has in flight
    verbose: bool
    names_files: bool = False  # whether cells are paths, whose files an actor fetches a ticket ahead
    streams: int = 1  # each serves consecutive ranks, as many as are on a trainer node
    stream: int | None = None  # the number of the one that this describes, if it is just one
    # Ray stores every ticket of a dataset before it runs the first, so a long stream is cut into segments.
    first_segment_tickets: int = 2000
    segment_tickets_per_actor: int = 5000

    @property
    def ranks(self) -> range:
        if self.stream is None:
            return range(self.world_size)
        return range(*(-(-number * self.world_size // self.streams) for number in (self.stream, self.stream + 1)))

    def stream_of(self, rank: int) -> int:
        return rank * self.streams // self.world_size

    def tickets(self, first_round: int = 0, ranks: range | None = None) -> Iterator[Ticket]:
        """Yields the tickets from this round on, with each round in the order of the ranks: by default the stream's."""
        return self.step_range.tickets(
            ticket_steps=self.ticket_steps,
            world_size=self.world_size,
            first_round=first_round,
            ranks=ranks or self.ranks,
        )

    def segments(self, first_round: int, actors: int) -> Iterator[list[Ticket]]:
        """Cuts the tickets from this round on into segments, each of which becomes one Ray Data dataset.

        A segment is prepared while the one before it runs, so it is at most eight times as long as that one.
        """
        tickets, count = self.tickets(first_round), self.first_segment_tickets
        while segment := list(islice(tickets, count)):
            yield segment
            count = min(8 * count, self.segment_tickets_per_actor * min(actors, 20))
