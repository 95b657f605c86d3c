"""Shows a table's rows, columns, partitions and classes, and how well its batches will mix. Needs no cluster.

python -m app.describe data.path=/lake/photos
python -m app.describe data.path=/lake/photos describe.step=120     also saves that batch as a picture
python -m app.describe data.path=/lake/photos describe.scan=true    also tries every row, on Ray
"""

import io
from pathlib import Path

from app import command
from app.settings import Settings
from pipelines.audit import find_bad_rows
from pipelines.build import build_pipeline
from pipelines.describe import describe
from pipelines.images.sheet import contact_sheet
from pipelines.lake.storage import shown
from pipelines.pipeline import Pipeline
from train.run_dir import RunDir

_LISTED = 10


def main(settings: Settings) -> None:
    print(*describe(settings), sep="\n", flush=True)
    options = settings.describe
    wants_picture = options.step is not None or options.picture
    if wants_picture or options.scan:
        pipe = build_pipeline(settings, epochs=1)
        if options.scan:
            _scan(pipe, RunDir(settings))
        if wants_picture:
            _draw(pipe, options.step or 0, options.picture)


def _draw(pipe: Pipeline, step: int, url: str | None) -> None:
    url, content = url or str(Path(f"batch-{step}.png").absolute()), io.BytesIO()
    contact_sheet(pipe.batch(step), pipe.classes).save(content, "JPEG" if url.endswith((".jpg", ".jpeg")) else "PNG")
    pipe.storage.write(url, content.getbuffer())
    print(f"\nSaved the batch of step {step} as {shown(url)}")


def _scan(pipe: Pipeline, run: RunDir) -> None:
    run.refuse_if_training_run()
    faults = find_bad_rows(pipe)
    print(f"\nBad rows: {len(faults):,} of {sum(split.index.num_rows for split in pipe.splits):,}")
    for fault in faults[:_LISTED]:
        print(f"  row {fault.row} of {fault.file}: {fault.reason}")
    if faults:
        run.save_bad_rows(faults)
        print(f"All are listed in {run}/bad_rows.jsonl. To train through them, set data.max_bad_rows={len(faults)}.")


if __name__ == "__main__":
    command.run(main, __doc__)
