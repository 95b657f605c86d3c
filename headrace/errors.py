"""The errors that a user can mend, and helpers for wording their messages."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches

from headrace.urls import redact_url

# Control characters, those that reverse the direction of text, and the stand-ins for bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(line: object) -> str:
    """One line of text in which nothing acts on a terminal. Labels and names of files may hold anything."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(line))


def safe_to_show(message: str) -> str:
    """A message of any number of lines, printable and without secrets in its URLs."""
    return "\n".join(map(printable, redact_url(message).split("\n")))


def _make_record_safe(record: logging.LogRecord) -> bool:
    record.msg, record.args = safe_to_show(record.getMessage()), None
    return True


logging.getLogger("headrace").addFilter(_make_record_safe)


class HeadraceError(Exception):
    """A failure that the user can mend. Commands show its message with no traceback.

    The message names the setting or the file to blame, and a way out.
    """

    def __str__(self) -> str:
        return safe_to_show(super().__str__())


class Damaged(HeadraceError):
    """A file that Headrace wrote is no longer as it was written."""


class BadRow(Exception):
    """One row cannot become a sample. The message says why; the caller knows which row."""


def suggest(typed: str, known: Iterable[str], *, limit: int = 30) -> str:
    """A sentence offering the closest known name, or else the known names."""
    names = list(known)
    same_but_for_case = [name for name in names if name.lower() == typed.lower()]
    if close := same_but_for_case or get_close_matches(typed, names, n=1, cutoff=0.75):
        return f"Did you mean {close[0]}?"
    return f"There are: {', '.join(names[:limit])}{', …' if len(names) > limit else ''}."


def human_bytes(count: float) -> str:
    """Formats a size in the way that settings accept it, such as `1.5GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{round(count, 1):g}{unit}"
        count /= 1024
    return f"{round(count, 1):g}TiB"


def cure_for(error: BaseException) -> str:
    """A sentence to add to a message, with its leading space, if the error is of a limit that the user can raise."""
    return " Raise the limit with `ulimit -n`." if "Too many open files" in str(error) else ""


def first_line(error: BaseException) -> str:
    """The first line of an error's message, or the name of its type if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def last_line(error: BaseException) -> str:
    """The last line of an error's message, which is the cause itself if the message is a traceback."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


def in_other_words(message: str, words: Mapping[str, str]) -> str:
    """The message, with the names of some settings replaced by those that the user knows them by."""
    if not words:
        return message
    return re.sub(rf"(?<![\w./])({'|'.join(map(re.escape, words))})(?![\w/])", lambda name: words[name[0]], message)


@contextmanager
def reworded(words: Mapping[str, str]) -> Iterator[None]:
    """Puts the message of any `HeadraceError` `in_other_words`."""
    try:
        yield
    except HeadraceError as error:
        error.args = (in_other_words(str(error), words),)
        raise
