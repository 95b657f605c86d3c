"""Trains ResNet-50 fed by Headrace, then on one batch held on the device, and prints the ratio of their speeds."""

import tempfile
import time

import torch

from app.config import load_settings
from pipelines.build import build_pipeline
from tests.benchmarks.speed import parser_with_inputs
from tests.benchmarks.workloads import WORKLOADS, prepare
from train.device import to_device
from train.events import Progress
from train.job import build_objective, train
from train.learner import Learner
from train.run_dir import RunDir


def fed(settings):
    """Over the second half of the run, when the pool is warm."""
    events = []
    train(settings, RunDir(settings), events.append)
    progress = [event for event in events if isinstance(event, Progress)]
    middle, last = progress[(len(progress) - 1) // 2], progress[-1]
    return (last.samples - middle.samples) / (last.seconds - middle.seconds)


def held(settings, device, steps):
    torch.backends.cudnn.benchmark = True
    pipe = build_pipeline(settings, epochs=1)
    learner = Learner(settings, build_objective(settings, pipe), device, total_steps=2 * steps)
    batch = to_device(pipe.batch(0), device, settings.image_size)
    for _ in ("warm-up", "timed"):
        began = time.perf_counter()
        [learner.train_step(batch) for _ in range(steps)][-1].item()
    return steps * settings.loader.batch_size / (time.perf_counter() - began)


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
        rates = fed(settings), held(settings, device, args.steps)
    print(f"On {device}: fed {rates[0]:,.0f} samples/s, held {rates[1]:,.0f}: {rates[0] / rates[1]:.2f}×")


if __name__ == "__main__":
    main()
