"""A budget of tokens, and validation every few steps."""

import os
from pathlib import Path

import pytest

from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.pipeline.describe import describe
from tests.support.runs import launch_here, same_weights, train_here
from tests.support.tables import write
from tests.support.texts import sentences
from train import schedules
from train.events import Validated
from train.objectives.causal import CausalLanguageModel
from train.state.metrics_file import read_metrics
from train.state.run_dir import RunDir
from train.workflows.fit import on_engine, train

STEP = 16  # tokens


def rows(count):
    """Each fills a sequence, so 2 make a step."""
    return {"text": [[2 + (row * place) % 20 for place in range(8)] for row in range(count)]}


@pytest.fixture
def typed(tmp_path, jobs_here):
    """An epoch has 5 steps."""
    write(tmp_path / "lake/0.parquet", rows(10), 4)
    write(tmp_path / "held.parquet", rows(5))
    return [
        *(f"data.path={tmp_path}/lake", f"data.val_path={tmp_path}/held.parquet", "task=clm", "text.vocab_size=22"),
        *("text.max_length=8", "loader.batch_size=2", "model.args={width: 4, layers: 1}", "logging.tensorboard=false"),
    ]


def run(folder, *overrides, on_event=lambda event: None, launch=launch_here):
    """The result, and the lines of metrics.jsonl by step."""
    settings = load_settings([*overrides, f"run.dir={folder}"])
    result, lines = train(settings, RunDir(settings), on_event, launch), {}
    for record in read_metrics(RunDir(settings)):
        lines.setdefault(record["step"], {}).update(record)
    return result, lines


def validated(lines):
    return {step: line["validation/loss"] for step, line in lines.items() if "validation/loss" in line}


@pytest.mark.parametrize("written", ["2e9", "2_000_000_000", "2.0e+9"])
def test_a_budget_is_written_as_any_number(written):
    assert load_settings([f"train.max_tokens={written}"]).train.max_tokens == 2 * 10**9


