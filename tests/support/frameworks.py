"""Stock scripts for Accelerate, Lightning and Fabric, each checked with a loader against a DataLoader on its rows."""

import math
from collections import UserDict
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import headrace
from tests.support.tables import write

# In batches of 8 on two ranks, 17 and 19 rows leave the second rank none of the last, and 20 leave it none by a cut.
ROWS = {"classes": 21, "regression": 20, "several_labels": 17, "token_labels": 19, "packed": 27}
EPOCHS, BATCH_SIZE, TOKENS = 2, 8, 12
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def write_tables(folder):
    rng = np.random.default_rng(0)
    for kind, rows in ROWS.items():
        for split in ("path", "val_path"):
            labels = {
                "classes": rng.integers(0, 3, rows),
                "regression": rng.random(rows, np.float32),
                "several_labels": rng.integers(0, 2, (rows, 3)).tolist(),
            }
            lengths = [4] * rows if kind in labels else rng.integers(2, 5, rows)
            text = [rng.integers(2, TOKENS, length).tolist() for length in lengths]
            write(folder / kind / f"{split}.parquet", {"text": text, "label": labels.get(kind, [0] * rows)}, 7)
    return folder


def tagged(samples):
    """As a tokenizer's collator, it returns a mapping that is no dict."""
    ids = torch.tensor([[*map(int, sample["text"]), 0, 0][:4] for sample in samples])
    return UserDict(input_ids=ids, labels=(ids % 3).masked_fill(ids == 0, -100))


def load(folder, kind, *overrides):
    typed = [f"data.{split}={folder / kind / split}.parquet" for split in ("path", "val_path")]
    typed += ["engine=local", f"loader.batch_size={BATCH_SIZE}", "loader.drop_last=false", *overrides]
    if kind == "packed":
        return headrace.load(*typed, "task=clm", text={"vocab_size": TOKENS, "pad_id": 0, "max_length": 4})
    if kind == "token_labels":
        return headrace.load(*typed, collate=tagged)
    return headrace.load(*typed, "task=raw", "data.keep=[text,label]", "data.lists=padded")


