"""Orders a table's files as a person would read them, for a pipeline that does not shuffle."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

# A number that ends a word, as in `part-2` or `shard10`. The digits inside a hash or a UUID are no number.
_NUMBER = re.compile(r"(?<![A-Za-z0-9])[A-Za-z]*([0-9]+)(?![A-Za-z0-9])")
_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")


def sort_keys(paths: Sequence[str]) -> list[str]:
    """Return a text for each path, by which `day=2` sorts before `day=10`. Other paths keep the order of their text."""
    return _with_padded_numbers(_with_ranked_partitions(paths))


def _as_number(text: str) -> float:
    """NaN comes last. Compared as it is, it would leave the order to the sorting algorithm."""
    return math.inf if math.isnan(number := float(text)) else number


def _with_ranked_partitions(paths: Sequence[str]) -> list[str]:
    """Replace the values of each numeric partition key by their ranks, since they may be negative or fractions."""
    values = defaultdict(set)
    for key, value in (pair for path in paths for pair in _PARTITION.findall(path)):
        values[key].add(value)
    ranked: dict[str, str] = {}
    for key, own in values.items():
        with suppress(ValueError):
            ascending = sorted(sorted(own), key=_as_number)
            ranked |= {f"{key}={value}/": f"{key}={rank}/" for rank, value in enumerate(ascending)}
    return [_PARTITION.sub(lambda match: ranked.get(match[0], match[0]), path) for path in paths]


def _with_padded_numbers(paths: Sequence[str]) -> list[str]:
    """Give each number as many digits as the longest that stands in the same place of another path."""

    def place(match: re.Match[str]) -> str:
        return re.sub("[0-9]+", "0", match.string[: match.start(1)])

    widths: dict[str, int] = defaultdict(int)
    for match in (match for path in paths for match in _NUMBER.finditer(path)):
        widths[place(match)] = max(widths[place(match)], len(match[1]))

    def padded(match: re.Match[str]) -> str:
        return match[0].removesuffix(match[1]) + match[1].zfill(widths[place(match)])

    return [_NUMBER.sub(padded, path) for path in paths]
