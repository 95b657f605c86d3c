"""The subclass of Hugging Face's `Trainer` that takes its batches from a pipeline, and resumes them."""

import json
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from headrace.errors import HeadraceError
from headrace.loader.huggingface import refusals
from headrace.loader.huggingface.batches import EvaluationBatches, TrainingBatches
from headrace.loader.huggingface.inputs import ModelInputs
from headrace.loader.huggingface.ranks import Ranks, replaced
from headrace.loader.huggingface.weights import finish_loading
from headrace.loader.loader import Loader
from headrace.loader.updates import Updates, has_unlike_epochs

STATE_FILE = "headrace_state.json"


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that takes `pipe` in place of datasets and a collator.

    The batch size is the pipeline's. Each checkpoint also holds the loader's state, so a resume goes on with the next
    batch, at any world size, without reading those before it. Each real row counts once, in training and evaluation.

    To feed another subclass, put this one before it: `class Mine(Trainer, trl.SFTTrainer)`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        refusals.check_order(cls, Trainer)

    def __init__(self, model: Any = None, args: Any = None, *, pipe: Any, **options: Any) -> None:
        refusals.check_options(options, pipe)
        refusals.check_arguments(args, pipe)
        refusals.check_bases(type(self), Trainer)
        placeholder = self._placeholder_dataset()
        options |= {"train_dataset": placeholder, "eval_dataset": pipe.validation and placeholder}
        with replaced(self, _prepare_dataset=lambda dataset, *_, **__: dataset):
            super().__init__(model=model, args=args, **options)
        refusals.check_ranks(self, pipe)
        replicas = self.get_tp_size() * self.get_cp_size()
        self._ranks = Ranks(self.accelerator, self.args.process_index, self.args.world_size, replicas)
        self._use(self._loader_of(pipe))
        self._has_checked_packing = False

    def _placeholder_dataset(self) -> Any:
        """TRL's trainers, which tokenise in `_prepare_dataset`, take only a `datasets.Dataset`, and look at a row."""
        if not hasattr(self, "_prepare_dataset"):
            return range(1)
        import datasets

        return datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})

    def _set_batch_size(self, size: int) -> None:
        earlier = getattr(self.args, "_pipe_batch_size", size)  # if another Trainer has had these arguments
        for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
            if getattr(self.args, name) not in (size, earlier, getattr(type(self.args), name)):
                raise HeadraceError(f"{name} would be ignored. Leave it out, and set loader.batch_size for all ranks.")
            setattr(self.args, name, size)
        self._train_batch_size = size
        vars(self.args)["_pipe_batch_size"] = size

    def _loader_of(self, pipe: Any) -> Loader:
        workers = self.args.dataloader_num_workers or "auto"
        return pipe.loader(self.args.device, workers=workers, rank=self._ranks.rank, world_size=self._ranks.size)

    def _use(self, loader: Loader) -> None:
        """Validation follows the training loader's pipeline, so that after a resume both have the pinned classes."""
        self.loader = loader
        self._set_batch_size(loader.batch_size)
        self._training_batches: TrainingBatches | None = None
        self._validation = loader.pipe.validation and self._loader_of(loader.pipe.validation)
        self.train_dataset = loader.dataset  # the base class only counts them
        self.eval_dataset = None if self._validation is None else self._validation.dataset

    def _inputs_of(self, loader: Loader) -> ModelInputs:
        self._set_signature_columns_if_needed()
        also_used = self._signature_columns if self.args.remove_unused_columns else None
        return ModelInputs(loader.pipe.split, self.model, label_names=self.label_names, also_used=also_used)

    def _check_packing(self, is_packed: bool) -> None:
        if is_packed and not self._has_checked_packing:
            with torch.compiler.set_stance("force_eager"):  # or its tiny batch would make all shapes dynamic
                refusals.check_packing(self.model)
            self._has_checked_packing = True

    def train(
        self, resume_from_checkpoint: Any = None, *args: Any, accept_changes: bool = False, **options: Any
    ) -> Any:
        """With `accept_changes`, the pipeline's batch size, transforms and so on apply from the checkpoint on."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _last_checkpoint(Path(self.args.output_dir or ""))
        if resume_from_checkpoint:
            self._resume(Path(resume_from_checkpoint), accept_changes)
        else:  # an earlier call may have accepted the pipeline's settings at a later step
            self.loader.load_state_dict(self.loader.state_dict() | {"step": 0}, accept_changes=True)
        with closing(self.loader), replaced(self, training_step=partial(self._weighted_step, self.training_step)):
            return super().train(resume_from_checkpoint, *args, **options)

    def _resume(self, folder: Path, accept_changes: bool) -> None:
        if not (folder / TRAINER_STATE_NAME).exists():
            raise HeadraceError(f"{folder} has no {TRAINER_STATE_NAME}, so it is not whole. Resume from another.")
        if not (folder / STATE_FILE).exists():
            raise HeadraceError(
                f"{folder} has no {STATE_FILE}, so the rows that it was trained on are not known. If another Trainer "
                "saved it, load the model from it, and train without resume_from_checkpoint."
            )
        self.loader.load_state_dict(json.loads((folder / STATE_FILE).read_text()), accept_changes=accept_changes)
        self._use(self.loader)
        updates = json.loads((folder / TRAINER_STATE_NAME).read_text())["global_step"]
        if self._batches_in(updates) != self.loader.step:
            raise HeadraceError(
                f"{folder} was saved after {updates} steps and {self.loader.step} batches, but with gradient_"
                f"accumulation_steps={self.args.gradient_accumulation_steps} the Trainer would go on from batch "
                f"{self._batches_in(updates)}. Resume with the value that it was saved with."
            )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with self._loading_whole(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        with self._loading_whole(self.state.best_model_checkpoint or ""):
            super()._load_best_model()

    def _loading_whole(self, folder: str) -> AbstractContextManager[Any]:
        finish = partial(finish_loading, self.model, folder, self._issue_warnings_after_load)
        return replaced(self, _issue_warnings_after_load=finish)

    def _batches_in(self, updates: int) -> int:
        """How many batches so many optimiser steps take. A checkpoint may be saved when more have been fetched."""
        return self._updates().first_step_of(updates)

    def _updates(self) -> Updates:
        return Updates(self.loader.pipe, self.args.gradient_accumulation_steps)

    def _has_unlike_epochs(self) -> bool:
        """The base class takes all epochs to have one length. If they differ, the next three methods count for it."""
        return self._training_batches is not None and has_unlike_epochs(self.loader.pipe)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if not self._has_unlike_epochs():
            return values
        epochs, per_epoch, examples, _, update_size, steps, total = values
        updates = self._updates()
        if args.max_steps > 0:
            epochs = updates.epoch_of(total - 1) + 1
        else:
            whole, part = divmod(args.num_train_epochs, 1)
            total = updates.before(int(whole)) + math.ceil(round(part * updates.in_epoch(int(whole)), 6))
        return epochs, per_epoch, examples, total * update_size, update_size, steps, total

    def _init_training_state(self, *args: Any, **options: Any) -> tuple[int, int]:
        place = super()._init_training_state(*args, **options)
        self.state.train_batch_size = self._train_batch_size
        return (self.loader.epoch, self.loader._step_in_epoch) if self._has_unlike_epochs() else place

    def _run_epoch(self, *args: Any, **options: Any) -> Any:
        if self._has_unlike_epochs():
            options["steps_in_epoch"] = self.loader.pipe.steps_in(options["epoch"])
            options["num_update_steps_per_epoch"] = self._updates().in_epoch(options["epoch"])
        return super()._run_epoch(*args, **options)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:
            updates = self.state.global_step
            path = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{updates}", STATE_FILE).absolute()
            state = self.loader.state_dict() | {"step": self._batches_in(updates)}
            path.parent.mkdir(parents=True, exist_ok=True)
            self.loader.pipe.storage.write(str(path), json.dumps(state).encode())
        super()._save_checkpoint(model, trial)

    def get_train_dataloader(self) -> Any:
        self._set_batch_size(self._train_batch_size)  # a hyperparameter search may have set another
        if self._training_batches is None:  # a callback may ask while the loop is weighting their rows
            self._training_batches = TrainingBatches(self.loader, self._inputs_of(self.loader), self._ranks)
        return self._training_batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # which `train` has moved to its place already

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        if self._training_batches is None:  # a subclass has brought a loader of its own
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        self._check_packing(self.loader.pipe.split.samples.packs_rows)
        with self._training_batches.counting_window(self):
            return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _weighted_step(self, step: Any, *args: Any, **options: Any) -> Any:
        batches = self._training_batches
        return step(*args, **options) if batches is None else batches.step(step, *args, **options)

    def _is_on_stand_in(self) -> bool:
        return self._training_batches is not None and self._training_batches.is_stand_in

    def floating_point_ops(self, inputs: Any) -> int:
        return 0 if self._is_on_stand_in() else super().floating_point_ops(inputs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self._is_on_stand_in():
            inputs = {name: value[:0] if getattr(value, "ndim", 0) else value for name, value in inputs.items()}
        super()._track_num_input_tokens(inputs)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **options: Any) -> Any:
        """`eval_dataset` may be any pipeline's `validation`, or a dict of those."""
        with replaced(self, _prepare_dataset=lambda dataset, *_, **__: dataset, _skip_prepare_dataset=False):
            return super().evaluate(eval_dataset, *args, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is None or eval_dataset is self.eval_dataset:
            if self._validation is None:
                raise HeadraceError("Evaluation needs validation rows. Set data.val_fraction, val_filter or val_path.")
            if (pipe := self.loader.pipe.validation) and pipe is not self._validation.pipe:  # a plan has moved on
                self._validation.close()
                self._validation = self._loader_of(pipe)
            loader = self._validation
        elif not _is_pipeline(eval_dataset):
            raise HeadraceError("Evaluation reads a pipeline's rows. Leave eval_dataset out, or give pipe.validation.")
        elif eval_dataset.split.training:
            raise HeadraceError(
                "A training pipeline may shuffle, augment and drop rows. To evaluate or predict on a table, load it as "
                "data.val_path, and give pipe.validation."
            )
        else:
            loader = self._loader_of(eval_dataset)
        return EvaluationBatches(loader, self._inputs_of(loader), self._ranks, self)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """`predict` takes any pipeline's `validation`, or an ordinary dataset."""
        if test_dataset is self.eval_dataset or _is_pipeline(test_dataset):
            return Trainer.get_eval_dataloader(self, test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        """For packed sequences the loss is a mean over tokens, so it does not depend on the size of a batch."""
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **options)  # type: ignore[misc]
        if isinstance(dataloader, EvaluationBatches) and dataloader.token_loss is not None and output.metrics:
            self._check_packing(is_packed=True)  # only now is the model sure to be on its device
            output.metrics[f"{metric_key_prefix}_loss"] = dataloader.token_loss
        return output


def _last_checkpoint(output_dir: Path) -> str:
    """The newest that is whole. A kill can leave a later one without the Trainer's state, which is written last."""
    states = output_dir.glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")
    folders = {int(step): path.parent for path in states if (step := path.parent.name.partition("-")[2]).isdigit()}
    if not folders:
        raise HeadraceError(f"{output_dir} has no whole checkpoint. Train without resume_from_checkpoint.")
    return str(folders[max(folders)])


def _is_pipeline(value: Any) -> bool:
    return hasattr(value, "loader") and hasattr(value, "split")  # its class lies in the layer above
