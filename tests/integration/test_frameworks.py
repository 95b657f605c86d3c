"""In Accelerate, Lightning and Fabric, a loader gives what a DataLoader gives. tests/system has two ranks."""

import copy
import pickle
from itertools import islice
from pathlib import Path

import accelerate
import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import headrace
from headrace import HeadraceError
from headrace.loader.host import Host
from headrace.loader.loader import Loader
from tests.support import frameworks
from tests.support.frameworks import Module, assert_close, load, loaders, new_accelerator, new_trainer
from tests.support.tables import write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    yield frameworks.write_tables(tmp_path_factory.mktemp("frameworks"))
    frameworks.forget_accelerator()


@pytest.fixture(scope="module")
def pipe(tables):
    return load(tables, "classes")


def rows_of(batches):
    return [batch["row_id"][batch["valid"]].tolist() for batch in batches]


def steps(pipe, *numbers):
    return rows_of(map(pipe.batch, numbers))


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "classes" else pytest.mark.slow) for kind in frameworks.ROWS]
)
@pytest.mark.parametrize("check", frameworks.CHECKS)
def test_losses_metrics_and_a_resume_are_those_of_a_dataloader(tables, check, kind):
    check(tables, kind)


@pytest.mark.parametrize(
    ("state", "epoch", "count", "expected", "following"),
    [
        (None, None, 2, [2], 3),
        (None, 1, 1, [4, 5], 6),
        (None, None, 3, [], 3),
        (4, None, 1, [4, 5], 6),
        (4, None, 0, [4, 5], 6),
        (4, 1, 2, [5], 6),
        (3, None, 0, [3, 4, 5], 6),
        (3, None, 3, [], 3),
        (3, 0, 3, [], 3),
    ],
)
@pytest.mark.parametrize("is_prepared", [True, False])
def test_skip_first_batches_never_skips_twice_and_builds_nothing_that_it_skips(
    pipe, monkeypatch, is_prepared, state, epoch, count, expected, following
):
    wanted, built, find = [steps(pipe, *expected), steps(pipe, following)], [], Loader._running_from
    monkeypatch.setattr(Loader, "_running_from", lambda own, step: built.append(step) or find(own, step))
    accelerator, loader = new_accelerator(), pipe.loader(workers=1)
    loader = accelerator.prepare(loader) if is_prepared else loader
    if state:
        loader.load_state_dict(loader.state_dict() | {"step": state})
    if epoch is not None:
        loader.set_epoch(epoch)
    random_state, rest = torch.get_rng_state(), accelerate.skip_first_batches(loader, count)
    assert (len(rest), len(rest.dataset)) == (3 - count, 21)
    assert [rows_of(rest), rows_of(islice(loader, 1))] == wanted
    assert min(built) == [*expected, following][0]
    assert torch.equal(torch.get_rng_state(), random_state)


def test_under_accelerate_and_fabric_a_loop_that_is_left_early_ends_its_epoch(pipe):
    for set_up in (new_accelerator().prepare, lightning.Fabric(accelerator="cpu").setup_dataloaders):
        loader = set_up(pipe.loader(workers=1))
        assert rows_of(islice(loader, 2)) + rows_of(loader) == steps(pipe, 0, 1, 3, 4, 5)
        loader.sampler.set_epoch(7)
        assert rows_of(loader) == steps(pipe, 21, 22, 23)


def test_under_accelerate_and_fabric_a_first_look_at_a_batch_costs_no_epoch(pipe):
    for set_up in (new_accelerator().prepare, lightning.Fabric(accelerator="cpu").setup_dataloaders):
        loader = set_up(pipe.loader(workers=1))
        assert rows_of(next(iter(loader)) for _ in range(3)) == steps(pipe, 0, 0, 3)
        for trains, following in ((False, (4, 5)), (True, (6, 7, 8))):
            loader = set_up(pipe.loader(workers=1))
            loader.load_state_dict(loader.state_dict() | {"step": 4})
            next(iter(loader))
            torch.ones(1, requires_grad=trains).sum()
            assert rows_of(loader) == steps(pipe, *following)


@pytest.mark.parametrize("done", [1, 2])
def test_a_loop_that_skips_what_load_state_has_skipped_is_stopped(pipe, done):
    def resume(skipped):
        loader = new_accelerator().prepare(pipe.loader(workers=1))
        loader.load_state_dict(loader.state_dict() | {"step": done})
        for epoch in range(2):
            for step, _ in enumerate(loader):
                if epoch or step >= skipped:
                    torch.ones(1, requires_grad=True).sum()

    resume(skipped=0)
    with pytest.raises(HeadraceError, match="Take out the loop's own skipping"):
        resume(skipped=done)


