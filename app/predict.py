"""Runs a saved model over a table, labelled or not, and writes parquet. The same command again goes on.

headrace predict model.init_from=runs/first/model.pt data.path=/lake/photos data.keep=[id] predict.out=/lake/scored
"""

from contextlib import closing
from typing import Any

from tqdm import tqdm

from app import command
from headrace.config.command_settings import Settings
from headrace.progress_bar import bar
from headrace.urls import redact_url
from train.events import Progress, Started


class _Display:
    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def __call__(self, event: Any) -> None:
        if isinstance(event, Started):
            self._batch_size = event.pipe.split.batcher.batch_size
            self._bar = bar(event.pipe.num_rows, initial=event.step_range.start_step * self._batch_size, unit="row")
        elif isinstance(event, Progress) and self._bar is not None:
            self._bar.set_postfix_str(f"{event.samples / event.seconds:,.0f} rows/s", refresh=False)
            self._bar.update(min(event.step * self._batch_size, self._bar.total or 0) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def main(settings: Settings) -> None:
    from train.workflows.predict import predict

    with closing(_Display()) as display:
        rows, bad_rows = predict(settings, display)
    data = settings.data
    which = "validation rows" if data.val_path or data.val_filter or data.val_fraction else "rows"
    marked = f", {bad_rows:,} of them bad (see the column `error`)" if bad_rows else ""
    print(f"Predicted {rows:,} {which}{marked}: {redact_url(str(settings.predict.out))}")


if __name__ == "__main__":
    command.run(main, __doc__, has_ranks=True)
