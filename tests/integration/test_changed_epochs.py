"""Where deleted rows or a change alter an epoch's length, the frameworks take the steps that a plain loop takes."""

from collections import Counter
from functools import partial
from itertools import accumulate

import accelerate
import fsspec
import pytest
import torch

from headrace import HeadraceError
from tests.support import frameworks
from tests.support.changed_epochs import (
    EPOCHS,
    ROWS,
    Lake,
    Module,
    fit,
    ids_of,
    lightning_state,
    plain_loop,
    train,
    trainer_state,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def _no_accelerator():
    yield
    frameworks.forget_accelerator()


def lengths(steps):
    return list(Counter(epoch for epoch, _ in steps).values())


def assert_each_row_once(lake, before, after):
    """In every epoch. A deleted row may have come before the resume."""
    assert not lake.deleted & {*ids_of(after)}
    for epoch in range(EPOCHS):
        ids = ids_of(before + after, epoch)
        assert len(ids) == len({*ids})
        assert {*ids} | lake.deleted == {*range(ROWS)}


def assert_validates_after_each_epoch(module, steps, since):
    assert [step for step, _ in module.validations] == [end for end in accumulate(lengths(steps)) if end >= since]


@pytest.mark.parametrize(
    ("saving", "step", "gone", "estimates"),
    [
        (None, 2, slice(5, 14), None),
        slow(None, 8, slice(27, 40), "in configure_optimizers"),
        (None, 6, slice(0, 9), "in setup"),  # saved with an epoch's last batch
        (None, 4, slice(16, 24), None),  # all that the epoch had left
        slow(None, 16, slice(64, 72), "in configure_optimizers"),  # all that the run had left
        ({"save_on_train_epoch_end": True}, 6, slice(0, 9), "in configure_optimizers"),
        slow({"save_on_train_epoch_end": False}, 6, slice(0, 9), None),
    ],
)
def test_lightning_goes_on_without_deleted_rows_and_can_be_resumed_again(saving, step, gone, estimates):
    lake = Lake()
    first = fit(lake.load(), "first", saving=saving)
    lake.delete(ids_of(first.steps)[gone])
    pipe, checkpoint = lake.load(), f"first/step={step}.ckpt"
    second = fit(pipe, "second", checkpoint, module=Module(estimates=estimates))
    assert second.steps == plain_loop(pipe, lightning_state(checkpoint))
    assert_each_row_once(lake, first.steps[:step], second.steps)
    whole = first.steps[:step] + second.steps
    assert second.trainer.global_step == len(whole) < len(first.steps)
    assert second.rates == [0.5**epoch for epoch, _ in second.steps]
    assert_validates_after_each_epoch(second, whole, since=step + (step == 6))
    assert not estimates or 0 <= second.estimate - len(whole) < EPOCHS
    if second.steps:
        lake.delete(second.steps[-1][1][:1])
        third = fit(pipe := lake.load(), None, checkpoint := f"second/step={step + 1}.ckpt")
        assert third.steps == plain_loop(pipe, lightning_state(checkpoint))
        assert_each_row_once(lake, whole[: step + 1], third.steps)


@pytest.mark.parametrize(("step", "size"), [slow(2, 8), slow(2, 2), (6, 2)])
def test_lightning_takes_another_batch_size_if_it_is_accepted(step, size):
    lake = Lake()
    first, checkpoint = fit(lake.load(), "first"), f"first/step={step}.ckpt"
    pipe = lake.load(f"loader.batch_size={size}")
    with pytest.raises(HeadraceError, match=r"batch_size was 4(.|\n)*pipe.loader\(accept_changes=True\)"):
        fit(pipe, None, checkpoint)
    second = fit(pipe, "second", checkpoint, accept_changes=True)
    assert second.steps == plain_loop(pipe, lightning_state(checkpoint), accept_changes=True)
    assert_each_row_once(lake, first.steps[:step], second.steps)
    assert_validates_after_each_epoch(second, first.steps[:step] + second.steps, since=step + 1)
    assert fit(pipe, None, f"second/step={step + 1}.ckpt").steps == second.steps[1:]


def test_lightning_follows_a_plan_with_its_updates_and_validations():
    pipe = Lake().load("loader.batch_size={0: 8, 4: 2}")
    module = fit(pipe, module=Module(estimates=True), accumulate_grad_batches=2, val_check_interval=0.5)
    assert (module.steps, lengths(module.steps)) == (plain_loop(pipe), [3, 9, 12])
    assert 2 + 5 + 6 == module.trainer.global_step <= module.estimate < 13 + EPOCHS
    sizes = [(step, [len(ids) for ids in batches]) for step, batches in module.validations]
    assert sizes == [(0, [6]), (1, [6]), (2, [6]), *[(step, [2, 2, 2]) for step in (4, 6, 10, 13)]]


@pytest.mark.parametrize(
    ("options", "validated"),
    [
        ({"limit_train_batches": 4}, [8, 11]),
        slow({"max_epochs": -1, "max_steps": 12}, [6, 9, 12]),
        ({"val_check_interval": 4}, [9, 12]),  # which is more than the later epochs have
    ],
    ids=str,
)
def test_lightning_keeps_its_limits_after_a_deletion(options, validated):
    lake = Lake()
    fit(lake.load(), "first", **options)
    lake.delete(range(13))
    second = fit(pipe := lake.load(), None, "first/step=5.ckpt", **options)
    expected = plain_loop(
        pipe, lightning_state("first/step=5.ckpt"), epochs=9, limit=options.get("limit_train_batches")
    )
    assert second.steps == (expected[:7] if "max_steps" in options else [own for own in expected if own[0] < EPOCHS])
    assert [step for step, _ in second.validations] == validated


def test_lightning_takes_a_failed_step_again_without_its_deleted_rows():
    lake = Lake()
    with pytest.raises(MemoryError):
        fit(lake.load(), "first", module=(first := Module(fails_at=5)))
    lake.delete({*range(ROWS)} - {*ids_of(first.steps)})
    second = fit(lake.load(), None, "first/failed.ckpt")
    assert_each_row_once(lake, first.steps, second.steps)
    assert_validates_after_each_epoch(second, first.steps + second.steps, since=5)


def test_lightning_keeps_validating_on_the_rows_that_the_run_chose():
    lake = Lake("data.val_filter=null", "data.val_fraction=0.5")  # which a rewrite of the file splits anew
    first = fit(lake.load(), "first")
    lake.delete([*ids_of(first.steps)[:3], first.validations[0][1][0][0]])
    second = fit(lake.load(), None, "first/step=2.ckpt")
    assert [batches for _, batches in second.validations] == [batches for _, batches in first.validations]


def test_lightning_refuses_to_outrun_a_schedule_of_a_fixed_length():
    class OneCycle(Module):
        def configure_optimizers(self):
            optimizer, steps = torch.optim.SGD(self.parameters(), 1), self.trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, steps)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    lake = Lake()
    fit(lake.load(), "first", module=OneCycle())
    given = lake.load("loader.batch_size=2"), None, "first/step=2.ckpt"
    with pytest.raises(HeadraceError, match=r"34 optimiser steps, but its OneCycleLR ends after 18\. Set max_steps=18"):
        fit(*given, module=OneCycle(), accept_changes=True)
    assert len(fit(*given, module=OneCycle(), accept_changes=True, max_steps=18).steps) == 16


