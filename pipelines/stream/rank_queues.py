"""Holds a stream's blocks until their ranks take them."""

import threading
from typing import Generic, TypeVar

Block = TypeVar("Block")


class BlockGone(Exception):
    """A rank asked for a round that it has already moved past, or that comes before the stream's start."""


class RankQueues(Generic[Block]):
    """A bounded queue of blocks for each rank, filled by one thread and read by many.

    Blocks arrive in rounds, one for each rank in turn, and at most `rounds_ahead` rounds ahead of the slowest rank.
    A block stays until its rank asks for a later round.
    """

    def __init__(self, *, world_size: int, first_round: int, rounds_ahead: int) -> None:
        self._world_size, self._rounds_ahead = world_size, rounds_ahead
        self._cursors = [first_round] * world_size  # the round that each rank last asked for
        self._blocks: list[dict[int, Block]] = [{} for _ in range(world_size)]  # by rank, then by round
        self._next_block_number = first_round * world_size
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    def put(self, block: Block) -> None:
        """Adds the stream's next block, and then waits until there is room for another."""
        with self._changed:
            round_, rank = divmod(self._next_block_number, self._world_size)
            self._next_block_number += 1
            if round_ >= self._cursors[rank]:
                self._blocks[rank][round_] = block
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._is_full())

    def fail(self, error: BaseException) -> None:
        """Makes `take` raise this error for any block that has not arrived."""
        with self._changed:
            self._failure = error
            self._changed.notify_all()

    def take(self, rank: int, round_: int, seconds: float) -> Block | None:
        """Drops the rank's earlier blocks and returns this round's, or None if it does not arrive within `seconds`."""
        with self._changed:
            if round_ < self._cursors[rank]:
                raise BlockGone(f"rank {rank} went back to round {round_}")
            self._cursors[rank] = round_
            queue = self._blocks[rank] = {r: block for r, block in self._blocks[rank].items() if r >= round_}
            self._changed.notify_all()
            self._changed.wait_for(lambda: round_ in queue or self._failure, seconds)
            if round_ not in queue and self._failure:
                raise self._failure
            return queue.get(round_)

    def laggards(self) -> list[int]:
        """Returns the slowest ranks if the stream is waiting for them, and otherwise none."""
        with self._changed:
            if not self._is_full():
                return []
            slowest = min(self._cursors)
            return [rank for rank, cursor in enumerate(self._cursors) if cursor == slowest]

    def _is_full(self) -> bool:
        next_round = self._next_block_number // self._world_size
        return next_round > min(self._cursors) + self._rounds_ahead
