"""Trains ResNet-50 fed by Headrace, by a tuned DataLoader, and on one batch that is held on the device.

The last is the ceiling. Only Headrace's run saves checkpoints. To give all three fewer cores, start it under `taskset`.
"""

import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import torch

from benchmarks.commands import parser_with_inputs
from benchmarks.loaders import tuned
from benchmarks.tables import prepare
from benchmarks.workloads import CORES, WORKLOADS, default_case
from headrace.config.compose import load_settings
from headrace.loader.ahead import converted
from headrace.loader.device import as_tensors
from headrace.pipeline.pipeline import build_pipeline
from train.events import Progress
from train.rank.learner import build_learner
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


def fed_by_dataloader(settings, objective, table, device, steps):
    """The same training step, and the same copy ahead. It too is timed over the second half."""
    case = replace(default_case("photos", table), batch_size=settings.loader.batch_size)
    valid = torch.ones(case.batch_size, dtype=torch.bool)
    batches = (batch | {"valid": valid} for batch in tuned.batches(case, 0))
    batches = chain([next(batches)], batches)  # its workers are forked on this thread
    on_device = converted(batches, partial(as_tensors, device=device), device, ahead=device.type == "cuda")
    learner = build_learner(settings, objective, device, total_steps=2 * steps)
    for _ in ("warm-up", "timed"):
        began = time.perf_counter()
        [learner.train_step(batch) for batch in islice(on_device, steps)][-1].item()
    return steps * case.batch_size / (time.perf_counter() - began)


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
        objective = build_objective(settings, pipe)
        ceiling = steps_per_second(settings, objective, pipe.batch(0), seconds=5) * settings.loader.batch_size
        peer_rate = fed_by_dataloader(settings, objective, table, device, args.steps)
    print(f"On {device} with {CORES} cores, engine={settings.engine}. The ceiling is {ceiling:,.0f} samples/s.")
    print(f"Headrace: {fed_rate:,.0f}, a share of {fed_rate / ceiling:.2f} (aim: 0.95)")
    print(f"Tuned DataLoader: {peer_rate:,.0f}, a share of {peer_rate / ceiling:.2f}")


if __name__ == "__main__":
    main()
