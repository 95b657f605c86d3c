"""Runs a saved model over a table, labelled or not, and writes parquet. The same command again goes on.

headrace predict model.init_from=runs/first/model.pt data.path=/lake/photos data.keep=[id] predict.out=/lake/scored
headrace predict task=clm model=distilbert/distilgpt2 model.pretrained=true data.path=/lake/web predict.out=/lake/losses
"""

from contextlib import ExitStack
from typing import Any

from tqdm import tqdm

from app import command
from headrace.config.command_settings import Settings
from headrace.progress_bar import bar
from headrace.urls import redact_url
from train.events import Progress, Started


def main(settings: Settings) -> None:
    from train.workflows.predict import predict

    batch_size = settings.loader.batch_size
    progress: tqdm

    def show(event: Any) -> None:
        nonlocal progress
        if isinstance(event, Started):
            rows_done = event.step_range.start_step * batch_size
            progress = cleanup.enter_context(bar(event.pipe.num_rows, initial=rows_done, unit="row"))
        elif isinstance(event, Progress):
            progress.set_postfix_str(f"{event.samples / event.seconds:,.0f} rows/s", refresh=False)
            progress.update(min(event.step * batch_size, progress.total or 0) - progress.n)

    with ExitStack() as cleanup:
        rows, bad_rows = predict(settings, show)
    data = settings.data
    which = "validation rows" if data.val_path or data.val_filter or data.val_fraction else "rows"
    marked = f", {bad_rows:,} of them bad (see the column `error`)" if bad_rows else ""
    print(f"Predicted {rows:,} {which}{marked}: {redact_url(str(settings.predict.out))}")


if __name__ == "__main__":
    command.run(main, __doc__, has_ranks=True)
