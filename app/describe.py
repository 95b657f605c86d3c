"""Shows a table's rows, columns, partitions and classes, and how well its batches will mix. Needs no cluster.

headrace describe data.path=/lake/photos
headrace describe data.path=/lake/photos describe.step=120     also saves that batch as a picture
headrace describe data.path=/lake/photos describe.scan=true    also tries every row, in parallel
"""

import io
from pathlib import Path

from app import command
from headrace.config.command_settings import Settings
from headrace.errors import printable
from headrace.lake.privacy import keep_private
from headrace.pipeline.describe import describe
from headrace.pipeline.pictures import picture
from headrace.pipeline.pipeline import Pipeline, build_pipeline
from headrace.pipeline.row_check import find_bad_rows
from headrace.tables.files_read import files_read
from headrace.urls import redact_url
from train.state.run_dir import RunDir

_LISTED_BAD_ROWS = 10


def main(settings: Settings) -> None:
    print(*describe(settings), sep="\n", flush=True)
    options = settings.describe
    wants_picture = options.step is not None or options.picture
    if wants_picture or options.scan:
        pipe = build_pipeline(settings, epochs=1)
        if options.scan:
            _scan_for_bad_rows(settings, pipe)
        if wants_picture:
            _save_contact_sheet(pipe, options.step or 0, options.picture)


def _save_contact_sheet(pipe: Pipeline, step: int, url: str | None) -> None:
    url = url or str(Path(f"batch-{step}.png").absolute())
    image_format = "JPEG" if url.endswith((".jpg", ".jpeg")) else "PNG"
    content = io.BytesIO()
    picture(pipe, pipe.batch(step)).save(content, image_format)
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
