"""Learns what `prepare` makes of a table, in workers: its columns' types, and its labels.

Every row is tried if the task needs its classes, packs its rows or has a snapshot. Otherwise a sample is, and a later
row that does not fit what was learned stops the run.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.batching.engine import Engine
from headrace.config.pipeline_settings import PipelineSettings
from headrace.engine import local_engine, make_engine
from headrace.errors import HeadraceError, first_line, suggest
from headrace.fields.added import task_class
from headrace.lake import marks
from headrace.lake.index import Index
from headrace.lake.indexing import IndexedTable, index_table, with_labels
from headrace.lake.schema import expand_patterns, is_list
from headrace.lake.selection import Selection
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.pipeline.findings import Findings, joined, survey_group
from headrace.pipeline.lengths import cache_of_lengths, in_turn
from headrace.progress_bar import bar
from headrace.samples import made_columns
from headrace.samples.prepare import Prepare
from headrace.tables.prepared import build_prepare, witnessed

_VERSION = 1  # of what is cached; part of its key
_SAMPLED_ROWS, _SAMPLED_BYTES, _FEWEST_GROUPS, _MOST_GROUPS = 1024, 2**29, 4, 32
_REPEATED_ROWS = 64  # of a table, which are prepared twice to see that nothing is random


def surveyed(
    settings: PipelineSettings, storage: Storage, table: IndexedTable, selection: Selection, *, counts_all: bool = False
) -> IndexedTable:
    """The table as the task reads it, given the stored one and the task's `selection`.

    With `counts_all`, the labels of all rows are counted even if `data.classes` lists them.
    """
    if not settings.prepare:
        return table
    prepare, index = witnessed(build_prepare(settings, selection), table.index, storage), table.index
    needs_labels = selection.label and (counts_all or not settings.data.classes)
    is_whole = bool(needs_labels or task_class(settings).packs_rows or settings.snapshot.enabled)
    by_group = _survey(settings, storage, index, prepare, is_whole=is_whole)
    found = joined(index, by_group)
    if not found.good_rows:
        raise HeadraceError(f"prepare finds every row bad that it was tried on, the first since {found.first_bad}.")
    unknown = [name for name, own in found.fields.items() if name in found.made - found.passed and _has_gap(own.type)]
    if not is_whole and set(unknown).difference(prepare.if_present):
        by_group = _survey(settings, storage, index, prepare, is_whole=True)
        found = joined(index, by_group)
    _refuse_absent_columns(settings, storage, index, prepare, selection, found)
    if (label := selection.label) and label not in found.made:  # so it keeps its ClassLabel, and can be balanced
        required = {**table.selection.required, label: selection.required[label]}
        stored = replace(table.selection, required=required, label=label, balance=selection.balance)
        table = index_table(storage, replace(stored, version=index.table_version))
    elif label:
        counts = _for_each_group({group: own.labels for group, own in by_group.items()}, index)
        table = with_labels(table, label, counts, selection.classes)
    fields = [_settled(name, found, table.index, prepare) for name in found.fields]
    fields = [own for own in fields if not (own.name in prepare.if_present and _is_empty(own.type))]
    return replace(table, index=table.index.prepared(pa.schema(fields), prepare))


def _is_empty(kind: pa.DataType) -> bool:
    return kind == pa.null() or (is_list(kind) and _is_empty(kind.value_type))


def _has_gap(kind: pa.DataType) -> bool:
    """Whether some part of a column has held only nulls, so that its type is unknown."""
    return kind == pa.null() or any(_has_gap(kind.field(n).type) for n in range(kind.num_fields))


def _settled(name: str, found: Findings, stored: Index, prepare: Prepare) -> pa.Field:
    """A column that is only passed on keeps its stored field, and so does JSON that some rows pass on.

    Only a kept column can promise to have no nulls.
    """
    field = found.fields[name]
    is_unchanged = prepare.needs_column(name) and name not in found.made and name in stored.schema.names
    if is_unchanged or (name in found.passed and marks.JSON in marks.marks_of(stored.schema.field(name)).values()):
        field = stored.schema.field(name)
    elif name in found.passed:
        try:
            field = made_columns.widened(field, stored.schema.field(name))
        except made_columns.UNFIT as error:
            raise HeadraceError(
                f"prepare passes {name} on from some rows, and changes its type in others ({first_line(error)}). Have "
                "it return one type for every row."
            ) from None
    is_kept = name in expand_patterns(prepare.data.keep, [name], prepare.never_matched)
    is_typed = is_kept and prepare.data.nulls == "objects" and made_columns.has_no_place_for_null(field)
    return field.with_nullable(field.nullable or not is_typed)


def _refuse_absent_columns(
    settings: PipelineSettings, storage: Storage, index: Index, prepare: Prepare, selection: Selection, found: Findings
) -> None:
    named = dict.fromkeys(expand_patterns(settings.data.keep, list(found.fields), prepare.never_matched), "data.keep")
    named |= {name: f"{setting}={name}" for name, setting in selection.required.items()}
    if absent := next((name for name in named if name not in found.fields), None):
        keeping_all = replace(prepare, data=settings.data.model_copy(update={"keep": ("*",)}), passes_values=True)
        names = dict.fromkeys(
            [*joined(index, _survey(settings, storage, index, keeping_all)).fields, *index.schema.names]
        )
        raise HeadraceError(
            f"{named[absent]}: prepare returns no {absent}, nor has {selection.quoted_path} one. "
            + suggest(absent, names)
        )


def _for_each_group(sampled: dict[int, Counter[Any]], index: Index) -> list[Counter[Any]]:
    """Each row group's labels, to choose a shuffle window by. If only some were counted, the others' are guessed.

    They are like the nearest counted group's if rows of one group tend to share their label, and otherwise like all.
    """
    groups, pooled = np.array(sorted(sampled)), sum(sampled.values(), Counter())

    def chance_of_a_match(each: Sequence[Counter[Any]]) -> float:
        pairs = sum(own.total() * (own.total() - 1) for own in each)
        return sum(count * (count - 1) for own in each for count in own.values()) / max(1, pairs)

    is_grouped = chance_of_a_match(list(sampled.values())) > 1.5 * chance_of_a_match([pooled]) + 0.02
    nearest = np.searchsorted((groups[1:] + groups[:-1]) / 2, np.arange(index.groups.num_rows))
    return [sampled[own] if own == n or is_grouped else pooled for n, own in enumerate(groups[nearest].tolist())]


def _survey(
    settings: PipelineSettings, storage: Storage, index: Index, prepare: Prepare, *, is_whole: bool = False
) -> dict[int, Findings]:
    """Takes the findings of row groups from the cache, or else has workers make them. Ranks take turns."""
    groups, most_rows = list(range(index.groups.num_rows)), None
    if not is_whole and index.num_rows > _SAMPLED_ROWS:
        count = np.clip(_SAMPLED_BYTES // max(1, index.column("bytes").mean()), _FEWEST_GROUPS, _MOST_GROUPS)
        groups = np.unique(np.linspace(0, groups[-1], int(count), dtype=np.int64)).tolist()
        most_rows = _SAMPLED_ROWS // len(groups)
    recipe = [_VERSION, prepare.recipe(index), prepare.fixed, prepare.passes_values, prepare.label, most_rows]
    keys = {
        group: f"{own} {recipe} {sorted(prepare.never_matched)}"
        for group in groups
        if (own := index.group_identity(group))
    }
    cache = cache_of_lengths(settings)
    with in_turn(cache, index.fingerprint()):
        cached = {group: cache.get(key) for group, key in keys.items()}
        by_group = {group: Findings.of_bytes(bytes(own)) for group, own in cached.items() if own is not None}
        if missing := [group for group in groups if group not in by_group]:
            make: Callable[..., Engine] = make_engine if settings.ray.address and not most_rows else local_engine
            repeated = -(-_REPEATED_ROWS // len(groups))
            work = partial(survey_group, Source(index, storage), prepare, most_rows, repeated)
            with bar(len(missing), unit="Preparing: row group", quiet_seconds=1) as progress:
                for group, content in make(settings, storage).run_table_job(work, missing, reads=[index]):
                    progress.update(1)
                    by_group[group] = Findings.of_bytes(content)
                    if group in keys:
                        cache.put(keys[group], content)
    return dict(sorted(by_group.items()))
