"""Keeps validation and test rows out of training."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa

from headrace.config.pipeline_settings import Data
from headrace.errors import HeadraceError
from headrace.lake.filters import Filter
from headrace.lake.indexing import IndexedTable, index_table
from headrace.lake.partitions import is_partition
from headrace.lake.schema import plain_type
from headrace.lake.storage import Storage
from headrace.lake.value_counts import count_values

_TRAINING = r"train(?:ing|val)?"
_TEST = r"(?:public|private)?test(?:ing)?|hold_?out|held_?out"
_VALIDATION = r"val(?:id(?:ation)?)?|dev|eval(?:uation)?"
_SPLIT_COLUMN = re.compile(r"(.+_)?split|(sub)?set|usage", re.IGNORECASE)
_NOTHING_BUT_HELD_OUT = re.compile(r"(test|val|valid|validation)([-_][0-9].*|\.parquet)?", re.IGNORECASE)
_MAY_BE_HELD_OUT = re.compile(f"{_TEST}|{_VALIDATION}", re.IGNORECASE)  # a quick test that most names fail
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")


@cache
def _as_word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|[/_.\s-])(?:{pattern})(?:set|data)?[0-9]*(?:$|[/_.\s-])", re.IGNORECASE)


def _has_word(pattern: str, text: str) -> bool:
    """Whether the text has such a word, as `test-00000.parquet`, `val2017` and `xTest` do, and `latest` does not."""
    word = _as_word(pattern)
    return bool(word.search(text) or word.search(_CAMEL_HUMP.sub("_", text)))


def _is_held_out(text: str) -> bool:
    return _has_word(f"{_TEST}|{_VALIDATION}", text) and not _has_word(_TRAINING, text)


def without_validation_rows(storage: Storage, training: IndexedTable, shared: Mapping[str, np.ndarray]) -> IndexedTable:
    """Returns the training table, indexed anew if it has `shared` rows, which are also validation rows."""
    selection = training.selection
    if not shared:
        return training
    if sum(map(len, shared.values())) == training.index.num_rows:
        raise HeadraceError(
            f"Every row of {selection.quoted_path} is also a validation row, so none is left to train on. Choose other "
            "rows with data.val_path or data.val_filter, or set data.val_fraction. `headrace evaluate` scores any rows."
        )
    return index_table(storage, replace(selection, without=shared, version=training.index.table_version))


def refuse_mixed_splits(storage: Storage, training: IndexedTable, data: Data) -> None:
    """Raises if the training rows include a test or validation split that the settings do not ask for by name."""
    read = np.unique(training.index.column("file")).tolist()
    paths = [training.index.files[file].path for file in read]
    _refuse_by_file_name(training, paths, data)
    offsets = {file.path: offset for offset, file in enumerate(training.listing.files)}
    listed = [training.listing.origin(path)[0] for path in paths]
    for key, values in training.listing.partitions.items():
        if key not in data.columns.values():  # a class may be called `train`
            _refuse_by_value(key, listed, values.take([offsets[path] for path in paths]).to_pylist(), data)
    fields = {field.name: field for schema in training.schemas.values() for field in schema}
    for name in filter(_SPLIT_COLUMN.fullmatch, fields.keys() - training.listing.partitions.keys()):
        if plain_type(fields[name].type) == pa.large_string() and name not in data.columns.values():
            counted = count_values(storage, training.index.as_stored, pa.field(name, pa.large_string()))
            files = np.searchsorted(read, training.index.column("file")[counted["group"].to_numpy()])
            _refuse_by_value(name, np.take(listed, files).tolist(), counted["value"].to_pylist(), data)


def _refuse_by_file_name(training: IndexedTable, paths: list[str], data: Data) -> None:
    """Each path of a list is judged alone, since to list two splits is to ask for both.

    So is each folder in it, since `training_data/` may hold both `train.parquet` and `test.parquet`. A name that says
    nothing but `test` or `validation` also counts beside files that name no split.
    """
    if not any(map(_MAY_BE_HELD_OUT.search, paths)):
        return
    examples: dict[tuple[object, ...], dict[bool, str]] = defaultdict(dict)
    for path in paths:
        listed, own_path = training.listing.origin(path)
        *folders, file = own_path.split("/")
        parts = [*(folder for folder in folders if not is_partition(folder)), file]
        if any(map(_NOTHING_BUT_HELD_OUT.fullmatch, parts)) or not _is_held_out("/".join(parts)):
            examples["plain", listed].setdefault(_is_held_out("/".join(parts)), path)
        for depth in range(len(parts)):
            name = "/".join(parts[depth:])
            if (is_held_out := _is_held_out(name)) or _has_word(_TRAINING, name):
                examples[listed, *parts[:depth]].setdefault(is_held_out, path)
    if mixed := next((own for own in examples.values() if len(own) > 1), None):
        setting = data.setting("path")
        raise HeadraceError(
            f"{setting} has {mixed[False]} and also {mixed[True]}, which looks like a test or validation split. Narrow "
            f"it to the training files with a folder or a glob, such as 'train*'. To train on several splits, list "
            f"each: {setting}=[…,…]."
        )


def _refuse_by_value(column: str, listed: list[int], values: list[object], data: Data) -> None:
    """`values` are those of a column or a partition key, each with the number of the listed path that has it."""
    by_path = defaultdict(set)
    for number, value in zip(listed, values, strict=True):
        by_path[number].add(str(value))
    is_filtered = bool(data.filter) and column in Filter(str(data.filter), data.setting("filter")).columns
    for own in by_path.values():
        trained = sorted(value for value in own if not _is_held_out(value))
        held_out = sorted(own - set(trained))
        if not _SPLIT_COLUMN.fullmatch(column):  # another key counts only if its values are nothing but splits' names
            trained = [value for value in trained if re.fullmatch(_TRAINING, value, re.IGNORECASE)]
            held_out = [value for value in held_out if re.fullmatch(f"{_TEST}|{_VALIDATION}", value, re.IGNORECASE)]
        elif not column.lower().endswith("split"):  # a `subset` may be a topic, such as `human_eval`
            trained = [value for value in trained if _has_word(_TRAINING, value)]
        if is_filtered:  # `split != 'test'` is a choice of the rest, but `split != 'val'` has overlooked the test rows
            held_out = [value for value in held_out if _has_word(_TEST, value) and f"'{value}'" not in str(data.filter)]
        if trained and held_out:
            trained.sort(key=lambda value: not _has_word(_TRAINING, value))
            rest = f"({data.filter}) AND " if data.filter else ""
            start = f'{data.setting("filter")}="{rest}{column}'
            raise HeadraceError(
                f"The training rows mix splits: {column} is {trained[0]!r} in some and {held_out[0]!r} in others. Set "
                f"""{start} = '{trained[0]}'", or to train on both, {start} IN ('{trained[0]}', '{held_out[0]}')"."""
            )
