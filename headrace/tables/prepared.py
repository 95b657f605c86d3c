"""How a table is indexed for `prepare`: with all its columns, of which the function's results decide the task's."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from headrace.config.pipeline_settings import PipelineSettings
from headrace.config.targets import build_transform
from headrace.errors import HeadraceError
from headrace.fields import Image, ImageWithMask
from headrace.fields.added import task_class
from headrace.lake.index import Index
from headrace.lake.selection import Selection
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.samples.base import RowFailure
from headrace.samples.child import ChildDied, result_in_child
from headrace.samples.opened_files import OpenedFiles
from headrace.samples.prepare import Prepare
from headrace.samples.rows import Rows
from headrace.tables.bucket_keys import bucket_columns
from headrace.tables.task_columns import columns_read, selections
from headrace.transforms.fingerprint import fingerprint

_WITNESS_ROWS = 32


def as_stored(settings: PipelineSettings, selection: Selection) -> Selection:
    """What to read from the files for one of `selections`."""
    if not settings.prepare:
        return selection
    return replace(
        selection,
        required=bucket_columns(settings) | ({selection.weight: "sampling.weight"} if selection.weight else {}),
        optional=(),
        if_present=(*selection.needed, *selection.if_present),  # among them the parts of structs
        for_prepare=True,
        label=None,
        balance=False,
    )


def stored_selections(settings: PipelineSettings) -> list[Selection]:
    return [as_stored(settings, selection) for selection in selections(settings)]


def build_prepare(settings: PipelineSettings, selection: Selection) -> Prepare:
    """The `Prepare` of one table, for one of its `selections`."""
    assert settings.prepare
    function, data = build_transform(settings.prepare, "prepare"), settings.data
    if "rng" in function.parameters:
        raise HeadraceError("prepare gets no `rng`, since it must make the same of a row each time. Draw in `map`.")
    _ = function.fingerprint  # before any call can change it
    fields = [field.with_columns(data.columns) for field in task_class(settings).fields.values()]
    images = {field.column for field in fields if isinstance(field, Image)}
    images |= {field.mask for field in fields if isinstance(field, ImageWithMask)}
    images |= {column for role, column in columns_read(settings).items() if role in ("image", "mask")}
    fixed = {selection.weight: "sampling.weight", selection.label if selection.balance else None: "sampling.balance"}
    has_map = settings.map or settings.val_map or settings.collate
    return Prepare(
        function=function,
        data=data,
        read=tuple(selection.required),
        if_present=selection.if_present,
        images=frozenset(images),
        never_matched=selection.never_matched,
        fixed=bucket_columns(settings) | {column: setting for column, setting in fixed.items() if column},
        passes_values=bool(has_map) and data.nulls == "objects" and not settings.snapshot.enabled,
        label=selection.label,
    )


def witnessed(prepare: Prepare, index: Index, storage: Storage) -> Prepare:
    """Adds the `witness`, so that cached results are not used after a change to a file that the function reads."""
    stored = Rows.of(Source(index, storage).read_stored(0))
    rows = stored.take(np.linspace(0, len(stored) - 1, min(len(stored), _WITNESS_ROWS)).astype(np.int64))

    def digest() -> str:
        opened = OpenedFiles()
        results = [[sorted(row.values), row.made, not row.bad] for row in prepare.each(index, rows)]
        return fingerprint([results, opened.versions()])

    with suppress(RowFailure, ChildDied):  # whoever meets that row next will say why
        return replace(prepare, witness=result_in_child(digest))
    return prepare


def prepared_as_saved(stored: Index, saved: Index, settings: PipelineSettings, selection: Selection) -> Index:
    """The index of some stored rows, with the columns that `prepare` made of them when `saved` was indexed."""
    if saved.stored_schema is None:
        return stored
    return stored.prepared(saved.schema, build_prepare(settings, selection))
