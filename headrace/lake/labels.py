"""Numbers the labels of a table."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa

from headrace.lake.schema import CLASS_NAMES

Label = int | str

# Integer labels below this, or below twice the number of distinct labels, are their own class numbers.
_SMALL_LABEL_LIMIT = 1024
# As `_likeness` spells them.
_MEANS_MISSING = {"", "null", "none", "nan", "na", "n/a", "#n/a", "<na>", "nat", "\\n", "-", "?", "-1", "-1.0", "-100"}


def plain_label(value: Any) -> Label | None:
    """Convert a cell to a label, or to None if it is null or NaN. Raises ValueError for a value that is no class."""
    if value is None or value != value:
        return None
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str) or hasattr(value, "isoformat"):
        return str(value)
    if value != int(value):  # pandas stores integers as floats once one of them is missing
        raise ValueError(f"{value} is not a whole number")
    return int(value)


def read_labels(values: pa.Array, classes: Sequence[Label] | None, *, minus_one_is_null: bool) -> list[Label | None]:
    """Convert cells to labels, and those to the `classes` that they stand for, if any are given."""
    labels = [None if label == -1 and minus_one_is_null else label for label in map(plain_label, values.to_pylist())]
    return list(map(matcher(classes), labels)) if classes else labels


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


def look_alikes(labels: Iterable[Label]) -> list[list[str]]:
    """Return each set of labels that are probably one and the same."""
    by_likeness = defaultdict(list)
    for label in labels:
        if isinstance(label, str):
            by_likeness[_likeness(label)].append(label)
    return [own for own in by_likeness.values() if len(own) > 1]


def may_mean_missing(label: Label) -> bool:
    """Whether a label is one that people write where they have none, such as `N/A` or −1."""
    return _likeness(str(label)) in _MEANS_MISSING


def matcher(classes: Iterable[Label]) -> Callable[[Label | None], Label | None]:
    """Return a function that gives the class which a stored label stands for.

    That is the class of the same text, or else the only one that it looks like. Any other label gives None if it means
    that there is no label, and otherwise stays as it is.
    """
    by_text, by_likeness = {str(label): label for label in classes}, defaultdict(list)
    for text, label in by_text.items():
        by_likeness[_likeness(text)].append(label)

    def match(label: Label | None) -> Label | None:
        if label is None:
            return None
        if str(label) in by_text:
            return by_text[str(label)]
        if len(alike := by_likeness.get(_likeness(str(label)), [])) == 1:
            return alike[0]
        return None if may_mean_missing(label) else label

    return match


def with_class_names(schema: pa.Schema, column: str, names: Sequence[Label]) -> pa.Schema:
    """Return the schema with a name for each number that a label column holds.

    Names that repeat, or that only spell their own numbers, identify no class and are left out.
    """
    texts = list(map(str, names))
    if len(set(texts)) < len(texts) or texts == list(map(str, range(len(texts)))):
        return schema
    named = schema.field(column).with_metadata({CLASS_NAMES: json.dumps(texts)})
    return schema.set(schema.get_field_index(column), named)


def class_names(field: pa.Field) -> list[str]:
    """Return the name of each number that a label column holds, or nothing if its numbers have no names."""
    return json.loads((field.metadata or {}).get(CLASS_NAMES, "[]"))


def _likeness(label: str) -> str:
    """Return a label without what a reader would overlook: case, spaces, invisible marks, and how a number is spelt."""
    visible = (c for c in unicodedata.normalize("NFKC", label) if unicodedata.category(c)[0] not in "CZ")
    text = "".join(visible).casefold()
    return re.sub(r"^0+(?=\d)|\.0*$", "", text) if re.fullmatch(r"\d+(\.0*)?", text) else text
