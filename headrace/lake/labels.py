"""Numbers the labels of a table."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

Label = int | str

# Integer labels below this, or below twice the number of distinct labels, are their own class numbers.
_SMALL_LABEL_LIMIT = 1024
_MEANS_MISSING = {"", "NULL", "null", "None", "nan", "NaN", "NA", "N/A", "<NA>", "\\N"}


def plain_label(value: Any) -> Label | None:
    """Convert a cell to a label, or to None if it is null or NaN. Raises ValueError for a value that is no class."""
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
    """Return the label of each class number.

    If any label is text, all become text and are sorted. Small non-negative integers are their own class numbers, gaps
    included. Other integers are sorted.
    """
    distinct = set(labels)
    numbers = [label for label in distinct if isinstance(label, int)]
    if len(numbers) < len(distinct):  # one split may hold 7 where another holds "7" and "007"
        return sorted({str(label) for label in distinct})
    if numbers and min(numbers) >= 0 and max(numbers) < max(_SMALL_LABEL_LIMIT, 2 * len(numbers)):
        return list(range(max(numbers) + 1))
    return sorted(numbers)


def notices(classes: list[Label]) -> Iterator[str]:
    """Yield a warning for classes that are probably one and the same, or no class at all."""
    by_likeness = defaultdict(list)
    for label in classes:
        if isinstance(label, str):
            by_likeness[_likeness(label)].append(label)
    if alike := [labels for labels in by_likeness.values() if len(labels) > 1]:
        more = f", as are {len(alike) - 1:,} more such sets" if len(alike) > 1 else ""
        yield f"The labels {' and '.join(map(ascii, alike[0][:3]))} look alike but are different classes{more}."
    missing: list[Label] = [label for label in classes if isinstance(label, str) and label.strip() in _MEANS_MISSING]
    if missing := [-1] if classes[:4] == [-1, 0, 1, 2] else missing:
        yield f"The label {missing[0]!r} is a class of its own. If it means no label, leave it out with data.filter."


def _likeness(label: str) -> str:
    """Return a label without what a reader would overlook: case, spaces, invisible marks, and how a number is spelt."""
    visible = (c for c in unicodedata.normalize("NFKC", label) if unicodedata.category(c)[0] not in "CZ")
    text = "".join(visible).casefold()
    return re.sub(r"^0+(?=\d)|\.0*$", "", text) if re.fullmatch(r"\d+(\.0*)?", text) else text
