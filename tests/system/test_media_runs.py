"""Sounds and videos go through `headrace train` on Ray, as a user runs it."""

import shutil

import psutil
import pytest

from tests.support.clusters import ACTOR, Run, titled
from tests.support.media import moving, video
from tests.support.processes import alive, command, wait_until
from tests.support.runs import result
from tests.support.tables import REAL_FILES, needs_real_files, write

pytestmark = pytest.mark.release


@needs_real_files
def test_the_spoken_digits_are_learned(tmp_path):
    sounds, lake, run = (tmp_path / name for name in ("sounds", "lake", "run"))
    for path in (REAL_FILES / "audio").glob("*.wav"):
        (folder := sounds / path.name[0]).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / path.name)
    command("headrace", "pack", f"pack.source={sounds}", f"pack.out={lake}")
    typed = "task=audio", "engine=ray", f"data.path={lake}", "data.val_fraction=0.2", f"run.dir={run}"
    command("headrace", "train", *typed)
    assert result(run)["val_accuracy"] > 0.8


def test_a_killed_video_run_resumes_on_the_same_frames_at_another_world_size(tmp_path):
    videos = [video(moving(number, 30), ("mp4", "matroska")[number % 2], g=7) for number in range(40)]
    columns = {"video": videos, "label": [number % 2 for number in range(40)], "id": list(range(208, 248))}
    write(tmp_path / "lake/0.parquet", columns)
    typed = ["task=video", "engine=ray", "task.objective._target_=tests.support.witness.ClipWitness"]
    typed += ["task.samples.frames=4", "task.samples.stride=2", "train.epochs=5", "loader.actors=1"]
    whole, killed = (Run(tmp_path / name, tmp_path / "lake", *typed) for name in ("whole", "killed"))
    batches = whole.in_process().global_batches()
    assert len({digest for _, digest in batches.values()}) == len(batches) == 5 * 32  # no clip comes twice

    try:
        killed.hold_at(15).start(None, "scale.workers=1").run_to(15)
        killed.wait_for((killed.dir / "checkpoints/step-000000014.pt").exists)  # in the middle of an epoch
        children = psutil.Process(killed.process.pid).children(recursive=True)
        assert titled(ACTOR, children)
    finally:
        killed.process.kill()
    wait_until(lambda: not alive(children), seconds=60)

    assert "from step 14" in killed.hold_at(-1).start(None, "scale.workers=2").finish().output
    assert {seen["rank"] for seen in killed.seen()} == {0, 1}
    killed.assert_as(whole, same_weights=False)
