"""Lists this machine's disk caches and the snapshots in snapshot.dir, and prunes them. It touches nothing else.

headrace cache
headrace cache prune.cache=true prune.older_than_days=30
headrace cache prune.snapshots=true snapshot.dir=s3://lake/snapshots
"""

import time
from datetime import date

from app import command
from headrace.config.command_settings import Settings
from headrace.errors import HeadraceError, human_bytes
from headrace.imports import application
from headrace.lake.disk_cache import DiskCache
from headrace.lake.storage import Storage
from headrace.pipeline.idle_settings import is_changed
from headrace.pipeline.lengths import cache_of_lengths
from headrace.snapshot.stored import list_snapshots, remove_snapshot
from headrace.urls import redact_url

_DAY_SECONDS = 24 * 3600
_LOOK_LIKE_SELECTION = ("data.sources", "snapshot.size", "snapshot.format", "snapshot.quality", "snapshot.steps")


def main(settings: Settings) -> None:
    options, storage = settings.prune, Storage(settings.storage, settings.cache)
    if options.older_than_days and not (options.cache or options.snapshots):
        raise HeadraceError("prune.older_than_days needs prune.cache=true or prune.snapshots=true.")
    if options.cache or options.snapshots:
        _refuse_selection(settings)
    before = time.time() - options.older_than_days * _DAY_SECONDS
    for name, cache in {
        "Row groups, footers and token ids": storage.cache,
        "Token counts": cache_of_lengths(settings),
    }.items():
        _show_cache(name, cache, prune_before=before if options.cache else None)
    snapshots = list_snapshots(storage, settings.snapshot.dir)
    print(f"Snapshots in {redact_url(settings.snapshot.dir)}: {len(snapshots)}")
    refusals = []
    for snapshot in snapshots:
        name, size = snapshot.folder.rpartition("/")[2], human_bytes(sum(snapshot.files.values()))
        outcome = ""
        if options.snapshots and snapshot.built_at < before:
            try:
                remove_snapshot(storage, snapshot)
                outcome = ": removed"
            except HeadraceError as error:
                refusals.append(str(error))
        built = date.fromtimestamp(snapshot.built_at)
        print(f"  {name}  {built}  {size:>10}  {snapshot.contents}{outcome}")
    if refusals:
        raise HeadraceError("\n".join(refusals))


def _refuse_selection(settings: Settings) -> None:
    """Whoever names a table or a kind of snapshot expects the others to stay."""
    named = [key for key in _LOOK_LIKE_SELECTION if is_changed(settings, key)]
    if not application.is_bundled(settings.data.path):
        named.append("data.path")
    if named:
        raise HeadraceError(f"Pruning goes by age alone, so {named[0]} would not limit it. Leave it out.")


def _show_cache(name: str, cache: DiskCache, *, prune_before: float | None) -> None:
    try:
        freed = "" if prune_before is None else f", after removing {human_bytes(cache.prune(prune_before))}"
        sizes = [stat.st_size for _, stat in cache.entries()]
    except OSError as error:
        raise HeadraceError(f"Cannot use {cache.folder} (cache.dir): {error}") from None
    print(f"{name} in {cache.folder}: {len(sizes):,} entries, {human_bytes(sum(sizes))}{freed}")


if __name__ == "__main__":
    command.run(main, __doc__)
