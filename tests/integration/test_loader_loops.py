"""What a loop over a loader gets: whole passes, only real rows, and the right batches after a resume."""

import gc
import json
from itertools import islice
from operator import attrgetter

import numpy as np
import psutil
import pytest
import torch

import headrace
from headrace.errors import HeadraceError
from headrace.loader.device import as_tensors
from tests.support.processes import wait_until
from tests.support.tables import photo_table, photos, write


def numbers(folder, *overrides, rows=21, **settings):
    """Both splits have `rows` rows, in batches of 8."""
    columns = {"id": range(rows), "items": [[n] * (n % 3) for n in range(rows)]}
    paths = [f"data.{key}={write(folder / key / 't.parquet', columns)}" for key in ("path", "val_path")]
    return headrace.load("task=raw", "data.keep=[id]", "loader.batch_size=8", *paths, *overrides, **settings)


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


def test_loops_over_a_validation_loader_are_whole_and_independent(tmp_path):
    loader, outer = numbers(tmp_path).validation.loader(workers=1), []
    for batch in loader:
        outer.append(batch)
        assert ids(islice(loader, 1)) == list(range(8))
        assert ids(loader) == list(range(21))
    assert ids(outer) == list(range(21))
    assert [ids(side) for side in zip(*zip(loader, loader, strict=True), strict=True)] == [list(range(21))] * 2


@pytest.mark.parametrize("move", [list, lambda loader: next(iter(loader)), lambda loader: loader.set_epoch(1)])
def test_a_training_loop_stops_if_its_loader_is_moved(tmp_path, move):
    loader = numbers(tmp_path).loader(workers=1)
    next(batches := iter(loader))
    move(loader)
    with pytest.raises(HeadraceError, match="had 1 batches to go"):
        next(batches)


def test_an_open_loop_goes_on_from_a_state_that_is_loaded(tmp_path):
    pipe = numbers(tmp_path)
    loader = pipe.loader(workers=1)
    next(batches := iter(loader))
    loader.load_state_dict(loader.state_dict() | {"step": 6})
    assert ids(batches) == ids([pipe.batch(6), pipe.batch(7)])


def test_the_last_batch_is_short_unless_padding_is_asked_for(tmp_path):
    pipe = numbers(tmp_path, "loader.drop_last=false")
    for split in (pipe, pipe.validation):
        assert sorted(ids(split.loader(workers=1))) == list(range(21))
        assert [batch["valid"].tolist() for batch in split.loader(workers=1, pad=True)][-1] == [True] * 5 + [False] * 3
        assert len(split.batch(2)["valid"]) == 8


def test_a_rank_with_no_real_row_still_takes_its_step(tmp_path):
    pipe = numbers(tmp_path, "loader.drop_last=false", rows=17)

    def last_batches(split):
        return [list(split.loader(workers=1, rank=rank, world_size=2))[2]["valid"].tolist() for rank in (0, 1)]

    assert last_batches(pipe.validation) == [[True], [False]]
    assert last_batches(pipe) == [[True], [False] * 4]


@pytest.mark.parametrize(
    ("training", "ranks", "left", "sizes"),
    [
        (False, 2, 2, [1, 1]),
        (False, 2, 4, [2, 2]),
        (False, 2, 5, [4, 1]),
        (False, 4, 3, [1, 1, 1, 0]),
        (False, 4, 6, [2, 2, 1, 1]),
        (True, 2, 3, [3, 0]),
        (True, 2, 4, [2, 2]),
    ],
)
def test_the_last_rows_are_shared_before_a_rank_gets_a_stand_in(tmp_path, training, ranks, left, sizes):
    pipe = numbers(tmp_path, "loader.drop_last=false", rows=8 + left)
    split = pipe if training else pipe.validation
    last = [list(split.loader(workers=1, rank=rank, world_size=ranks))[1] for rank in range(ranks)]
    assert [batch["valid"].sum() for batch in last] == sizes
    assert ids(batch for batch in last if batch["valid"].any()) == split.batch(1)["id"][:left].tolist()


def test_each_loop_takes_the_rank_that_the_process_has_then(tmp_path, monkeypatch):
    loader = numbers(tmp_path, rows=16).validation.loader(workers=1)
    assert ids(loader) == list(range(16))
    with monkeypatch.context() as launched:
        launched.setenv("RANK", "1")
        launched.setenv("WORLD_SIZE", "2")
        assert ids(loader) == [4, 5, 6, 7, 12, 13, 14, 15]
    assert ids(loader) == list(range(16))


@pytest.mark.parametrize("kind", [np.int64, torch.tensor])
def test_integers_of_numpy_and_torch_are_taken_and_stay_out_of_the_state(tmp_path, kind):
    pipe = numbers(tmp_path)
    loader = pipe.loader(workers=kind(1), rank=kind(1), world_size=kind(2))
    loader.set_epoch(kind(1))
    assert ids(islice(loader, 1)) == ids([pipe.batch(2, 1, 2)])
    assert json.loads(json.dumps(loader.state_dict()))["step"] == 3
    with pytest.raises(HeadraceError, match="rank='1' must be an integer"):
        pipe.loader(rank="1", world_size=2)


