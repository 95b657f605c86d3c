"""Builds the part that runs the user's `map`, `val_map` and `collate`."""

from headrace.batching.sample_map import SampleMap
from headrace.config.pipeline_settings import PipelineSettings
from headrace.config.targets import build_transform
from headrace.errors import HeadraceError
from headrace.samples.base import Samples
from headrace.samples.functions import SampleFunctions
from headrace.samples.kept_columns import KeptColumns
from headrace.tables.bucket_keys import has_buckets


def sample_map(settings: PipelineSettings, task: Samples, kept: KeptColumns, *, training: bool) -> SampleMap | None:
    """One split's, or None if the user has no function of single samples."""
    given = _functions(settings, training=training)
    if given and task.functions:
        raise HeadraceError("map and collate do the work of task.samples.steps and its collate. Give one pair.")
    if not (functions := given or task.functions):
        return None
    named = functions.setting if functions.steps else functions.collate_setting
    if (lists := settings.data.lists) != "objects":
        raise HeadraceError(
            f"data.lists={lists} makes arrays of a whole batch, but {named} takes single rows. Move its work to "
            "batch_steps."
        )
    if settings.loader.decode == "device" and task.normalizations():
        raise HeadraceError(f"{named} needs the pixels, which loader.decode=device makes later. Leave one out.")
    added = {"row_id": True, "valid": True, "source": settings.data.sources, "bucket": has_buckets(settings)}
    return SampleMap(functions, task, kept, tuple(name for name, is_added in added.items() if is_added))


def _functions(settings: PipelineSettings, *, training: bool) -> SampleFunctions | None:
    """If either split has a function, both do, so that their batches are collated alike."""
    if not (settings.map or settings.val_map or settings.collate):
        return None
    key = "val_map" if settings.val_map and not training else "map"
    target, collate = getattr(settings, key), settings.collate
    steps = (build_transform(target, key),) if target else ()
    return SampleFunctions(steps=steps, collate=build_transform(collate, "collate") if collate else None, setting=key)