def test_lightning_refuses_an_estimate_that_was_made_before_the_checkpoint_could_be_read():
    lake = Lake()
    fit(lake.load(), "first")
    lake.delete(range(12))
    fsspec.filesystem("memory").put_file("first/step=8.ckpt", url := "memory://step=8.ckpt")
    with pytest.raises(HeadraceError, match=r"planned epochs of 3 steps.*pipe.restored\(state\)"):
        fit(lake.load(), None, url, module=Module(estimates="in setup"))
    pipe = lake.load().restored(state := lightning_state("first/step=8.ckpt"))
    assert fit(pipe, None, url, module=Module(estimates="in setup")).steps == plain_loop(pipe, state)


def assert_counts_as_a_plain_loop(trainer, before, after, accumulated):
    """Its batches, its updates, its validations, and a rate that ends at 0."""
    assert trainer.model.batches == [ids for _, ids in after]
    ends = list(accumulate(-(-length // accumulated) for length in lengths(before + after)))
    assert trainer.state.global_step == trainer.state.max_steps == ends[-1]
    assert trainer.lr_scheduler.get_last_lr()[0] == 0
    validated = [(entry["step"], entry["epoch"]) for entry in trainer.state.log_history if "eval_runtime" in entry]
    later = {epoch for epoch, _ in after}
    assert validated[-len(later) :] == [(ends[epoch], epoch + 1) for epoch in sorted(later)]


@pytest.mark.parametrize(
    ("update", "step", "gone"),
    [slow(1, 2, slice(5, 14)), (4, 8, slice(27, 40)), slow(3, 6, slice(9)), (2, 4, slice(16, 24))],
)
def test_the_trainer_goes_on_without_deleted_rows_and_can_be_resumed_again(update, step, gone):
    lake, arguments = Lake(), {"gradient_accumulation_steps": 2}
    before = plain_loop(lake.load())
    train(lake.load(), "first", **arguments)
    lake.delete(ids_of(before)[gone])
    before = before[:step]
    for earlier, folder in (("first", "second"), ("second", "third")):
        pipe, checkpoint = lake.load(), f"{earlier}/checkpoint-{update}"
        after = plain_loop(pipe, trainer_state(checkpoint))
        assert_counts_as_a_plain_loop(train(pipe, folder, checkpoint, **arguments), before, after, 2)
        assert_each_row_once(lake, before, after)
        update += 1
        before += after[: trainer_state(f"{folder}/checkpoint-{update}")["step"] - len(before)]
        lake.delete(after[-1][1][:1])


@pytest.mark.parametrize("size", [slow(2), 8])
def test_the_trainer_takes_another_batch_size_if_it_is_accepted(size):
    lake = Lake()
    train(lake.load(), "first")
    pipe, before = lake.load(f"loader.batch_size={size}"), plain_loop(lake.load())[:2]
    with pytest.raises(HeadraceError, match=r"batch_size was 4(.|\n)*train\(resume_from_checkpoint, accept_changes"):
        train(pipe, "second", "first/checkpoint-2")
    after = plain_loop(pipe, trainer_state("first/checkpoint-2"), accept_changes=True)
    assert_counts_as_a_plain_loop(
        second := train(pipe, "second", "first/checkpoint-2", accept_changes=True), before, after, 1
    )
    assert_counts_as_a_plain_loop(train(pipe, "third", "second/checkpoint-3"), before + after[:1], after[1:], 1)
    second.model.batches.clear()
    second.train()
    assert second.model.batches == [ids for _, ids in plain_loop(pipe)]


@pytest.mark.parametrize(("arguments", "steps"), [slow({}, 24), ({"max_steps": 8}, 14), ({"num_train_epochs": 1.5}, 9)])
def test_the_trainer_follows_a_plan(arguments, steps):
    pipe, arguments = Lake().load("loader.batch_size={0: 8, 4: 2}"), arguments | {"gradient_accumulation_steps": 2}
    whole, expected = train(pipe, "first", **arguments), [ids for _, ids in plain_loop(pipe)][:steps]
    assert whole.model.batches == expected
    assert [len(ids) for ids in whole.model.validated[:4]] == [6, 2, 2, 2]
    resumed = train(pipe, "second", "first/checkpoint-3", **arguments)
    assert (resumed.model.batches, resumed.model.weight.item()) == (expected[5:], whole.model.weight.item())


def test_accelerate_takes_an_accepted_change_and_refuses_a_skip_that_was_counted_in_other_epochs():
    lake, accelerator = Lake(), frameworks.new_accelerator()
    (loader := accelerator.prepare(lake.load().loader(workers=1))).seek(7)
    accelerator.save_state("saved")
    pipe, state, accelerator = lake.load("loader.batch_size=6"), loader.state_dict(), frameworks.new_accelerator()
    loader = accelerator.prepare(pipe.loader(workers=1, accept_changes=True))
    accelerator.load_state("saved")
    with pytest.raises(HeadraceError, match=r"would pass over 2 batches.*loader\.epoch"):
        list(accelerate.skip_first_batches(loader, 7 % len(loader)))
    gathered = [accelerator.gather_for_metrics(batch["id"]).tolist() for batch in loader]
    assert gathered == [ids for _, ids in plain_loop(pipe, state, epochs=2, accept_changes=True)]
