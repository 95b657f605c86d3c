"""Times the first training step on each engine and on plain Ray Train with Ray Data, and the first `pipe.batch`.

python -m benchmarks.startup --photos DIR
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.commands import answer, ask, parser_with_inputs, seconds_since_start
from benchmarks.workloads import WORKLOADS, default_case


def finish():
    answer({"seconds": seconds_since_start()})


def headrace(case, folder, *overrides):
    from headrace.config.compose import load_settings
    from train.events import Progress
    from train.state.run_dir import RunDir
    from train.workflows.fit import train

    settings = load_settings([*case.headrace_settings(), f"run.dir={folder}", *overrides])
    train(settings, RunDir(settings), lambda event: isinstance(event, Progress) and finish())


def local_engine(case, folder):
    headrace(case, folder, "engine=local")


def plain_rank(config):
    import ray.train.torch
    import torch

    from train.models.vision import small_cnn

    model = ray.train.torch.prepare_model(small_cnn(10, image_size=224))
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=64, local_shuffle_buffer_size=1000):
        logits = model(batch["image"].permute(0, 3, 1, 2) / 255)
        torch.nn.functional.cross_entropy(logits, batch["label"]).backward()
        optimizer.step()
        config["mark"].touch()


def plain_ray(case, folder):
    """The same model and transforms. Its rank reserves next to no CPU, which the tasks would lack."""
    import ray.train.torch

    from benchmarks.loaders.ray_data import dataset, start_ray
    from headrace.background import in_background

    start_ray()
    mark = Path(folder, "stepped")
    trainer = ray.train.torch.TorchTrainer(
        plain_rank,
        train_loop_config={"mark": mark},
        scaling_config=ray.train.ScalingConfig(resources_per_worker={"CPU": 0.01}),
        run_config=ray.train.RunConfig(storage_path=folder),
        datasets={"train": dataset(case)},
    )
    fitting = in_background(trainer.fit)
    while not mark.exists():
        if fitting.done():
            fitting.result()
        time.sleep(0.05)
    finish()


def pipe_batch(case, folder):
    from headrace import load

    load(*case.headrace_settings()).batch(0)
    finish()


SUBJECTS = {subject.__name__: subject for subject in (headrace, local_engine, plain_ray, pipe_batch)}


def main():
    from benchmarks.tables import prepare

    parser = parser_with_inputs(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    table, seconds = prepare(WORKLOADS["photos"], args.photos, args.scratch), {name: [] for name in SUBJECTS}
    for name in list(SUBJECTS) * args.rounds:
        with tempfile.TemporaryDirectory() as folder:
            seconds[name].append(round(ask(__spec__.name, name, table, folder)["seconds"], 1))
    on_ray, local, plain, batch = map(median, seconds.values())
    print(f"{seconds}\nFirst step on Ray: {on_ray} s against plain Ray's {plain} s, {on_ray / plain:.2f}×.")
    print(f"With engine=local: {local} s, {local / on_ray:.2f}× the time on Ray. pipe.batch: {batch} s.")


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in SUBJECTS:
        SUBJECTS[sys.argv[1]](default_case("photos", sys.argv[2]), sys.argv[3])
    else:
        main()
