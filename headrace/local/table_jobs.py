"""Runs one-off work over a whole table in forked processes of this machine: snapshots, and scans for bad rows."""

from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from typing import Any

from headrace.background import clean_up
from headrace.config.pipeline_settings import PipelineSettings
from headrace.local import machine
from headrace.local.workers import ProcessWorkers, Work


def run_table_job(settings: PipelineSettings, work: Work, items: Sequence[int]) -> Iterator[Any]:
    """Yields `work`'s result for each item, as it is finished."""
    machine.require_linux()
    workers = machine.cores() if settings.loader.actors == "auto" else settings.loader.actors
    pool = ProcessWorkers(lambda: work, min(workers, len(items)))
    try:
        for finished in as_completed([pool.submit(item, f"Part {item} of the table") for item in items]):
            yield finished.result()
    finally:
        clean_up(pool.close)
