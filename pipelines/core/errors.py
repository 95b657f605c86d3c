"""Failures that a user can mend, shown as a message with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class HeadraceError(Exception):
    """Names the setting or the file at fault, and a way out."""


class BadRow(Exception):
    """One row cannot become a sample. The message says why; the caller knows which row."""


def suggest(typed: str, known: Iterable[str], *, limit: int = 30) -> str:
    """A sentence offering the closest known name, or else the known names."""
    names = list(known)
    same_letters = [name for name in names if name.lower() == typed.lower()]
    if close := same_letters or get_close_matches(typed, names, n=1, cutoff=0.75):
        return f"Did you mean {close[0]}?"
    return f"There are: {', '.join(names[:limit])}{', …' if len(names) > limit else ''}."


def human_bytes(count: float) -> str:
    """A size as settings accept it, such as `1.5GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{round(count, 1):g}{unit}"
        count /= 1024
    return f"{round(count, 1):g}TiB"