def test_accelerate_does_not_resume_a_validation_pass_that_was_left(pipe):
    accelerator = new_accelerator()
    next(iter(loader := accelerator.prepare(pipe.validation.loader(workers=1))))
    accelerator.load_state(accelerator.save_state("saved"))
    assert rows_of(loader) == steps(pipe.validation, 0, 1, 2)


def test_accelerate_puts_batches_on_its_device_unless_it_is_told_not_to(pipe):
    accelerator = new_accelerator()
    accelerator.state.device = torch.device("meta")
    placed, left = accelerator.prepare(pipe.loader(workers=1), pipe.loader(workers=1), device_placement=[None, False])
    assert [next(iter(own))["text"].device.type for own in (placed, left)] == ["meta", "cpu"]


def test_accelerates_function_that_would_shard_again_is_refused(pipe):
    new_accelerator()
    with pytest.raises(HeadraceError, match="shard the loader's batches again"):
        accelerate.data_loader.prepare_data_loader(pipe.loader(), num_processes=2, process_index=0)


@pytest.mark.parametrize(
    ("saving", "options", "estimates", "resumes"),
    [
        (None, {}, True, [2, 3]),
        ({"save_on_train_epoch_end": True}, {"limit_val_batches": 1}, True, [3]),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 1, "num_sanity_val_steps": 1}, False, [2, 3]),
        (None, {"limit_train_batches": 2, "limit_val_batches": 0.7}, False, [1, 2]),
    ],
)
def test_lightning_resumes_from_wherever_it_saves(pipe, saving, options, estimates, resumes):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return pipe.loader(workers=1)

        def val_dataloader(self):
            return pipe.validation.loader(workers=1)

    stock, whole = Module("classes", estimates=estimates), Module("classes", estimates=estimates)
    new_trainer(1, **options).fit(stock, *frameworks.sharded_dataloaders(pipe, 0, 1))
    new_trainer(1, "saved", saving, **options).fit(whole, Data())
    assert_close([whole.losses, whole.metrics], [stock.losses, stock.metrics])
    for step in resumes:
        resumed = Module("classes", estimates=estimates)
        new_trainer(1, **options).fit(resumed, Data(), ckpt_path=f"saved/step={step}.ckpt")
        assert_close([resumed.losses, resumed.metrics[-1]], [stock.losses[step:], stock.metrics[-1]])


class Noting(Module):
    """Notes the rows of each step, from a list of loaders, and fails in one step if it is told to."""

    def __init__(self, *, fails_at=None, estimates=False):
        super().__init__("classes", estimates=estimates)
        self.fails_at, self.rows = fails_at, []

    def training_step(self, batch):
        if self.global_step == self.fails_at:
            raise MemoryError
        self.rows.append(rows_of(batch))
        return self.model(batch[0])[0]


@pytest.mark.parametrize("fails_at", [3, 5])
def test_lightning_takes_the_step_again_in_which_it_failed_and_cycles_a_shorter_loader(tables, pipe, fails_at):
    short = load(tables, "classes", "loader.batch_size=32")
    trainer = new_trainer(1, "saved", max_epochs=3)
    trainer.callbacks.append(lightning.pytorch.callbacks.OnExceptionCheckpoint("saved", "failed"))
    with pytest.raises(MemoryError):
        trainer.fit(failed := Noting(fails_at=fails_at), [own.loader(workers=1) for own in (pipe, short)])
    loaders = [own.loader(workers=1) for own in (pipe, short)]
    new_trainer(1, max_epochs=3).fit(resumed := Noting(), loaders, ckpt_path="saved/failed.ckpt")
    assert failed.rows + resumed.rows == [steps(pipe, step) + steps(short, step) for step in range(9)]


@pytest.mark.parametrize("estimates", [False, True])
def test_lightning_under_max_steps_goes_on_with_the_next_epoch(pipe, estimates):
    options = {"max_epochs": -1, "limit_val_batches": 0}
    new_trainer(1, "saved", {"save_on_train_epoch_end": True}, max_steps=3, **options).fit(
        Noting(), [pipe.loader(workers=1)]
    )
    resumed = Noting(estimates=estimates)
    new_trainer(1, max_steps=7, **options).fit(resumed, [pipe.loader(workers=1)], ckpt_path="saved/step=3.ckpt")
    assert resumed.rows == [steps(pipe, step) for step in range(3, 7)]


def test_lightning_keeps_its_files_after_an_epochs_end():
    def fit(trainer, **options):
        pipe = headrace.load(f"data.path={folder}", "task=raw", "data.keep=[text,label]", *typed)
        trainer.fit(module := Noting(), [pipe.loader(workers=1)], **options)
        return module.rows

    folder, columns = Path("growing").absolute(), {"text": [[2, 3]] * 8, "label": [0] * 8}
    typed = ["data.lists=padded", "loader.batch_size=4"]
    write(folder / "0.parquet", columns)
    whole = fit(new_trainer(1, "saved", {"save_on_train_epoch_end": True}))
    write(folder / "1.parquet", columns)
    assert fit(new_trainer(1), ckpt_path="saved/step=2.ckpt") == whole[2:]


