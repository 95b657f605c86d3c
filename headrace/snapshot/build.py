"""Finds the snapshot of a table by its fingerprint, and builds whatever of it is missing."""

import json
import logging
import re
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any

from headrace import migrate
from headrace.batching.bad_rows import BadRowLog
from headrace.cells.paths import FileVersions
from headrace.config.pipeline_settings import PipelineSettings
from headrace.config.targets import recipe_entries
from headrace.engine import make_engine
from headrace.errors import Damaged, HeadraceError
from headrace.lake import folder_lock
from headrace.lake.index import Index
from headrace.lake.indexing import IndexedTable, index_table
from headrace.lake.marks import marked_as
from headrace.lake.privacy import keep_private
from headrace.lake.schema import EVERY_COLUMN
from headrace.lake.storage import Storage
from headrace.samples.base import Samples
from headrace.samples.rows import BAD
from headrace.snapshot.parts import STAGING, Parts, part_name
from headrace.tables.files_read import files_read
from headrace.tables.indexed import Tables
from headrace.tables.task_columns import selections
from headrace.urls import redact_url

log = logging.getLogger("headrace")

VERSION = 1
MANIFEST = "_snapshot.json"
_PART = re.compile(r"part-\d+\.parquet")


def snapshot_tables(settings: PipelineSettings, storage: Storage, source: Tables, samples: list[Samples]) -> Tables:
    """Finds or builds each split's snapshot, and indexes it to be read in place of `source`.

    `samples` has the task of each split of `source`.
    """
    indexed, splits = [], ("training", "validation")
    for split, index, task, selection in zip(splits, source.indexes, samples, selections(settings), strict=False):
        folder = _find_or_build(settings, storage, index, task, split, is_resumed=not source.indexed_tables)
        stored = replace(selection, path=folder, path_setting="snapshot.dir", version=None, filter=None, share=(0, 1))
        stored = replace(stored, minus_one_is_null="-1" not in map(str, source.classes))
        if index.is_prepared:
            stored = replace(stored, optional=(*index.schema.names, BAD))
        elif EVERY_COLUMN in stored.optional:  # of the source; a snapshot has one more
            stored = replace(stored, optional=tuple(index.schema.names))
        indexed.append(_with_marks_of(index, index_table(storage, stored)))
        if (rows := indexed[-1].index.num_rows) != index.num_rows:
            raise Damaged(
                f"The snapshot {folder} has {rows:,} rows, not {index.num_rows:,}. Remove it to build it anew."
            )
    return Tables([table.index for table in indexed], source.classes, indexed)


def _with_marks_of(source: Index, stored: IndexedTable) -> IndexedTable:
    """A snapshot stores JSON as plain text, and one that a release has built does not say so."""
    schema = stored.index.schema
    for field in source.schema:
        if (place := schema.get_field_index(field.name)) >= 0 and schema[place].type == field.type:
            schema = schema.set(place, marked_as(schema[place], {"": field}))
    return replace(stored, index=replace(stored.index, schema=schema))


def fingerprint(index: Index, steps: dict[str, Any]) -> str:
    """The name of a snapshot's folder: a hash of all that decides its contents.

    That is the source files' versions, the rows and columns taken from them, and `steps`, the recipe of the static
    transforms.
    """
    identity = {"version": VERSION, "source": index.fingerprint(), "steps": steps}
    return sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()[:20]


