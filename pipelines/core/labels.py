"""Numbers the labels of a table."""

from collections.abc import Iterable
from typing import Any

Label = int | str

# Integer labels below this, or below twice the number of distinct labels, are their own class numbers.
_SMALL = 1024


def plain_label(value: Any) -> Label | None:
    """A cell as a label, or None if it holds none. Raises ValueError for a value that is no class."""
    if value is None or value != value:
        return None
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str):
        return value
    if hasattr(value, "isoformat"):
        return str(value)
    if value != int(value):  # pandas stores integers as floats once one of them is missing
        raise ValueError(f"{value} is not a whole number")
    return int(value)


def list_classes(labels: Iterable[Label]) -> list[Label]:
    """The label of each class number."""
    distinct = set(labels)
    numbers = [label for label in distinct if isinstance(label, int)]
    if len(numbers) < len(distinct):  # one split may hold 7 where another holds "7" and "007"
        return sorted({str(label) for label in distinct})
    if numbers and min(numbers) >= 0 and max(numbers) < max(_SMALL, 2 * len(numbers)):
        return list(range(max(numbers) + 1))
    return sorted(numbers)
