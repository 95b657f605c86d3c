"""Settles one list of classes for all splits and sources, in which a label is found by its name."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from headrace.config.pipeline_settings import Data
from headrace.errors import HeadraceError
from headrace.lake import labels
from headrace.lake.index import Index
from headrace.lake.indexing import IndexedTable
from headrace.lake.labels import Label

log = logging.getLogger("headrace")

NO_LABEL = -1
_LISTED = 12


@dataclass(frozen=True)
class LabelColumn:
    """As much of an `IndexedTable` as decides the classes."""

    index: Index
    label_column: str | None
    labels: list[Label | None]


Labelled = IndexedTable | LabelColumn
SomeTable = TypeVar("SomeTable", IndexedTable, LabelColumn)


class ClassNumbers:
    """Maps labels to their indexes in `classes`, as `matcher` pairs them. A missing label becomes `NO_LABEL`."""

    def __init__(self, classes: list[Label]) -> None:
        self._classes = classes
        self._numbers = {str(label): number for number, label in enumerate(classes)}

    def of(self, label: Label | None) -> int:
        if label is None:
            return NO_LABEL
        if str(label) not in self._numbers:
            matched = labels.matcher(self._classes)(label)
            self._numbers[str(label)] = NO_LABEL if matched is None else self._numbers[str(matched)]
        return self._numbers[str(label)]

    def __call__(self, column: pa.Array) -> np.ndarray:
        encoded = column.dictionary_encode(null_encoding="encode")
        numbers = [self.of(labels.plain_label(value)) for value in encoded.dictionary.to_pylist()]
        return np.array(numbers, np.int64)[encoded.indices.to_numpy()]


def names_of(table: Labelled) -> list[str]:
    """The name of each number that the table's label column holds, if they have any."""
    return labels.class_names(table.index.schema.field(table.label_column)) if table.label_column else []


def named_labels(table: Labelled) -> list[Label]:
    """The table's distinct labels, with any numbers that have names replaced by those."""
    names = dict(enumerate(names_of(table)))
    return [names.get(label, label) if isinstance(label, int) else label for label in table.labels if label is not None]


def _are_words(classes: Sequence[Label]) -> bool:
    return not any(str(label).lstrip("-").isdigit() for label in classes)


def with_names(tables: Sequence[SomeTable], given: Sequence[Label] | None) -> list[SomeTable]:
    """Takes bare numbers for class numbers, and names them by `data.classes` or as another table does."""
    names = given or next(filter(None, map(names_of, tables)), [])
    if not names or not _are_words(names):
        return list(tables)

    def named(table: SomeTable) -> SomeTable:
        if not table.labels or not all(isinstance(label, int) for label in named_labels(table)):
            return table
        own = names
        if table.index.schema.field(table.label_column).type == pa.bool_():  # `[true,false]` does not name 0 "true"
            own = sorted(names, key=lambda name: str(name).lower() == "true")
        schema = labels.with_class_names(table.index.schema, str(table.label_column), own)
        return replace(table, index=replace(table.index, schema=schema))

    return list(map(named, tables))


def list_classes(tables: Sequence[Labelled], given: Sequence[Label] | None) -> list[Label]:
    """The label of each class number. Classes that a table has numbered itself keep their numbers."""
    if not any(table.labels for table in tables):
        return []
    if given:
        return list(given)
    declared = dict.fromkeys(name for table in tables for name in names_of(table))
    found = [label for table in tables for label in named_labels(table)]
    return [*declared, *sorted(set(map(str, found)) - declared.keys())] if declared else labels.list_classes(found)


def as_stored(classes: Sequence[Label], field: pa.Field) -> list[Label]:
    """What a label column holds for each class number. A class that its names lack gets a number that no row has."""
    if not (names := labels.class_names(field)) or all(isinstance(label, int) for label in classes):
        return list(classes)
    match = labels.matcher(map(str, classes))
    numbers = {name: number for spelling in (map(match, names), names) for number, name in enumerate(spelling)}
    return [numbers.get(str(label), -1000 - place) for place, label in enumerate(classes)]


def unknown_labels(table: Labelled, classes: Sequence[Label]) -> list[Label]:
    """The table's labels that are none of the classes."""
    known = set(map(str, as_stored(classes, table.index.schema.field(table.label_column)))) if table.labels else set()
    pairs = zip((label for label in table.labels if label is not None), named_labels(table), strict=True)
    return [name for label, name in pairs if str(label) not in known]


