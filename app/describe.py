"""Shows a table's rows, columns, partitions and classes, and how well its batches will mix. Needs no cluster.

headrace describe data.path=/lake/photos
headrace describe data.path=/lake/photos describe.step=120     also that step's rows, and a picture of its images
headrace describe data.path=/lake/photos describe.scan=true    also tries every row, in parallel
headrace describe run.dir=runs/first describe.step=120         a saved run's changes and loss spikes, and that step
"""

import io
from pathlib import Path

from app import command
from headrace.config.command_settings import Settings
from headrace.errors import HeadraceError, printable
from headrace.lake.privacy import keep_private
from headrace.pipeline.describe import describe
from headrace.pipeline.describe_step import describe_step
from headrace.pipeline.pictures import picture
from headrace.pipeline.pipeline import Pipeline, build_pipeline
from headrace.pipeline.row_check import find_bad_rows
from headrace.tables.files_read import files_read
from headrace.urls import redact_url
from train.state.run_dir import RunDir
from train.workflows.run_report import RunReport

_LISTED_BAD_ROWS = 10


def main(settings: Settings) -> None:
    options, run = settings.describe, RunDir(settings)
    step = options.step or 0
    wants_step = options.step is not None or options.picture
    if settings.run.dir and not options.scan and run.record():
        report = RunReport(settings, run)
        print(*report.summary(), sep="\n", flush=True)
        if not wants_step:
            return
        pipe = report.pipeline(step)
        print(*report.step(pipe, step), sep="\n", flush=True)
    else:
        print(*describe(settings), sep="\n", flush=True)
        if not (wants_step or options.scan):
            return
        pipe = build_pipeline(settings, epochs=1)
        if options.scan:
            _scan_for_bad_rows(settings, pipe)
        if wants_step:
            print("", *describe_step(pipe, step), sep="\n", flush=True)
    if wants_step and (options.picture or not pipe.at_step(step).lacking):
        _save_contact_sheet(pipe.at_step(step), step, options.picture)


def _save_contact_sheet(pipe: Pipeline, step: int, url: str | None) -> None:
    """A batch without images is an error only if a `url` asks for its picture."""
    batch = pipe.batch(step)
    try:
        sheet = picture(pipe, batch)
    except HeadraceError:
        if url:
            raise
        return
    url = url or str(Path(f"batch-{step}.png").absolute())
    image_format = "JPEG" if url.endswith((".jpg", ".jpeg")) else "PNG"
    content = io.BytesIO()
    sheet.save(content, image_format)
    keep_private(pipe.storage, url, files_read(pipe.storage, pipe.settings, pipe.tables.indexes))
    pipe.storage.write(url, content.getbuffer())
    print(f"\nSaved the batch of step {step} as {redact_url(url)}")


def _scan_for_bad_rows(settings: Settings, pipe: Pipeline) -> None:
    run = RunDir(settings)
    run.keep_private(settings, pipe.tables.indexes)
    run.refuse_if_training_run()
    bad_rows = find_bad_rows(pipe)
    print(f"\nBad rows: {len(bad_rows):,} of {sum(split.index.num_rows for split in pipe.splits):,}")
    for bad_row in bad_rows[:_LISTED_BAD_ROWS]:
        print(printable(f"  row {bad_row.row} of {bad_row.file}: {bad_row.reason}"))
    if bad_rows:
        run.save_bad_rows(bad_rows)
        print(f"All are listed in {run}/bad_rows.jsonl. To train through them, set data.max_bad_rows={len(bad_rows)}.")


if __name__ == "__main__":
    command.run(main, __doc__)
