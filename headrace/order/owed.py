"""What a table still owes of an epoch that it began in an earlier phase. A timeline saves these values.

However many changes that epoch has met, they describe its rest directly, from the order with which it began.
"""

import base64
import zlib
from typing import Any, NamedTuple

import numpy as np


class Cut(NamedTuple):
    """One way in which a window's tokens were packed, and how far that had got when it was given up."""

    step: int  # it lacked the rows that were left out by then
    width: int
    start: int  # of the window, on the line of tokens
    position: int  # of the first sequence that did not come


class Repacking(NamedTuple):
    """How far the tokens have got that were packed anew, for another width or without some rows."""

    window: int = 0  # all earlier ones are done
    cuts: tuple[Cut, ...] = ()  # each took some of what the one before had left of that window
    cursor: int = 0  # and then everything up to this token was taken in order
    position: int = 0  # among the sequences of the present packing


class Owed(NamedTuple):
    epoch: int  # the table's own
    begun: int  # a step: the epoch's order lacks the rows that were left out by then
    width: int  # of that order's sequences, or 0
    position: int = 0  # in that order
    seen: str = ""  # the later positions that have come too, since buckets take rows out of turn
    repacking: Repacking | None = None

    def at(self, position: int, seen: np.ndarray) -> "Owed":
        """The same epoch, once the positions before this one have come, and some others."""
        bits = np.zeros(seen.max(initial=position - 1) + 1 - position, bool)
        bits[seen[seen >= position] - position] = True
        text = base64.b64encode(zlib.compress(np.packbits(bits).tobytes())).decode() if len(bits) else ""
        return self._replace(position=position, seen=text)

    def seen_positions(self) -> np.ndarray:
        content = zlib.decompress(base64.b64decode(self.seen)) if self.seen else b""
        return self.position + np.flatnonzero(np.unpackbits(np.frombuffer(content, np.uint8)))

    @classmethod
    def of_json(cls, values: list[Any]) -> "Owed":
        owed = cls(*values)
        if not owed.repacking:
            return owed
        window, cuts, *others = owed.repacking
        return owed._replace(repacking=Repacking(window, tuple(Cut(*cut) for cut in cuts), *others))
