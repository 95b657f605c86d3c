"""Trains ResNet-50 fed by Headrace, then on one batch held on the device, and prints the ratio of their speeds."""

import tempfile
import time

import torch

from benchmarks.commands import parser_with_inputs
from benchmarks.tables import prepare
from benchmarks.workloads import WORKLOADS
from headrace.config.compose import load_settings
from headrace.pipeline.pipeline import build_pipeline
from train.events import Progress
from train.state.run_dir import RunDir
from train.workflows.fit import train
from train.workflows.model_speed import steps_per_second
from train.workflows.objective import build_objective


def fed(settings):
    """Over the second half of the run, when the pool is warm, and by the wall clock, so that every pause counts."""
    events = []
    train(settings, RunDir(settings), lambda event: events.append((time.perf_counter(), event)))
    progress = [(at, event.samples) for at, event in events if isinstance(event, Progress)]
    (began, before), (ended, after) = progress[(len(progress) - 1) // 2], progress[-1]
    return (after - before) / (ended - began)


def main():
    parser = parser_with_inputs(__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("overrides", nargs="*", help="such as loader.decode=device")
    args = parser.parse_args()
    table = prepare(WORKLOADS["photos"], args.photos, args.scratch)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with tempfile.TemporaryDirectory() as folder:
        typed = [
            f"data.path={table}",
            f"run.dir={folder}",
            "model=resnet50",
            "loader.batch_size=256",
            "scale.workers=1",
        ]
        typed += ["train.precision=bf16", "train.epochs=1000", f"train.max_steps={2 * args.steps}"]
        settings = load_settings([*typed, "logging.tensorboard=false", *args.overrides])
        fed_rate, pipe = fed(settings), build_pipeline(settings, epochs=1)
        held = steps_per_second(settings, build_objective(settings, pipe), pipe.batch(0), seconds=10)
        held_rate = held * settings.loader.batch_size
    print(f"On {device}, engine={settings.engine}: fed {fed_rate:,.0f} samples/s, held {held_rate:,.0f}")
    print(f"Share of the ceiling: {fed_rate / held_rate:.2f} (aim: 0.95)")


if __name__ == "__main__":
    main()
