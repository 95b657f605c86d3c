"""What rank 0 records of a run: checkpoints, the best model, `metrics.jsonl`, TensorBoard and Weights & Biases."""

import copy
import logging
import tempfile
import warnings
from contextlib import ExitStack, redirect_stdout
from functools import partial
from hashlib import sha256
from io import StringIO
from pathlib import Path

import numpy as np
import torch
import yaml

from headrace.config.extras import optional
from headrace.errors import first_line
from headrace.images.contact_sheet import contact_sheet
from headrace.loader.device import Tensors
from headrace.urls import scheme
from train.events import Progress, Validated
from train.rank.checkpoint_writer import CheckpointWriter
from train.rank.job import Job
from train.rank.learner import Learner, weights_of
from train.rank.losses import StepLoss
from train.state.checkpoints import Checkpoints, save_tensors
from train.state.metrics_file import NAME, MetricsFile, speeds
from train.state.run_dir import VERSION

log = logging.getLogger("headrace")

_SHOWN_SAMPLES = 16
_HISTOGRAM_VALUES = 100_000  # a larger parameter is subsampled


class Recorder:
    """Writes a run's checkpoints, and the dashboards that `logging` enables. `cleanup` closes those.

    Logs are written on this node. For a remote `run.dir`, they are copied there at each checkpoint.
    """

    def __init__(self, job: Job, learner: Learner, cleanup: ExitStack) -> None:
        config, run = job.settings.logging, job.run
        self._run, self._learner, self._sizes = run, learner, job.sizes
        write = partial(Checkpoints(run.storage, run.url).save, keep=job.settings.train.keep_checkpoints)
        self._checkpoint_writer = CheckpointWriter(write, learner.device)
        self._is_remote = scheme(run.url) != "file"
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()) if self._is_remote else run.url)
        self._needs_graph = learner.step == 0
        self._previous_progress: Progress | None = None
        self._writer = self._wandb = None
        self._metrics_file = MetricsFile(run, learner.step, self._folder)
        cleanup.callback(self._flush)
        cleanup.callback(self._checkpoint_writer.wait)
        if config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # A resumed run hides what was logged after its checkpoint.
            writer = SummaryWriter(self._folder / "tensorboard", purge_step=learner.step + 1 if learner.step else 0)
            self._writer = cleanup.enter_context(writer)
        if config.wandb:
            options = {"project": "headrace", "name": run.url.rpartition("/")[2], "resume": "allow"}
            began = (run.record() or {}) | {"version": VERSION}  # so that a steered run keeps its id
            options |= {"id": sha256(f"{run}{began}".encode()).hexdigest()[:16], "dir": str(self._folder)}
            wandb = optional("wandb", "logging.wandb=true")
            # wandb's own metadata would record the command line, secrets included.
            quiet = wandb.Settings(silent=True, x_disable_meta=True, console="off")
            shown = yaml.safe_load(job.settings.as_yaml())
            self._wandb = wandb.init(**{**options, "settings": quiet, "config": shown, **config.wandb_args})
            cleanup.callback(self._wandb.finish)

    def losses(self, losses: list[StepLoss]) -> None:
        """Logs each step's loss and learning rate, and any tokens so far."""
        for step, loss, rate in losses:
            scalars = {"train/loss": loss, "train/learning_rate": rate}
            if tokens := self._sizes.tokens(step):
                scalars["train/tokens"] = tokens
            self._metrics_file.add_step(step, scalars)
            self._plot(step, scalars)

    def progress(self, event: Progress) -> None:
        """Logs the speeds since the previous event. It follows the `losses` up to its step."""
        self._checkpoint_writer.check()
        self._metrics_file.add_progress(event)
        self._plot(event.step, speeds(self._previous_progress, event))
        self._previous_progress = event

    def save(self, validated: Validated | None = None, *, is_best: bool = False) -> None:
        """Saves a checkpoint, and logs the validation that it follows, if any. If that `is_best`, it saves best.pt."""
        run, learner = self._run, self._learner
        self._checkpoint_writer.wait()
        if is_best:
            best = {
                "model": {name: tensor.cpu() for name, tensor in weights_of(learner.final_model).items()},
                "step": learner.step,
                **learner.objective.description(),
            }
            save_tensors(run.storage, f"{run.url}/best.pt", best)
        self._flush()  # first, so that a kill cannot leave a checkpoint whose steps have no lines
        self._checkpoint_writer.write(learner.state())
        if validated:
            scalars = {f"validation/{name}": value for name, value in validated.metrics.items()}
            self._metrics_file.add(validated.step, scalars)
            self._plot(validated.step, scalars)
            self._flush()

    def start_saving(self) -> None:
        """Saves a checkpoint while training goes on. On the CPU that would gain nothing, so there it is `save`."""
        if self._learner.device.type == "cpu":
            self.save()
        else:
            self._flush()
            self._checkpoint_writer.start(self._learner.state())

    def _plot(self, step: int, scalars: dict[str, float]) -> None:
        if self._writer:
            for name, value in scalars.items():
                self._writer.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log(scalars, step=step)

    @torch.no_grad()
    def inspect(self, batch: Tensors) -> None:
        """Writes histograms of the weights, and the batch's first rows with the model's predictions, to TensorBoard.

        In a new run, the first call also writes the graph. The model is left in evaluation mode, with its weights
        unchanged.
        """
        if not self._writer:
            return
        learner, step = self._learner, self._learner.step
        for name, parameter in learner.model.named_parameters():
            stride = 1 + parameter.numel() // _HISTOGRAM_VALUES
            values = parameter.detach().flatten()[::stride].float()
            if parameter.requires_grad and len(values) and values.isfinite().all():
                self._writer.add_histogram(f"weights/{name}", values, step, bins=64)
        first_rows = {name: own[:_SHOWN_SAMPLES] if getattr(own, "ndim", 0) else own for name, own in batch.items()}
        learner.model.eval()
        if shown := learner.objective.show(learner.model, first_rows):
            predictions, notes = shown
            drawn = first_rows | predictions
            arrays = {name: value.cpu().numpy() for name, value in drawn.items() if torch.is_tensor(value)}
            sheet = contact_sheet(arrays, learner.objective.facts["classes"], notes)
            self._writer.add_image("samples", np.array(sheet), step, dataformats="HWC")
        if self._needs_graph:
            self._needs_graph = False
            if traceable := learner.objective.traceable(copy.deepcopy(learner.model), first_rows):
                try:
                    with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()):
                        self._writer.add_graph(*traceable, use_strict_trace=False)
                except Exception as error:  # tracing fails in as many ways as there are models
                    log.info(f"TensorBoard gets no graph: the model cannot be traced ({first_line(error)[:100]}).")

    def _flush(self) -> None:
        self._metrics_file.flush()
        if self._writer:
            self._writer.flush()
        if not self._is_remote:
            return
        for path in self._folder.rglob("*"):
            if path.is_file() and (path.name == NAME or path.suffix == ".wandb" or "tfevents" in path.name):
                self._run.write(str(path.relative_to(self._folder)), path.read_bytes())
