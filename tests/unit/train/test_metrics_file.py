from pathlib import Path

from headrace.config.compose import load_settings
from train.events import Progress
from train.state.metrics_file import MetricsFile, read_metrics
from train.state.run_dir import RunDir


def test_speeds_cover_all_the_time_since_the_last_write():
    run = RunDir(load_settings(["run.dir=out"]))
    file = MetricsFile(run, 0, Path(run.url))
    for step, seconds, waited in [(1, 1, 0), (2, 8, 6), (3, 9, 6)]:  # a stall, and then a quick step
        file.add_step(step, {"train/loss": 0.5})
        file.add_progress(Progress(step, 0.5, 100 * step, seconds, waited, step))
    file.add(3, {"validation/loss": 0.5})
    _, _, progress, validation = read_metrics(run)
    assert (progress["step"], progress["speed/samples_per_second"], progress["speed/data_wait"]) == (3, 25, 0.75)
    assert validation["validation/loss"] == 0.5
