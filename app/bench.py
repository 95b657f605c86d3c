"""Runs the pipeline with no model, then the model with no pipeline, and says which would set the pace.

headrace bench data.path=/lake/photos model=resnet50 train.epochs=3
"""

import time
from dataclasses import asdict, replace

import psutil

from app import command
from app.progress import model_verdict
from headrace.batching.bad_rows import BadRowLog
from headrace.batching.stage_times import data_verdict
from headrace.config.command_settings import Settings
from headrace.engine import make_engine
from headrace.errors import HeadraceError
from headrace.local import launcher
from headrace.pipeline import run_length
from headrace.pipeline.measure import measure
from headrace.pipeline.pipeline import build_pipeline
from headrace.progress_bar import bar
from train.state.run_dir import RunDir


def main(settings: Settings) -> None:
    run = RunDir(settings)
    run.refuse_if_training_run()
    pipe = build_pipeline(settings, epochs=settings.train.epochs)
    world_size = launcher.torch_world().size if settings.scale.workers == "auto" else settings.scale.workers
    pipe.split.batcher.rank_batch_size(world_size)  # raises if the batch does not divide among the ranks

    if (stop_step := run_length.stop_step(pipe.timeline, settings.train)) > pipe.end_of_phase:
        stop_step = pipe.end_of_phase
        print(f"Measuring the {stop_step:,} steps before the first planned change.")
    step_range = replace(pipe.step_range(), stop_step=stop_step)
    with run.locked():
        run.keep_private(settings, pipe.tables.indexes)
        engine = make_engine(pipe.settings, pipe.storage)
        bad_row_log = BadRowLog(settings.data.max_bad_rows, report=run.save_bad_rows)
        feed = engine.open_feed(pipe.splits, step_range, world_size=world_size, bad_row_log=bad_row_log)
        with bar(step_range.stop_step) as progress:
            speed = measure(feed, lambda step: progress.update(step - progress.n))
        first_batch_seconds = time.time() - psutil.Process().create_time() - speed.seconds_since_first_batch
        stage_times, data_rate = feed.stage_times(), speed.samples_per_second
        print(f"{data_rate:,.0f} samples/s over {speed.samples:,} samples, with {stage_times.actors} actors.")
        print(f"The first batch came {first_batch_seconds:.1f} s after the start.\n{stage_times}", flush=True)
        model_rate, cores, verdict = None, None, data_verdict(stage_times, settings)
        if settings.bench.model:
            from train.workflows.model_speed import ranks_of, samples_per_second

            try:
                model_rate = samples_per_second(settings, pipe)
            except HeadraceError as error:
                print(f"The model was not measured: {error}")
        if model_rate:
            cores = stage_times.cores_for(model_rate / pipe.split.batcher.mean_batch_size)
            print(f"The model alone trains on {model_rate:,.0f} samples/s. About {cores:,} CPU core(s) would feed it.")
            if model_rate < data_rate:
                verdict = model_verdict(settings, on_gpu=bool(ranks_of(settings).gpus))
        print(verdict)
        result = {
            "version": 1,
            "samples_per_second": data_rate,
            "first_batch_seconds": first_batch_seconds,
            "samples": speed.samples,
            "steps": step_range.stop_step,
            "store": speed.store,
            "model_samples_per_second": model_rate,
            "cores_for_model": cores,
        }
        run.write_json("result.json", result | asdict(stage_times))
    print(f"Saved result.json in {run}")


if __name__ == "__main__":
    command.run(main, __doc__)
