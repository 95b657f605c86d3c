"""Runs of Lightning and Hugging Face's Trainer on a Delta table, whose epochs differ in length after a resume."""

import json
from pathlib import Path

import lightning
import pyarrow as pa
import torch
import transformers
from deltalake import DeltaTable, write_deltalake

import headrace
from headrace.loader.huggingface import STATE_FILE, Trainer
from tests.support.frameworks import new_trainer

ROWS, EPOCHS = 24, 3


class Lake:
    """Six steps of four rows, unless the settings say otherwise. The ids from 100 on are for validation."""

    def __init__(self, *settings, path="lake"):
        self.path, self.settings, self.deleted = Path(path).absolute(), settings, set()
        if not self.path.exists():
            write_deltalake(self.path, pa.table({"id": [*range(ROWS), *range(100, 106)]}))

    def load(self, *settings):
        typed = ["task=raw", "data.keep=[id]", "data.val_filter=id >= 100", "loader.batch_size=4", "engine=local"]
        return headrace.load(f"data.path={self.path}", *typed, "loader.drop_last=false", *self.settings, *settings)

    def delete(self, ids):
        DeltaTable(self.path).delete(f"id in ({', '.join(map(str, ids))})")
        self.deleted |= {*ids}


def plain_loop(pipe, state=None, *, epochs=EPOCHS, limit=None, **options):
    """The epoch and the ids of each step that a plain loop would take from a state."""
    loader, steps = pipe.loader(workers=1, rank=0, world_size=1), []
    if state:
        loader.load_state_dict(state, **options)
    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        room = None if limit is None else max(0, limit - loader.step + loader.pipe.first_step_of(epoch))
        steps += [(epoch, batch["id"].tolist()) for batch in loader][:room]
    return steps


def ids_of(steps, epoch=None):
    return [number for own, ids in steps if epoch in (own, None) for number in ids]


class Module(lightning.LightningModule):
    """Notes the epoch and the ids of each step and of each validation. Its rate halves with each epoch."""

    def __init__(self, *, estimates=None, fails_at=None):
        super().__init__()
        self.weight, self.estimates, self.fails_at = torch.nn.Parameter(torch.ones(1)), estimates, fails_at
        self.steps, self.rates, self.validations, self.estimate = [], [], [], None

    def setup(self, stage):
        if self.estimates == "in setup":  # before Lightning has read the checkpoint, as under FSDP
            self.estimate = self.trainer.estimated_stepping_batches

    def training_step(self, batch):
        if self.global_step == self.fails_at:
            raise MemoryError
        self.steps.append((self.current_epoch, batch["id"][batch["valid"]].tolist()))
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        return self.weight.sum()

    def on_validation_start(self):
        self.validations.append((self.global_step, []))

    def validation_step(self, batch):
        self.validations[-1][1].append(batch["id"].tolist())

    def configure_optimizers(self):
        if self.estimates:
            self.estimate = self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), 1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(pipe, folder=None, checkpoint=None, *, module=None, saving=None, ranks=1, accept_changes=False, **options):
    trainer = new_trainer(ranks, folder, saving, **{"max_epochs": EPOCHS, "num_sanity_val_steps": 0} | options)
    module = module or Module()
    if module.fails_at:
        trainer.callbacks.append(lightning.pytorch.callbacks.OnExceptionCheckpoint(folder, "failed"))
    loaders = pipe.loader(workers=1, accept_changes=accept_changes), pipe.validation.loader(workers=1)
    trainer.fit(module, *loaders, ckpt_path=checkpoint)
    return module


def lightning_state(checkpoint):
    return torch.load(checkpoint)["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.batches, self.validated = torch.nn.Parameter(torch.ones(1)), [], []

    def forward(self, id):
        (self.batches if self.training else self.validated).append(id.tolist())
        return {"loss": (self.weight * id / 100).square().mean()}


def train(pipe, folder, checkpoint=None, *, accept_changes=False, **arguments):
    """Hugging Face's Trainer, which saves after each update, and validates after each epoch."""
    usual = {"num_train_epochs": EPOCHS, "save_steps": 1, "logging_steps": 1, "eval_strategy": "epoch", "optim": "sgd"}
    usual |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_num_workers": 1, "learning_rate": 1}
    trainer = Trainer(Model(), transformers.TrainingArguments(folder, **usual | arguments), pipe=pipe)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(checkpoint, accept_changes=accept_changes)
    return trainer


def trainer_state(checkpoint):
    return json.loads(Path(checkpoint, STATE_FILE).read_text())
