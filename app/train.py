"""Trains a model from partitioned parquet. With no data.path, it trains on the bundled sample.

python -m app.train data.path=/lake/photos model=resnet18 run.dir=runs/first
"""

from contextlib import closing

from app import command
from app.progress import Display, pace, scores
from app.settings import Settings
from train.job import train
from train.run_dir import RunDir


def main(settings: Settings) -> None:
    run = RunDir(settings)
    with closing(Display()) as display:
        result = train(settings, run, display)
    rows = result["rows"]
    print(f"Trained to step {result['steps']:,}{f': {pace(display.last)}' if display.last else ''}.")
    print(
        f"Rows: {rows['found']:,} found, {rows['filtered']:,} filtered, {rows['dropped_at_tail']:,} dropped "
        f"at the tail of each epoch, {rows['replaced']:,} bad and replaced."
    )
    if result["val_rows"]:
        metrics = {
            key[4:]: value for key, value in result.items() if key.startswith("val_") and isinstance(value, float)
        }
        masked = f" ({rows['masked_in_validation']:,} bad rows masked)" if rows["masked_in_validation"] else ""
        print(f"Validation on {result['val_rows']:,} rows{masked}: {scores(metrics)}.")
    print(f"Saved model.pt and result.json in {run}")


if __name__ == "__main__":
    command.run(main, __doc__)
