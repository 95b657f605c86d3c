"""Trains a model from partitioned parquet. With no data.path, it trains on the bundled sample.

headrace train data.path=/lake/photos model=resnet18 run.dir=runs/first
"""

from contextlib import closing

from app import command
from app.progress import Display, pace, validation_line, verdict
from headrace.batching.stage_times import StageTimes
from headrace.config.command_settings import Settings
from headrace.pipeline import accounts
from train.state.run_dir import RunDir
from train.workflows.fit import train


def main(settings: Settings) -> StageTimes | None:
    """Trains and prints a summary. Returns where the pool's time went, or None if nothing was left to train."""
    run = RunDir(settings)
    with closing(Display()) as display:
        result = train(settings, run, display)

    rows = result["rows"]
    last_pace = f": {pace(display.last)}" if display.last else ""
    tokens = f" ({result['tokens']:,} tokens)" if "tokens" in result else ""
    print(f"Trained to step {result['steps']:,}{tokens}{last_pace}.")
    left_out = "filtered or held out" if settings.data.val_fraction else "filtered"
    print(
        f"Rows: {rows['found']:,} found, {rows['filtered']:,} {left_out}, {rows['dropped_at_tail']:,} dropped "
        f"at the tail of each epoch, {rows['replaced']:,} bad and {'padded' if 'packing' in result else 'replaced'}."
    )
    if "packing" in result:
        print(accounts.packing_line(result["packing"]))
    for source in result.get("sources", {}).items():
        print(accounts.source_line(*source))
    counts = result["counts"] | {"bad validation rows masked": rows["masked_in_validation"]}
    for name, count in counts.items():
        if count:
            print(f"{name.replace('_', ' ').capitalize()}: {count:,}.")
    if result["val_rows"]:
        print(validation_line(result))
    if best := result["best"]:
        unit = "validation" if settings.train.validate_every else "epoch"
        early = f", then {settings.train.patience} {unit}(s) without gain" if result["stopped_early"] else ""
        print(f"Best {best['metric']}: {best['value']:.4f} at step {best['step']:,}, saved as best.pt{early}.")
    if display.last and display.last.seconds and display.stage_times:
        print(verdict(display.last, display.stage_times, display.settings, on_gpu=display.on_gpu))
    print(f"Saved model.pt and result.json in {run}")
    return display.stage_times


if __name__ == "__main__":
    command.run(main, __doc__, has_ranks=True)
