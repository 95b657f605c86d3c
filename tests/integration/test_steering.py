"""A run that changes its recipe, or goes back to a checkpoint, and what it logs and tells of its steps."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import headrace
from app import describe
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from tests.support.runs import launch_here, result, same_weights, train_here, weights
from tests.support.steering import noted_rows, noting_rows
from tests.support.tables import ROOT, write
from train.events import Progress, StopRequested
from train.rank.learner import Learner
from train.state.run_dir import RunDir
from train.workflows.evaluate import evaluate
from train.workflows.fit import train

ACCEPT = "run.accept_changes=true"


@pytest.fixture
def typed(jobs_here):
    """48 rows, in epochs of 12 steps."""
    columns = {"id": range(48), "text": [[1 + row % 7] * (3 + row % 9) for row in range(48)], "label": [0, 1] * 24}
    write(Path("lake/0.parquet").absolute(), columns, 8)
    write(Path("held.parquet").absolute(), {name: own[:6] for name, own in columns.items()})
    return [
        *("data.path=lake", "data.val_path=held.parquet", "task=text", "text.vocab_size=9", "text.max_length=12"),
        *("loader.batch_size=4", "model.args={width: 4, layers: 1}", "train.epochs=2", "engine=local"),
    ]


def logged(folder, name="train/loss"):
    records = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [(record["step"], record[name]) for record in records if name in record]


def joined(batches):
    return [row for rows in batches for row in rows]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def checkpoint(folder, step):
    return f"run.from_checkpoint={folder}/checkpoints/step-{step:09d}.pt"


def described(capsys, *overrides):
    capsys.readouterr()
    describe.main(load_settings(overrides))
    return capsys.readouterr().out


def test_a_changed_run_sees_each_wanted_row_once_and_lists_its_phases(typed, capsys):
    typed += noting_rows(Path("seen").absolute())
    changed = [*typed, "loader.batch_size=8", "data.filter=id >= 16", "loader.drop_last=false"]
    train_here("run", *typed, "train.max_steps=5")
    with pytest.raises(HeadraceError, match=rf"loader.batch_size was 4(.|\n)*{ACCEPT}"):
        train_here("run", *changed)
    with pytest.raises(HeadraceError, match=r"cannot change seed, model\.args"):
        train_here("run", *changed, ACCEPT, "seed=1", "model.args.width=8")
    train_here("run", *changed, ACCEPT, "train.max_steps=6")
    assert "accept_changes: false" in Path("run/config.yaml").read_text()
    done = train_here("run", *changed)

    seen = noted_rows("seen")
    before, rest, second_epoch = (joined(own) for own in (seen[:5], seen[5:-4], seen[-4:]))
    assert sorted(rest) == sorted(set(range(16, 48)) - set(before)) and sorted(second_epoch) == list(range(16, 48))
    assert [step for step, _ in logged("run")] == list(range(1, len(seen) + 1))
    assert [step for step, _ in logged("run", "validation/loss")] == [5, 6, len(seen) - 4, len(seen)]
    phases = [(own["first_step"], own["steps"], own["batch_size"]) for own in done["phases"]]
    assert phases == [(0, 5, 4), (5, len(seen) - 5, 8)] and done["rows"]["filtered"] == 16
    assert "loader.batch_size was 4, and is now 8" in done["phases"][1]["changes"]

    state = json.loads(Path("run/index/state.json").read_text())
    pipe = headrace.load(config_dir="run").restored(state)
    assert [pipe.rows(step).tolist() for step in range(len(seen))] == seen
    for row_id in (before[0], rest[-1], min(set(range(16)) - set(before))):
        steps = [step for step, rows in enumerate(seen) if row_id in rows]
        assert pipe.steps_of(row_id) + pipe.steps_of(row_id, epoch=1) == steps
    for step in (4, 5):
        text = described(capsys, "run.dir=run", f"describe.step={step}")
        runs = [own.split("-") for own in re.search(r"lake/0.parquet: (.*)", text)[1].split(", ")]
        assert joined(range(int(own[0]), int(own[-1]) + 1) for own in runs) == sorted(seen[step])
        assert "From step 5: loader.batch_size was 4" in text and f"Its loss: {logged('run')[step][1]:.3g}" in text


@pytest.mark.slow
def test_a_plan_trains_as_the_same_changes_at_a_resume_do(typed):
    typed += ["task=clm", "train.epochs=10", "train.max_tokens=960", "train.accumulate=2", "train.ema_decay=0.9"]
    planned = train_here("planned", *typed, "loader.batch_size={0: 2, 3: 4}", "text.max_length={0: 8, 6: 16}")
    train_here("resumed", *typed, "loader.batch_size=2", "text.max_length=8", "train.max_steps=3")
    train_here("resumed", *typed, "text.max_length=8", "train.max_steps=6", ACCEPT)
    resumed = train_here("resumed", *typed, "text.max_length=16", ACCEPT)
    assert (planned["steps"], planned["tokens"]) == (18, 3 * 16 + 3 * 32 + 12 * 64) == (resumed["steps"], 912)
    assert [(own["batch_size"], own["sequence_length"]) for own in planned["phases"]] == [(2, 8), (4, 8), (4, 16)]
    assert logged("planned", "train/tokens") == logged("resumed", "train/tokens")
    # Only the plan knows beforehand where the last whole update ends, so its schedule is that much shorter at first.
    np.testing.assert_allclose(logged("planned"), logged("resumed"), rtol=0.01)
    assert weights(Path("planned"))["encoder.positions.weight"].shape == (16, 4)


@pytest.mark.slow
def test_a_run_with_a_plan_that_is_cut_off_anywhere_ends_alike(typed, monkeypatch):
    typed += ["task=clm", "loader.batch_size={0: 2, 3: 4}", "text.max_length={0: 8, 6: 16, 9: 8}", "train.accumulate=4"]
    typed += ["train.validate_every=3", "train.checkpoint_every=2", "train.max_steps=11"]
    whole, validate, failed = train_here("whole", *typed), Learner.validate, set()

    def fails_once(learner, batches):
        if learner.step not in failed:
            failed.add(learner.step)
            raise ZeroDivisionError
        return validate(learner, batches)

    monkeypatch.setattr(Learner, "validate", fails_once)
    for _ in logged("whole", "validation/loss"):
        with pytest.raises(ZeroDivisionError):
            train_here("cut", *typed)
    assert train_here("cut", *typed) == whole | {"resumed_from_step": whole["steps"]}
    assert same_weights(Path("cut"), Path("whole")) and logged("cut") == logged("whole")
    assert logged("cut", "validation/loss") == logged("whole", "validation/loss")
    model, _ = headrace.load_model("whole/model.pt")
    assert model.encoder.positions.num_embeddings == 16 and torch.load("whole/model.pt")["max_length"] == 8


@pytest.mark.slow
def test_a_model_keeps_its_layers_as_the_images_grow(table):
    typed = [f"data.path={table}", "data.val_fraction=0.2", "loader.batch_size=24", "train.epochs=1", "engine=local"]
    typed += ["model.args.width=4", "image_size={0: 16, 2: 64}"]
    trained, saved = train_here("run", *typed), torch.load("run/model.pt")
    assert (saved["image_size"], saved["built_for"]) == (64, {"image_size": 16})
    model, _ = headrace.load_model("run/model.pt")
    assert model(torch.zeros(1, 3, 64, 64)).shape == (1, 4)
    settings = load_settings(["model.init_from=run/model.pt", "run.dir=scored"], config_dir="run")
    assert evaluate(settings, RunDir(settings), launch_here)["val_loss"] == pytest.approx(trained["val_loss"])
    train_here("more", *typed, "image_size=64", "model.init_from=run/model.pt", "train.max_steps=1")


def flat_model(num_classes, image_size):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * image_size**2, num_classes))


@pytest.mark.slow
def test_a_size_that_the_model_cannot_take_is_refused_before_it_is_recorded(table):
    typed = [f"data.path={table}", "loader.batch_size=32", f"model._target_={__name__}.flat_model", "train.epochs=1"]
    with pytest.raises(HeadraceError, match="cannot go on with image_size=12 from step 2"):
        train_here("run", *typed, "image_size={0: 8, 2: 12}")
    train_here("run", *typed, "image_size=8", "train.max_steps=1")
    with pytest.raises(HeadraceError, match="cannot go on with image_size=12 from step 1"):
        train_here("run", *typed, "image_size=12", ACCEPT)
    assert len(train_here("run", *typed, "image_size=8")["phases"]) == 1


@pytest.mark.slow
def test_going_back_leaves_the_other_run_alone_and_drops_its_later_changes(typed):
    typed += ["train.checkpoint_every=2", "train.keep_checkpoints=all"]
    train_here("plain", *typed)
    train_here("first", *typed, "train.max_steps=16")
    train_here("first", *typed, "loader.batch_size=8", ACCEPT)
    first = contents("first")
    train_here("second", *typed, checkpoint("first", 14), "train.max_steps=18")
    done = train_here("second", *typed, checkpoint("first", 14))
    assert (done["resumed_from_step"], done["from_checkpoint"]["step"], len(done["phases"])) == (18, 14, 1)
    assert same_weights(Path("second"), Path("plain")) and logged("second") == logged("plain")
    assert torch.load("second/best.pt")["step"] == done["best"]["step"]
    for folder, given, message in [
        ("first", checkpoint("first", 14), "Give a new run.dir"),
        ("second", checkpoint("first", 12), "Give a new run.dir"),
        ("third", checkpoint("first", 13), "no checkpoint of step 13. It has those of 2, 4"),
        ("third", "run.from_checkpoint=first/model.pt", "model.init_from"),
    ]:
        with pytest.raises(HeadraceError, match=message):
            train_here(folder, *typed, given)
    assert contents("first") == first

    for path in sorted(Path("first/checkpoints").iterdir())[7:]:  # going back by hand
        path.unlink()
    train_here("first", *typed)
    assert same_weights(Path("first"), Path("plain")) and logged("first") == logged("plain")
    Path("first/index/state.json").unlink()
    with pytest.raises(HeadraceError, match=r"state\.json is missing"):
        train_here("first", *typed)


def test_losses_between_reports_are_read_together_and_none_is_lost_at_a_stop(typed, monkeypatch):
    returned, train_step, events = [], Learner.train_step, []

    def stopping(learner, batch):
        if learner.step == 7:
            raise StopRequested
        returned.append(train_step(learner, batch))
        return returned[-1]

    def launch(job, pipe, on_event):
        launch_here(job, pipe, on_event)
        raise KeyboardInterrupt

    monkeypatch.setattr(Learner, "train_step", stopping)
    monkeypatch.setattr("train.rank.loop._PROGRESS_SECONDS", 1e9)
    settings = load_settings([*typed, "run.dir=run", "train.checkpoint_every=5", "logging.tensorboard=false"])
    with pytest.raises(KeyboardInterrupt):
        train(settings, RunDir(settings), events.append, launch)
    assert [event.step for event in events if isinstance(event, Progress)] == [5]
    assert logged("run") == [(step, loss.item()) for step, loss in enumerate(returned, 1)]
    assert logged("run", "batch") == [(step + 1, step) for step in range(7)]


@pytest.mark.slow
def test_a_loss_that_is_not_finite_between_reports_is_named_and_described(typed, monkeypatch, capsys):
    train_step = Learner.train_step
    monkeypatch.setattr(Learner, "train_step", lambda own, batch: train_step(own, batch) / (own.step != 8))
    monkeypatch.setattr("train.rank.loop._PROGRESS_SECONDS", 1e9)
    with pytest.raises(HeadraceError, match="The loss is inf at step 7"):
        train_here("run", *typed, "train.checkpoint_every=5")
    shutil.move("lake", "moved")
    text = described(capsys, *typed, "data.path=moved", "run.dir=run", "describe.step=7")
    assert "step 7: not finite" in text and "step-000000005.pt" in text and "4 of " in text
    with pytest.raises(HeadraceError, match="seed was 0"):
        described(capsys, *typed, "data.path=moved", "seed=1", "run.dir=run", "describe.step=7")


def follow_the_manual(capsys, *more):
    """Runs the commands of its worked example, with further overrides for the two that train."""
    page = (ROOT / "docs/steering.md").read_text()
    exec(re.search(r"# shards.py\n(.*?)```", page, re.DOTALL)[1], {})
    first, look, second = (
        shlex.split(line) for line in re.findall(r"^headrace \w+ (.*)", page.replace("\\\n", ""), re.M)[:3]
    )
    more = [*more, "logging.tensorboard=false"]

    settings = load_settings([*first, *more, *noting_rows(Path("seen first").absolute())])
    train(settings, RunDir(settings), lambda event: None)
    text, losses = described(capsys, *look), [loss for _, loss in logged("runs/first")]
    assert losses[32] > 20 * max(losses[20:32])
    shown = re.search(r"```\n(Run: .*?)```", page, re.DOTALL)[1]
    for line in re.findall(r"^(?:  Checkpoints|Step|  8 of|The last).*", shown, re.M):
        assert line in text.replace(f"{Path.cwd()}/", "")
    assert "  step 32: " in text

    kept, (_, folder, *second) = contents("runs/first"), second
    settings = load_settings(
        [*second, *more, f"task.objective.path={Path('seen second').absolute()}"], config_dir=folder
    )
    train(settings, RunDir(settings), lambda event: None)
    later = noted_rows("seen second")
    assert sorted(joined(noted_rows("seen first")[:30] + later)) == [row for row in range(640) if row // 64 != 4]
    assert len(later) == 2 * 21 and {len(rows) for rows in later} == {8}
    assert [own["batch_size"] for own in result(Path("runs/second"))["phases"]] == [8, 16]
    steps, mended = zip(*logged("runs/second"), strict=True)
    assert steps == tuple(range(1, 52)) and list(mended[:30]) == losses[:30] and max(mended[30:]) < losses[32] / 20
    assert contents("runs/first") == kept


@pytest.mark.slow
def test_the_manuals_example_mends_a_run(capsys):
    follow_the_manual(capsys, "engine=local")


@pytest.mark.release
@pytest.mark.usefixtures("cluster")
def test_the_manuals_example_mends_a_run_on_ray(capsys):
    follow_the_manual(capsys)


@pytest.mark.release
@pytest.mark.parametrize("engine", [pytest.param("ray", marks=pytest.mark.xdist_group("ray")), "local"])
def test_two_ranks_follow_a_plan_as_one_does(typed, engine, request):
    if engine == "ray":
        request.getfixturevalue("cluster")
    typed += ["task=clm", "loader.batch_size={0: 2, 3: 4}", "text.max_length={0: 8, 6: 16}", "train.epochs=1"]
    typed += ["model.args.dropout=0", "logging.tensorboard=false"]
    settings = load_settings([*typed, f"engine={engine}", "scale.workers=2", "run.dir=two"])
    assert train(settings, RunDir(settings), lambda event: None)["phases"] == train_here("one", *typed)["phases"]
    np.testing.assert_allclose(logged("two"), logged("one"), rtol=1e-4)