def check(
    data: Data, training: Sequence[Labelled], validation: Sequence[Labelled], classes: list[Label], setting: str
) -> None:
    """Raises for labels that may not be the classes that they seem, unless `data.classes` has decided.

    `setting` is the one that names their column.
    """
    tables, quoted = [*training, *validation], f"{setting}={training[0].label_column}"
    if training[0].labels and not any(map(named_labels, tables)):
        raise HeadraceError(f"{quoted} is null in every row. Name another.")
    if not data.val_fraction and any(table.labels for table in validation) and not any(map(named_labels, validation)):
        raise HeadraceError(
            f"No validation row has a label: {quoted} is null or -1 in each, as in "
            "many a test split. Choose other rows with data.val_path or data.val_filter, or set data.val_fraction."
        )
    if unknown := [label for table in tables for label in unknown_labels(table, classes)]:
        listing = "data.classes" if data.classes else "the table's ClassLabel names"
        raise HeadraceError(
            f"The label {unknown[0]!r} is not among {listing}. List every class in data.classes, or leave its rows out "
            "with data.filter."
        )
    if data.classes:
        return
    _refuse_doubtful_words(classes, declared=[set(names_of(table)) for table in tables])
    trained = {str(label) for table in training for label in named_labels(table)}
    validated = {str(label) for table in validation for label in named_labels(table)}
    if validated and not validated & trained and not data.val_fraction:
        raise HeadraceError(
            f"No validation label has a training row: they are {_some(sorted(validated))}, and training's are "
            f"{_some(sorted(trained))}. If they are meant to differ, list them all in data.classes."
        )
    _refuse_doubtful_numbers(tables)
    from_0, from_1 = ({str(start + number) for number in range(len(trained))} for start in (0, 1))
    if trained and not data.val_fraction and (trained, validated) in ((from_0, from_1), (from_1, from_0)):
        raise HeadraceError(
            "The labels of one split count from 0, and as many of the other count from 1, so they seem to be off by "
            "one. Renumber one of them. If they are meant so, list them all in data.classes."
        )
    if unseen := sorted(validated - trained):
        log.warning(
            f"{len(unseen):,} of {len(validated):,} validation labels have no training row, such as {unseen[0]}. Their "
            "rows count as mistakes."
        )


def _refuse_doubtful_words(classes: list[Label], declared: list[set[str]]) -> None:
    """`declared` has each table's ClassLabel names. Those of one table are meant as they are."""
    if alike := [own for own in labels.look_alikes(classes) if not any(names.issuperset(own) for names in declared)]:
        raise HeadraceError(
            f"The labels {' and '.join(map(ascii, alike[0][:3]))} look alike. List the classes in data.classes: a "
            f"label then joins the listed class that it looks like. The table has {_some(classes)}."
        )
    signs = {label for label in classes if isinstance(label, str) and label.strip() and not re.search(r"\w", label)}
    meant = set().union(*declared, signs if signs - {"-", "?"} else ())  # beside `+` or `!`, those two are classes
    words = [label for label in classes if isinstance(label, str) and label not in meant]
    if missing := [word for word in words if labels.may_mean_missing(word)]:
        raise _missing_label_error(missing[0], classes)


def _refuse_doubtful_numbers(tables: Sequence[Labelled]) -> None:
    """Raises if one table's bare numbers may be the class numbers of what another spells out."""
    numbers = {label for table in tables for label in named_labels(table) if isinstance(label, int)}
    for table in tables if numbers else ():
        names, own = names_of(table), named_labels(table)
        if numbers <= set(range(len(names))) and any(names[number] != str(number) for number in numbers):
            raise HeadraceError(
                f"One table's labels are bare numbers, and another's ClassLabel has the names {_some(names)}. If the "
                "numbers are those names, list the names in data.classes, in quotes. If both tables number their "
                f"classes alike, list the numbers from 0 to {len(names) - 1}."
            )
        if own and _are_words(own):
            raise HeadraceError(
                f"One table's labels are the numbers {_some(sorted(numbers))}, and another's are {_some(own)}. List "
                "the words in data.classes, in the order of the numbers, or list both if they are different classes."
            )


def refuse_missing_numbers(classes: list[Label]) -> None:
    """Raises for a −1 or −100 among class numbers. Labels of −1 and 1 alone are two classes."""
    negative = [label for label in classes if isinstance(label, int) and label < 0]
    if negative and all(map(labels.may_mean_missing, negative)) and classes != [-1, 1]:
        raise _missing_label_error(negative[0], classes)


def _missing_label_error(label: Label, classes: list[Label]) -> HeadraceError:
    return HeadraceError(
        f"The label {label!r} may mean that a row has no label. If so, leave those rows out with data.filter and "
        f"data.val_filter. If it is a class, list it in data.classes. The table has {_some(classes)}."
    )


def _some(classes: Sequence[Label]) -> str:
    return f"[{', '.join(map(repr, classes[:_LISTED]))}{', …' if len(classes) > _LISTED else ''}]"
