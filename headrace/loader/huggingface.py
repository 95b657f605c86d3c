"""Hugging Face's `Trainer`, fed by a pipeline instead of a dataset."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from headrace.errors import HeadraceError
from headrace.loader.device import Tensors
from headrace.loader.loader import Loader
from headrace.local import launcher
from headrace.samples.base import IGNORED

STATE_FILE = "headrace_state.json"
_MODEL_INPUTS = {"image": "pixel_values", "label": "labels"}


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that takes `pipe` in place of datasets and a collator.

    The batch size is the pipeline's. Each checkpoint also holds the loader's state, so a resume goes on with the next
    batch, at any world size, without reading those before it. Evaluation counts each validation row once.
    """

    def __init__(self, model: Any = None, args: Any = None, *, pipe: Any, **options: Any) -> None:
        if replaced := sorted(options.keys() & {"train_dataset", "eval_dataset", "data_collator"}):
            raise HeadraceError(f"{replaced[0]} has no use here, since the batches come from `pipe`. Leave it out.")
        if pipe.refreshes:
            raise HeadraceError("The Trainer fixes the length of an epoch, so it cannot follow data.refresh.")
        validation_rows = pipe.validation and range(pipe.validation.num_samples)  # the base class only counts them
        super().__init__(model, args, train_dataset=range(pipe.num_samples), eval_dataset=validation_rows, **options)
        self._check_ranks()
        self._set_batch_size(pipe.split.batcher.rank_batch_size(self.args.world_size))
        self._use(self._loader_of(pipe))
        self.add_callback(_SaveLoaderState(self.loader))
        self._token_sums = torch.zeros(2, dtype=torch.float64)  # of an evaluation on this rank: losses, and labels

    def _check_ranks(self) -> None:
        if self.args.world_size == 1 and (ranks := launcher.torch_world().size) > 1:
            raise HeadraceError(
                f"This process is one of {ranks} ranks, but the Trainer would have each train alone, on every row. "
                "Without GPUs, set use_cpu=True in the TrainingArguments, or ACCELERATE_USE_CPU=1."
            )
        if self.get_tp_size() > 1:
            raise HeadraceError(
                "Tensor-parallel ranks need the same rows, and this Trainer gives each its own. Write a loop over "
                "pipe.loader(), with the rank and world_size of the data-parallel group."
            )

    def _set_batch_size(self, size: int) -> None:
        if self.args.n_gpu > 1 or self.args.ignore_data_skip:
            raise HeadraceError("Start one process for each GPU, with torchrun, and leave ignore_data_skip off.")
        for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
            if getattr(self.args, name) not in (size, getattr(transformers.TrainingArguments, name)):
                raise HeadraceError(f"{name} would be ignored. Leave it out, and set loader.batch_size for all ranks.")
            setattr(self.args, name, size)
        self._train_batch_size = size

    def _loader_of(self, pipe: Any) -> Loader:
        return pipe.loader(self.args.device, rank=self.args.process_index, world_size=self.args.world_size)

    def _use(self, loader: Loader) -> None:
        """Validation follows the training loader's pipeline, so that after a resume both have the pinned classes."""
        self.loader = loader
        self._validation = loader.pipe.validation and self._loader_of(loader.pipe.validation)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder:
            if not (path := Path(folder, STATE_FILE)).exists():
                raise HeadraceError(f"{folder} has no {STATE_FILE}, so it is not whole. Resume from another.")
            self.loader.load_state_dict(json.loads(path.read_text()))
            self._use(self.loader)
        else:
            self.loader.load_state_dict(self.loader.state_dict() | {"step": 0})
        return super().train(resume_from_checkpoint, *args, **options)

    def get_train_dataloader(self) -> Any:
        return _ModelInputs(self.loader, self._model_inputs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # which `train` has moved to its place already

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is not None and eval_dataset is not self.eval_dataset:
            raise HeadraceError("Evaluation reads the pipeline's validation rows. Leave eval_dataset out.")
        if not self._validation:
            raise HeadraceError("Evaluation needs validation rows. Set data.val_fraction, val_filter or val_path.")
        return _ModelInputs(self._validation, self._keep_only_valid_results)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """In evaluation it is a mean over this rank's own labels, since padding gives the ranks unequal shares."""
        labels = inputs.get("labels")
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch if model.training else None)
        if not return_outputs and torch.is_tensor(labels) and labels.is_floating_point():
            return result * (labels != IGNORED).any()  # only cross-entropy ignores the batch of a rank with no real row
        return result

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        labels = inputs.get("labels")
        loss, *others = super().prediction_step(model, inputs, *args, **options)
        are_tokens = labels is not None and "input_ids" in inputs and labels.shape == inputs["input_ids"].shape
        if loss is not None and are_tokens and (count := int((labels != IGNORED).sum())):
            self._token_sums += torch.tensor([float(loss) * count, count])
        return loss, *others

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        """Where the labels are tokens, the loss is a mean over those, and not over rows."""
        self._token_sums.zero_()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **options)  # type: ignore[misc]
        total, count = self.accelerator.reduce(self._token_sums.to(self.args.device), "sum").tolist()
        if count and output.metrics:
            output.metrics[f"{metric_key_prefix}_loss"] = total / count
        return output

    def _model_inputs(self, batch: Tensors) -> Tensors:
        """Renames a batch's arrays to what the models take, and has their losses ignore rows that are not valid."""
        inputs = {_MODEL_INPUTS.get(name, name): value for name, value in batch.items()}
        valid = inputs.pop("valid")
        if "label" in batch:
            inputs["labels"] = batch["label"].masked_fill(~valid.view(-1, *[1] * (batch["label"].ndim - 1)), IGNORED)
        del inputs["row_id"]
        inputs.pop("source", None)
        if self.args.remove_unused_columns:
            self._set_signature_columns_if_needed()
            inputs = {name: value for name, value in inputs.items() if name in (self._signature_columns or ())}
        if "position_ids" in batch:
            inputs |= {"position_ids": batch["position_ids"], "use_cache": False}  # a cache switches packing off
        return inputs

    def _keep_only_valid_results(self, batch: Tensors) -> Tensors:
        """The evaluation loop gathers each batch's losses, logits and labels. This has it leave the padding out."""

        def gather(rows: torch.Tensor) -> torch.Tensor:
            """All ranks must send as many rows, so a short batch's are filled up with zeros."""
            filling = rows.new_zeros((self.args.per_device_eval_batch_size - len(rows), *rows.shape[1:]))
            return self.accelerator.gather(torch.cat([rows, filling]))

        valid = gather(batch["valid"].to(torch.uint8)).bool()

        def gather_valid(results: Any) -> Any:
            if isinstance(results, list | tuple):
                return type(results)(map(gather_valid, results))
            return gather(results)[valid]

        self.gather_function = gather_valid
        return self._model_inputs(batch)


class _ModelInputs:
    """A loader whose batches are passed through `prepare`."""

    def __init__(self, loader: Loader, prepare: Any) -> None:
        self._loader, self._prepare = loader, prepare
        self.dataset, self.set_epoch = loader.dataset, loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Tensors]:
        return map(self._prepare, self._loader)


class _SaveLoaderState(transformers.TrainerCallback):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Adds the state to the checkpoint that the trainer has just written."""
        if args.should_save:
            path = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}", STATE_FILE)
            self._loader.pipe.storage.write(str(path.absolute()), json.dumps(self._loader.state_dict()).encode())