class Model(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.scores = kind, torch.nn.Embedding(TOKENS, TOKENS)

    def forward(self, batch):
        """The batch's mean loss, and a number for each row."""
        if "labels" in batch:
            scores = self.scores(batch["input_ids"])
            return functional.cross_entropy(scores.mT, batch["labels"]), scores.sum((1, 2))
        scores, label = self.scores(batch["text"]).mean(1), batch["label"]
        if self.kind == "classes":
            return functional.cross_entropy(scores, label), scores[:, 0]
        if self.kind == "regression":
            return functional.mse_loss(scores[:, 0], label), scores[:, 0]
        return functional.binary_cross_entropy_with_logits(scores[:, :3], label.float()), scores[:, 0]


class Samples(torch.utils.data.Dataset):
    """A pipeline's samples, in each epoch's order. Those of a batch are dealt so that strides give `ranks` runs."""

    def __init__(self, pipe, ranks=1):
        self.epochs, self.epoch = [[] for _ in range(EPOCHS)], 0
        for step in range(EPOCHS * pipe.steps_per_epoch):
            batch = pipe.batch(step)
            rows = np.flatnonzero(batch["valid"])
            dealt = rows[np.argsort(rows % -(-len(rows) // ranks), kind="stable")]
            samples = [{name: np.array(np.asarray(value)[row]) for name, value in batch.items()} for row in dealt]
            self.epochs[step // pipe.steps_per_epoch] += samples

    def __len__(self):
        return len(self.epochs[0])

    def __getitem__(self, index):
        return self.epochs[self.epoch][index]

    def set_epoch(self, epoch):
        self.epoch = epoch % EPOCHS


class InOrder(DistributedSampler):
    def set_epoch(self, epoch):
        self.dataset.set_epoch(epoch)


class Unrepeated(InOrder):
    """Leaves out the repeat at the end, unless it is all of the rank's last batch."""

    def __iter__(self):
        own = range(self.rank, len(self.dataset), self.num_replicas)
        return iter(own) if len(own) % (BATCH_SIZE // self.num_replicas) else super().__iter__()


def loaders(pipe):
    return [split.loader(workers=1) for split in (pipe, pipe.validation)]


def sharded_dataloaders(pipe, rank, ranks):
    splits = [(InOrder, pipe), (Unrepeated, pipe.validation)]
    samplers = [sampler(Samples(split, ranks), ranks, rank, shuffle=False) for sampler, split in splits]
    return [DataLoader(own.dataset, BATCH_SIZE // ranks, sampler=own, collate_fn=default_collate) for own in samplers]


def assert_close(found, expected):
    assert len(expected) and len(found) == len(expected), (found, expected)
    for own, theirs in zip(found, expected, strict=True):
        assert own == pytest.approx(theirs, rel=1e-5, abs=1e-6), (found, expected)


def new_accelerator(**options):
    forget_accelerator()
    return Accelerator(cpu=True, **options)


def forget_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def accelerate_script(kind, training, validation, folder, resume=None):
    """As transformers' run_*_no_trainer.py. Returns an entry for each step, and for each epoch's metrics."""
    accelerator, model, log = new_accelerator(gradient_accumulation_steps=2), Model(kind), []
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    model, optimizer, training, validation = accelerator.prepare(model, optimizer, training, validation)
    total = EPOCHS * math.ceil(len(training) / 2) * accelerator.num_processes
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total))
    assert (training.total_batch_size, len(training)) == (BATCH_SIZE, 3)
    done = resume or 0
    if resume:
        accelerator.load_state(folder / str(resume))
    for _ in range(done // len(training), EPOCHS):
        for batch in accelerator.skip_first_batches(training, done % len(training)) if done == resume else training:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(batch)[0])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            done += 1
            log.append([loss.item(), scheduler.get_last_lr()[0], float(accelerator.sync_gradients)])
            if accelerator.sync_gradients and not resume:
                accelerator.save_state(folder / str(done))
        metrics = []
        for batch in validation:
            with torch.no_grad():
                loss, scores = model(batch)
            metrics += accelerator.gather_for_metrics(loss.repeat(BATCH_SIZE // accelerator.num_processes)).tolist()
            metrics += accelerator.gather_for_metrics({"scores": scores})["scores"].tolist()
            metrics += accelerator.gather_for_metrics(batch["row_id"].tolist())
        assert len(metrics) == 3 * len(validation.dataset)
        log.append(metrics)
    accelerator.wait_for_everyone()
    return log


def check_accelerate(tables, kind, rank=0, ranks=1):
    pipe, folder = load(tables, kind), Path("accelerate", kind)
    stock = [DataLoader(Samples(split), BATCH_SIZE // ranks) for split in (pipe, pipe.validation)]
    expected = accelerate_script(kind, *stock, folder / "stock")
    assert_close(accelerate_script(kind, *loaders(pipe), folder), expected)
    assert_close(accelerate_script(kind, *loaders(pipe), folder, resume=5), expected[6:])


class Module(lightning.LightningModule):
    def __init__(self, kind, *, estimates=True):
        super().__init__()
        self.model, self.estimates, self.losses, self.metrics = Model(kind), estimates, [], []

    def training_step(self, batch):
        self.losses.append((loss := self.model(batch)[0]).item())
        self.log("training", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("loss", self.model(batch)[0], on_epoch=True, sync_dist=True)

    def test_step(self, batch):
        self.validation_step(batch)

    def predict_step(self, batch):
        return self.model(batch)[1]

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.metrics.append(self.trainer.callback_metrics["loss"].item())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)
        total = self.trainer.estimated_stepping_batches if self.estimates else 9
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def new_trainer(ranks, folder=None, saving=None, **options):
    saving = saving or {"every_n_train_steps": 1}
    callbacks = [lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)]
    options = QUIET | {"max_epochs": EPOCHS, "devices": ranks, "strategy": "ddp" if ranks > 1 else "auto"} | options
    return lightning.Trainer(callbacks=callbacks if folder else [], enable_checkpointing=bool(folder), **options)


def check_lightning(tables, kind, rank=0, ranks=1):
    pipe, folder = load(tables, kind), Path("lightning", kind)

    def script(training, validation, saves_in=None):
        trainer, module = new_trainer(ranks, saves_in, val_check_interval=2), Module(kind)
        trainer.fit(module, training, validation)
        metrics = [trainer.callback_metrics["training"].item(), *module.metrics]
        metrics += [run(module, validation, verbose=False)[0]["loss"] for run in (trainer.validate, trainer.test)]
        return module.losses, metrics, module

    losses, metrics, _ = script(*sharded_dataloaders(pipe, rank, ranks))
    found_losses, found_metrics, module = script(*loaders(pipe), folder)
    assert_close([found_losses, found_metrics], [losses, metrics])
    new_trainer(ranks, val_check_interval=2).fit(
        resumed := Module(kind), *loaders(pipe), ckpt_path=folder / "step=4.ckpt"
    )
    assert_close([resumed.losses, resumed.metrics], [losses[4:], metrics[2:3]])

    predicted = [torch.cat(new_trainer(ranks).predict(module, loaders(pipe)[1])).tolist()]
    if ranks > 1:
        torch.distributed.all_gather_object(predicted := predicted * ranks, predicted[0])
    expected = module.model(default_collate(Samples(pipe.validation).epochs[0]))[1].tolist()
    assert_close(sorted(score for own in predicted for score in own), sorted(expected))


def fabric_script(kind, training, validation, ranks, folder, resume=None):
    """It counts its own epochs, and saves after each step. Returns an entry for each step, and for each metric."""
    strategy, log = "ddp" if ranks > 1 else "auto", []
    fabric = lightning.Fabric(accelerator=QUIET["accelerator"], devices=ranks, strategy=strategy)
    fabric.launch()
    model, optimizer = fabric.setup(model := Model(kind), torch.optim.SGD(model.parameters(), 0.5, momentum=0.9))
    state = {"model": model, "optimizer": optimizer, "epoch": 0, "step": 0}
    training, validation = fabric.setup_dataloaders(training, validation)
    assert (len(training), training.batch_size) == (3, BATCH_SIZE // ranks)
    if folder:
        state["loader"] = training
    if resume:
        fabric.load(folder / str(resume), state)
    for epoch in range(state["epoch"], EPOCHS):
        state["epoch"] = epoch
        for batch in training:
            optimizer.zero_grad()
            fabric.backward(loss := model(batch)[0])
            optimizer.step()
            state["step"] += 1
            log.append(loss.item())
            if folder and not resume:
                fabric.save(folder / str(state["step"]), state)
        with torch.no_grad():
            total = fabric.all_reduce(sum(model(batch)[1].sum() for batch in validation), reduce_op="sum")
        log.append(total.item() / len(validation.dataset))
    return log


def check_fabric(tables, kind, rank=0, ranks=1):
    pipe, folder = load(tables, kind), Path("fabric", kind)
    expected = fabric_script(kind, *sharded_dataloaders(pipe, rank, ranks), ranks, None)
    assert_close(fabric_script(kind, *loaders(pipe), ranks, folder), expected)
    for step, entry in ((3, 3), (4, 5)):  # with an epoch's last batch, and in mid-epoch
        assert_close(fabric_script(kind, *loaders(pipe), ranks, folder, resume=step), expected[entry:])


CHECKS = (check_accelerate, check_lightning, check_fabric)