def test_lightning_is_not_moved_by_a_learning_rate_search_or_a_pass_between_epochs(pipe):
    class Passing(Noting):
        lr = 0.1

        def on_train_epoch_end(self):
            assert len(list(loader)) == 3

    trainer, module, loader = new_trainer(1), Passing(), pipe.loader(workers=1)
    lightning.pytorch.tuner.Tuner(trainer).lr_find(module, [loader], num_training=3, update_attr=False)
    module.rows.clear()
    trainer.fit(module, [loader])
    assert module.rows == [steps(pipe, step) for step in range(6)]


def test_the_private_names_that_only_gpus_reach_are_still_there():
    strategy = lightning.fabric.strategies.FSDPStrategy(state_dict_type="sharded")
    assert (strategy._state_dict_type, strategy.save_checkpoint.__module__) == ("sharded", type(strategy).__module__)
    assert type(strategy).__module__.endswith("fabric.strategies.fsdp")


def test_a_loader_that_a_framework_has_set_up_can_be_copied_and_is_no_dataloader_to_others(pipe):
    training, validation = loaders(pipe)
    wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(training)
    new_accelerator().prepare(validation)
    assert rows_of(pickle.loads(pickle.dumps(training))) == rows_of(wrapped) == steps(pipe, 0, 1, 2)
    assert rows_of(copy.copy(validation)) == steps(pipe.validation, 0, 1, 2)
    assert not isinstance(training, DataLoader)


@pytest.mark.parametrize("rows", [1, 3, 17, 22])
@pytest.mark.parametrize(
    ("last_step", "lists"), [("spread", "padded"), ("equal", "offsets"), ("full", "offsets"), ("full", "padded")]
)
def test_repeats_fill_the_last_step_with_whole_rows_that_are_not_valid(rows, last_step, lists):
    items = [[n] * (1 + n % 3) for n in range(rows)]
    path = write(
        Path("t.parquet").absolute(), {"id": range(rows), "items": items, "name": list(map(str, range(rows)))}, 5
    )
    typed = [
        "task=raw",
        "data.keep=[id,items,name]",
        f"data.lists={lists}",
        "loader.batch_size=8",
        "loader.drop_last=false",
    ]
    pipe, last = headrace.load(f"data.path={path}", *typed), []
    order = [number for own in steps(pipe, *range(pipe.steps_per_epoch)) for number in own]
    for rank in range(4):
        loader = pipe.loader(workers=1, rank=rank, world_size=4)
        loader._host = Host(last_step=last_step)
        last.append(batch := list(loader)[-1])
        ids = batch["id"].tolist()
        assert batch["name"].tolist() == list(map(str, ids))
        if lists == "offsets":
            assert [own.tolist() for own in batch["items"].split(batch["items_offsets"].diff().tolist())] == [
                items[n] for n in ids
            ]
        else:
            assert batch["items"][:, 0].tolist() == ids
    left = rows % 8
    sizes = [2, 2, 1, 1] if last_step == "spread" else [2] * 4
    if left < 4 and last_step != "full":
        sizes = [1] * 4
    assert [len(batch["id"]) for batch in last] == sizes
    assert torch.cat([batch["valid"] for batch in last]).tolist() == [True] * left + [False] * (sum(sizes) - left)
    found = torch.cat([batch["id"] for batch in last]).tolist()
    assert found[:left] == order[-left:]
    assert sorted(found[left:]) == sorted((order * 8)[: sum(sizes) - left])


@pytest.mark.parametrize("settings", [{"batch_mix": {"mixup": 1.0}}, {"augment": [lambda image: image // 2]}])
def test_a_repeat_has_the_pixels_that_its_sample_had(table, settings):
    typed = ["data.filter=id < 13", "image_size=16", "loader.batch_size=8", "loader.drop_last=false"]
    pipe, last = headrace.load(f"data.path={table}", *typed, **settings), []
    for rank in range(2):
        loader = pipe.loader(workers=1, normalize=False, rank=rank, world_size=2)
        loader._host = Host(last_step="full")
        last.append(list(loader)[-1]["image"])
    assert np.array_equal(torch.cat(last), np.concatenate([pipe.batch(1)["image"][:5], pipe.batch(0)["image"][:3]]))


def test_making_a_loader_for_a_gpu_does_not_start_cuda(pipe, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name in ("init", "_lazy_init", "is_available"):
        monkeypatch.setattr(torch.cuda, name, lambda: pytest.fail("It starts CUDA."))
    for device in ("cuda", "cuda:1", 1):
        loader = pipe.loader(device)
        assert (len(loader), loader.batch_size, len(loader.sampler), loader.state_dict()["step"]) == (3, 8, 21, 0)
