"""Builds a pipeline from its settings: index, snapshot, plan, task."""

import json
import logging
from functools import partial
from typing import Any

import numpy as np

from pipelines import memory
from pipelines.core import mixing
from pipelines.core.errors import HeadraceError, human_bytes
from pipelines.core.labels import Label
from pipelines.core.ledger import Ledger
from pipelines.core.plan import Plan
from pipelines.fill import Split
from pipelines.lake.index import Index
from pipelines.lake.storage import Storage
from pipelines.lake.survey import Survey
from pipelines.pipeline import Pipeline
from pipelines.settings import PipelineSettings
from pipelines.snapshot.build import snapshot_tables
from pipelines.tables import Tables, index_tables, selections, task_class
from pipelines.targets import code_digests, instantiate
from pipelines.tasks.base import Context, Samples
from pipelines.tasks.labels import ClassNumbers

log = logging.getLogger("headrace")

_LARGE_GROUP_BYTES = 256 * 2**20


def build_pipeline(settings: PipelineSettings, *, epochs: int, tables: Tables | None = None) -> Pipeline:
    storage = Storage(settings.storage, settings.cache)
    tables = tables or index_tables(settings, storage)
    samples = build_samples(settings, storage, tables)
    if settings.snapshot.enabled:
        tables = snapshot_tables(settings, storage, tables, samples)
        samples = build_samples(settings.as_stored_in_snapshot(), storage, tables)
    splits = [
        Split(
            index=index,
            plan=make_plan(settings, index, training=task is samples[0]),
            samples=task,
            keep=settings.data.keep,
            training=task is samples[0],
            max_bad_rows=settings.data.max_bad_rows,
        )
        for index, task in zip(tables.indexes, samples, strict=True)
    ]
    _check_plans(settings, [split.plan for split in splits])
    if tables.surveys and (advice := mixing_advice(splits[0].plan, tables.surveys[0], tables.classes)):
        log.warning(advice)
    ledger = Ledger(settings.data.max_bad_rows)
    pipeline = partial(
        Pipeline, settings=settings, storage=storage, classes=tables.classes, epochs=epochs, ledger=ledger
    )
    return pipeline(split=splits[0], validation=pipeline(split=splits[1], validation=None) if splits[1:] else None)


def build_samples(settings: PipelineSettings, storage: Storage, tables: Tables) -> list[Samples]:
    built: list[Samples] = []
    for index in tables.indexes:
        training = built[0] if built else None
        context = Context(settings=settings, index=index, storage=storage, classes=tables.classes, training=training)
        built.append(instantiate(settings.task.samples, "task.samples", context))
    return built


def make_plan(settings: PipelineSettings, index: Index, *, training: bool) -> Plan:
    """Validation is read in order, and pads its tail."""
    return Plan(
        group_rows=index.column("rows"),
        group_bytes=index.column("bytes"),
        group_strata=index.column("stratum"),
        seed=settings.seed,
        shuffle=training and settings.shuffle.enabled,
        window_bytes=settings.shuffle.window_bytes,
        window_rows=settings.shuffle.window_rows,
        batch_size=settings.loader.batch_size,
        drop_last=training and settings.loader.drop_last,
        same_every_epoch=not training,
        weights=index.weights,
    )


def _check_plans(settings: PipelineSettings, plans: list[Plan]) -> None:
    if not plans[0].steps_per_epoch:
        raise HeadraceError(
            f"loader.batch_size={settings.loader.batch_size} is more than the table's {plans[0].num_rows} rows. "
            "Lower it, or set loader.drop_last=false."
        )
    if (limit := settings.cache.memory_bytes) != "auto" and not settings.ray.address:
        memory.check_limit(plans, limit, nodes=1)
    if (largest := max(plan.group_bytes.max() for plan in plans)) > _LARGE_GROUP_BYTES:
        log.warning(
            f"The largest row group holds {human_bytes(largest)} and is read whole, which takes about "
            f"{human_bytes(3 * largest)} of memory for a moment. Row groups of 16 to 128MiB read and mix better."
        )


def counts_by_class(found: Survey, classes: list[Label]) -> mixing.GroupCounts:
    """Each row group's class numbers and their counts. Null labels are left out."""
    numbers = np.fromiter(map(ClassNumbers(classes).of, found.labels), np.int64)
    labelled = [(numbers[places], counts) for places, counts in found.label_counts]
    return [(number[number >= 0], counts[number >= 0]) for number, counts in labelled]


def mixing_advice(plan: Plan, found: Survey, classes: list[Label]) -> str | None:
    """What would mend the plan, if its batches will hold too few labels."""
    if not classes or not plan.shuffle or plan.num_windows == 1:
        return None
    counts = counts_by_class(found, classes)
    if (share := mixing.measure(plan, counts).share) >= mixing.GOOD:
        return None
    better = mixing.window_that_mixes(plan, counts)
    changes = [f"shuffle.window_rows={better.window_rows}"] * (better.window_rows != plan.window_rows)
    changes += [f"shuffle.window_bytes={human_bytes(better.window_bytes)}"] * (better.window_bytes != plan.window_bytes)
    return (
        f"Batches will mix poorly: they hold {share:.0%} as many distinct labels as under a full shuffle. "
        f"Set {' '.join(changes)}, or spread the rows once with snapshot.enabled=true snapshot.spread=true."
    )


def table_recipe(settings: PipelineSettings) -> dict[str, Any]:
    """The settings that change batches and are known without reading anything, by name."""
    data, chosen = settings.data, selections(settings)
    filters = [selection.filter and selection.filter.canonical for selection in chosen]
    snapshot = settings.snapshot.model_dump(exclude={"dir"}) if settings.snapshot.enabled else {"enabled": False}
    code = code_digests([settings.task.samples, snapshot.get("steps")], "task.samples")
    recipe = {
        "seed": settings.seed,
        "task": settings.task.name,
        "task.samples": settings.task.samples,
        "data.filter": filters[0],
        "data.val_filter": filters[1] if data.val_filter else None,
        "data.val_path": data.val_path and "set",
        "data.val_fraction": data.val_fraction,
        "data.keep": data.keep,
        "loader.batch_size": settings.loader.batch_size,
        "loader.drop_last": settings.loader.drop_last,
        **{f"data.columns.{role}": data.columns[role] for role in task_class(settings).roles},
        **{f"sampling.{name}": value for name, value in settings.sampling},
        **{f"shuffle.{name}": value for name, value in settings.shuffle},
        **{f"snapshot.{name}": value for name, value in snapshot.items()},
        **{f"the code of {name}": digest for name, digest in code.items()},
    }
    return json.loads(json.dumps(recipe))
