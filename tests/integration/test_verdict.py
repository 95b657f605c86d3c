"""The verdict at the end of a run, with each of three stages made slow."""

import pytest

from app.progress import verdict
from headrace.config.compose import load_settings
from train.events import PoolTimed, Progress
from train.state.run_dir import RunDir
from train.workflows.fit import train


@pytest.mark.release
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("slow", ["storage", "augment", "model"])
def test_a_run_names_what_was_made_slow(table, tmp_path, s3, upload, slow):
    typed = [f"data.path={upload(table)}", *s3.overrides, "image_size=16", "loader.batch_size=4", f"run.dir={tmp_path}"]
    typed += ["train.epochs=3", "cache.disk_bytes=0", "loader.ticket_steps=1", "logging.tensorboard=false"]
    made_slow, expected = {
        "storage": (["shuffle.window_rows=20", "cache.memory_bytes=58kB"], "mostly storage. Try cache.memory_bytes="),
        "augment": (
            ["augment=[{_target_: tests.support.user_code.sleep, seconds: 0.1}]"],
            "mostly augment. Try loader.ac",
        ),
        "model": (
            ["task.objective._target_=tests.support.witness.Witness", "+task.objective.pause=0.1"],
            "The model sets the pace",
        ),
    }[slow]
    folder = [f"+task.objective.folder={tmp_path}"] * (slow == "model")
    settings, events = load_settings([*typed, *made_slow, *folder]), []
    s3.delay_seconds = 0.4 * (slow == "storage")
    train(settings, RunDir(settings), events.append)
    last, paced = ([event for event in events if isinstance(event, kind)][-1] for kind in (Progress, PoolTimed))
    assert expected in verdict(last, paced.stage_times, settings, on_gpu=False)
    assert paced.stage_times.hit_rate < 0.5 if slow == "storage" else paced.stage_times.hit_rate == pytest.approx(2 / 3)