@pytest.mark.parametrize(
    ("budget", "more", "steps"),
    [
        (5 * STEP - 1, [], 4),
        (52 * STEP, [], 52),
        (7 * STEP, ["train.epochs=1"], 7),
        (8 * STEP, ["train.accumulate=3"], 6),
    ],
)
def test_the_schedule_spans_the_budget(typed, tmp_path, caplog, budget, more, steps):
    typed += [f"train.max_tokens={budget}", "schedule.warmup=0.5", "optimizer.lr=0.01", *more]
    result, lines = run(tmp_path / "run", *typed, f"train.checkpoint_every={1 if steps < 9 else 99}")
    assert (result["steps"], result["tokens"], lines[steps]["train/tokens"]) == (steps, steps * STEP, steps * STEP)
    group = load_settings(typed).train.accumulate
    rates = {step: line["train/learning_rate"] for step, line in lines.items() if step % group == 0}
    assert rates == {step: 0.01 * schedules.cosine(step // group - 1, steps // group, 0.5) for step in rates}
    assert result["best"]["value"] == min(validated(lines).values())
    assert ("train.epochs has no effect" in caplog.text) == (steps == 7)
    assert f"Run: {steps} steps, {steps * STEP} tokens" in "".join(describe(load_settings(typed)))


def test_a_run_that_is_paused_or_cut_off_in_a_validation_goes_on_alike(typed, tmp_path):
    def cut_off(job, pipe, on_event):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("train.rank.learner.Learner.validate", lambda *arguments: 1 / 0)
            launch_here(job, pipe, on_event)

    typed += [f"train.max_tokens={14 * STEP}", "train.accumulate=2"]
    run(tmp_path / "plain", *typed)
    typed += ["train.validate_every=3"]
    whole, lines = run(tmp_path / "whole", *typed)
    assert list(validated(lines)) == [3, 6, 9, 12, 14]
    assert run(tmp_path / "cut", *typed, "train.max_steps=7")[0]["best"]["step"] in (3, 6)
    with pytest.raises(ZeroDivisionError):
        run(tmp_path / "cut", *typed, launch=cut_off)
    cut, cut_lines = run(tmp_path / "cut", *typed)
    assert cut == whole | {"resumed_from_step": 9}
    assert validated(cut_lines) == validated(lines) | {7: cut_lines[7]["validation/loss"]}
    assert same_weights(tmp_path / "cut", tmp_path / "whole") and same_weights(tmp_path / "plain", tmp_path / "whole")


@pytest.mark.slow
def test_a_raised_budget_stretches_the_schedule_as_more_epochs_do(typed, tmp_path):
    for epochs in (1, 3):
        run(tmp_path / "epochs", *typed, f"train.epochs={epochs}")
        run(tmp_path / "tokens", *typed, f"train.max_tokens={epochs * 5 * STEP}")
    assert same_weights(tmp_path / "epochs", tmp_path / "tokens")


def test_patience_counts_validations_across_a_resume(typed, tmp_path):
    typed += ["optimizer.lr=0", "train.validate_every=2", "train.patience=3"]
    assert not run(tmp_path / "run", *typed, "train.max_steps=7")[0]["stopped_early"]
    for _ in range(2):
        result, _ = run(tmp_path / "run", *typed)
        assert (result["steps"], result["stopped_early"], result["best"]["step"]) == (8, True, 2)


@pytest.mark.slow
def test_a_growing_table_moves_neither_the_end_nor_the_validations(typed, tmp_path):
    def grow(event):
        if not (added := tmp_path / "lake/1.parquet").exists():
            write(added, rows(4))

    typed += ["data.refresh=true", f"train.max_tokens={14 * STEP}", "train.validate_every=4", "optimizer.lr=1e-2"]
    result, lines = run(tmp_path / "run", *typed, on_event=grow)
    assert (result["steps"], result["rows"]["found"], list(validated(lines))) == (14, 14, [4, 8, 12, 14])
    assert lines[5]["train/learning_rate"] == 1e-2 * schedules.cosine(4, 14, 0.05)


def test_what_cannot_act_is_named(typed, text_settings, tmp_path, caplog):
    with pytest.raises(HeadraceError, match="max_tokens=999 needs a task that packs"):
        train_here(tmp_path / "run", *text_settings(sentences(16)), "train.max_tokens=999")
    with pytest.raises(HeadraceError, match="less than the 32 tokens of one update"):
        run(tmp_path / "run", *typed, "train.max_tokens=31", "train.accumulate=2")
    with pytest.raises(HeadraceError, match="validate_every needs validation rows"):
        run(tmp_path / "run", *typed, "data.val_path=null", "train.validate_every=2")
    run(tmp_path / "run", *typed, "train.max_steps=1")
    assert "pauses the run in its warm-up" in caplog.text and "train.max_tokens=16" in caplog.text


class DiesOnce(CausalLanguageModel):
    """Its rank ends abruptly in the second validation."""

    def __init__(self, model, facts, mark):
        super().__init__(model, facts)
        self._mark, self._validations = Path(mark), 0

    def metrics(self, sums):
        self._validations += 1
        if self._validations == 2 and not self._mark.exists():
            self._mark.touch()
            os._exit(1)
        return super().metrics(sums)


@pytest.mark.release
@pytest.mark.faults
def test_a_rank_that_is_lost_in_a_validation_begins_with_it_again(cluster, typed, tmp_path, caplog):
    typed += [f"train.max_tokens={14 * STEP}", "train.validate_every=3", "scale.threads=1", "loader.ticket_steps=2"]
    expected, lines = run(tmp_path / "here", *typed)
    typed += [f"task.objective._target_={__name__}.DiesOnce", f"+task.objective.mark={tmp_path}/died"]
    result, own_lines = run(tmp_path / "ray", *typed, launch=on_engine)
    assert "restarting from step 6" in caplog.text
    assert (result, validated(own_lines)) == (expected, validated(lines))
    assert same_weights(tmp_path / "here", tmp_path / "ray")


@pytest.mark.slow
def test_the_local_engine_streams_the_validations_in_the_middle_of_an_epoch(typed, tmp_path):
    typed += [f"train.max_tokens={14 * STEP}", "train.validate_every=3", "scale.threads=1", "shuffle.window_rows=4"]
    expected, lines = run(tmp_path / "here", *typed)
    events, typed = [], [*typed, "engine=local", "loader.ticket_steps=2"]
    result, _ = run(tmp_path / "engine", *typed, on_event=events.append, launch=on_engine)
    losses = {event.step: event.metrics["loss"] for event in events if isinstance(event, Validated)}
    assert (result, losses) == (expected, validated(lines))
    assert same_weights(tmp_path / "here", tmp_path / "engine")