def _find_or_build(
    settings: PipelineSettings, storage: Storage, index: Index, samples: Samples, split: str, *, is_resumed: bool
) -> str:
    """Returns the folder of a split's complete snapshot."""
    if not index.schema.names:
        raise HeadraceError("snapshot.enabled=true has no columns to store. Name some in data.keep.")
    spread = settings.snapshot.spread and split == "training"
    recipe = samples.static_recipe() | {"spread": spread}
    if index.is_prepared:
        recipe["prepare"] = index.prepare.recipe(index)
    files = {name: value for name, value in recipe.items() if isinstance(value, FileVersions)}
    recipe |= {name: versions.digest for name, versions in files.items()}
    code = recipe_entries("snapshot.steps", settings.snapshot.steps)
    del code["snapshot.steps"]
    recipe |= code
    folder = f"{settings.snapshot.dir}/{fingerprint(index, recipe)}"
    # A release's snapshot serves a resumed run, and any other unless an image file or the user's code may be newer.
    for earlier_recipe in migrate.earlier_snapshot_recipes(recipe, {*files, *code}):
        earlier = f"{settings.snapshot.dir}/{fingerprint(index, earlier_recipe)}"
        if storage.exists(f"{earlier}/{MANIFEST}", may_be_denied=True) and not _is_complete(storage, folder):
            built_at = storage.call(f"{earlier}/{MANIFEST}", lambda fs, path: fs.modified(path)).timestamp()
            if is_resumed or (not code and all(versions.changed_at <= built_at for versions in files.values())):
                folder = earlier if _is_complete(storage, earlier) else folder
    keep_private(storage, folder, files_read(storage, settings, [index]), is_ours=True)
    if not _is_complete(storage, folder):
        with folder_lock.locked(storage, folder, f"snapshot.dir={folder}", wait=True):
            if not _is_complete(storage, folder):
                parts = Parts(index, storage, samples, split, folder, spread, settings.data.max_bad_rows)
                _build(settings, parts, recipe)
                return folder
    log.info(f"Found the {split} snapshot in {redact_url(folder)}")
    return folder


def _file_sizes(storage: Storage, folder: str) -> dict[str, int]:
    try:
        return {name: stat.size for name, stat in storage.walk(folder).items()}
    except FileNotFoundError:
        message = f"snapshot.dir: the bucket of {folder} does not exist. Create it first."
        raise HeadraceError(redact_url(message)) from None


def _is_complete(storage: Storage, folder: str) -> bool:
    return _changed_parts(storage, folder, _file_sizes(storage, folder)) == []


def _changed_parts(storage: Storage, folder: str, present: dict[str, int]) -> list[str] | None:
    """The parts that do not have the size that the manifest lists, or None if there is none. It is written last."""
    if MANIFEST not in present:
        return None
    try:
        files = json.loads(storage.read(f"{folder}/{MANIFEST}"))["files"]
        return [name for name, size in files.items() if _PART.fullmatch(name) and present.get(name) != size]
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _build(settings: PipelineSettings, parts: Parts, recipe: dict[str, Any]) -> None:
    """Removes any manifest, the parts that lack its sizes, and drafts. Writes the missing parts, then the manifest."""
    storage, folder, numbers = parts.storage, parts.folder, range(len(parts.groups))
    present = _file_sizes(storage, folder)
    drafts = [name for name in present if name.rpartition("/")[2].startswith(".part-")]
    for name in [*present.keys() & {MANIFEST}, *drafts, *(_changed_parts(storage, folder, present) or ())]:
        storage.remove(f"{folder}/{name}")
        present.pop(name, None)
    missing = to_convert = [n for n in numbers if part_name(n) not in present]
    if parts.spread and missing:  # a spread part draws on all the staged ones
        to_convert = [n for n in numbers if f"{STAGING}/{part_name(n)}" not in present]
    done = len(numbers) - len(to_convert)
    progress = f", going on after {done} of {len(numbers)} parts" if done else ""
    log.info(f"Building the {parts.split} snapshot in {redact_url(folder)}{progress}")

    engine = make_engine(settings, storage)
    run_job = partial(engine.run_table_job, reads=[parts.index], snapshot_dir=settings.snapshot.dir)
    bad_row_log = BadRowLog(parts.max_bad_rows)
    for bad_rows in run_job(parts.convert, to_convert, heading="Parts converted"):
        bad_row_log.add(bad_rows)
    if count := len(bad_row_log.bad_rows):
        log.warning(f"{count:,} bad row(s) are marked as such in the snapshot, and count when trained on.")
    if parts.spread:
        list(run_job(lambda number, _: parts.collect(number), missing, heading="Parts spread"))
    sizes = _file_sizes(storage, folder)
    manifest = {
        "version": VERSION,
        "source": redact_url(parts.index.root),
        "rows": parts.index.num_rows,
        "steps": recipe,
        "files": {part_name(n): sizes[part_name(n)] for n in numbers},
    }
    storage.write(f"{folder}/{MANIFEST}", json.dumps(manifest, indent=2).encode())
    storage.remove(f"{folder}/{STAGING}")