def test_batches_ignore_torchs_default_device():
    read_only = np.frombuffer(b"abc", np.uint8)
    with torch.device("meta"):
        assert as_tensors({"x": read_only}, torch.device("cpu"))["x"].tolist() == [97, 98, 99]


def test_closed_loops_leave_no_socket_for_the_garbage_collector(tmp_path):
    loader, process = numbers(tmp_path, map=dict.copy).loader(workers=1), psutil.Process()
    list(loader)
    loader.close()
    gc.collect()
    gc.disable()  # as large training runs do
    try:
        before = process.num_fds()
        for _ in range(3):
            list(loader)
            loader.close()
        wait_until(lambda: process.num_fds() <= before, seconds=10)
    finally:
        gc.enable()


def test_as_tuple_gives_the_named_entries_in_their_order(tmp_path, table):
    pipe = photos(table)
    loader = pipe.loader(workers=1, as_tuple=("label", "image"))
    for (labels, images), batch in zip(islice(loader, 2), islice(pipe.loader(workers=1), 2), strict=True):
        assert torch.equal(images, batch["image"]) and torch.equal(labels, batch["label"])
    assert (loader.step, loader._running) == (2, None), "a loop that is left ends the workers"
    validation = numbers(tmp_path).validation.loader(workers=1, as_tuple=["id"])
    assert [(len(one), len(other)) for (one,), (other,) in zip(validation, validation, strict=True)][-1] == (5, 5)


@pytest.mark.parametrize(
    ("names", "message"), [("id", "must list names"), ((), "must list names"), (("id", "x"), "'x', but .* only .*id")]
)
def test_as_tuple_is_refused_anything_but_names_in_the_batch(tmp_path, names, message):
    with pytest.raises(HeadraceError, match=message):
        list(numbers(tmp_path).loader(workers=1, as_tuple=names))


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_the_sampler_counts_as_a_distributed_sampler_does(tmp_path, ranks):
    own = numbers(tmp_path).loader(rank=ranks - 1, world_size=ranks).sampler
    stock = torch.utils.data.DistributedSampler(range(21), ranks, ranks - 1)
    counts = attrgetter("num_samples", "total_size", "rank", "num_replicas")
    assert (len(own), counts(own)) == (len(stock), counts(stock))


def test_bad_validation_rows_are_left_out(tmp_path, table):
    bad = [3, *range(8, 16)]
    held_out = photo_table(tmp_path, broken=dict.fromkeys(bad, b"<html>"))
    loader = photos(table, f"data.val_path={held_out}", "data.max_bad_rows=9").validation.loader(workers=1)
    batches = list(loader)
    assert torch.cat([batch["row_id"] for batch in batches]).tolist() == [n for n in range(120) if n not in bad]
    assert sum(len(batch["image"]) for batch in batches) == 111


def without_odd_ids(batch):
    assert batch["valid"].all(), "a step sees no padding"
    return batch | {"valid": batch["id"] % 2 == 0}


def test_rows_that_a_step_clears_are_left_out_of_flat_lists_too(tmp_path):
    pipe = numbers(tmp_path, "data.keep=[id,items]", "data.lists=offsets", batch_steps=[without_odd_ids])
    batches = list(pipe.validation.loader(workers=1))
    lists = [part.tolist() for b in batches for part in np.split(b["items"].numpy(), b["items_offsets"].numpy()[1:-1])]
    assert ids(batches) == list(range(0, 21, 2))
    assert lists == [[n] * (n % 3) for n in range(0, 21, 2)]


def test_lightning_resumes_in_mid_epoch_though_the_model_estimates_its_steps(tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(batch["id"].tolist())
            return self.weight * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1 / self.trainer.estimated_stepping_batches)

    def fit(folder, checkpoint=None):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=6)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=[saving], **quiet)
        trainer.fit(model := Model(), pipe.loader(workers=1), ckpt_path=checkpoint)
        return model.seen

    pipe = numbers(tmp_path, rows=32)
    whole = fit(tmp_path / "whole")
    assert fit(tmp_path / "resumed", tmp_path / "whole/step=6.ckpt") == whole[6:]


def test_the_trainers_regression_loss_is_a_mean_over_real_rows(tmp_path):
    from transformers import TrainingArguments

    from headrace.loader.huggingface import Trainer

    class PredictsZero(torch.nn.Linear):
        def forward(self, labels):
            return {"loss": labels.square().mean(), "logits": 0 * labels}

    pipe = numbers(tmp_path, batch_steps=[lambda batch: {"label": batch["id"].astype(np.float32)}])
    arguments = TrainingArguments(tmp_path / "out", use_cpu=True, report_to=[], disable_tqdm=True)
    trainer = Trainer(PredictsZero(1, 1), arguments, pipe=pipe, compute_metrics=lambda r: {"rows": len(r.label_ids)})
    metrics = trainer.evaluate()
    assert (metrics["eval_loss"], metrics["eval_rows"]) == (pytest.approx(np.mean(np.arange(21) ** 2)), 21)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.local.launcher.torch_world", lambda: headrace.local.launcher.World(0, 2))
        with pytest.raises(HeadraceError, match="train alone"):
            Trainer(PredictsZero(1, 1), arguments, pipe=pipe)
