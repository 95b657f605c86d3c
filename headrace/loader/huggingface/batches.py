"""What the Trainer iterates over in training and in evaluation, and how each batch's real rows are made to count.

The stock Trainer fills a last batch up with repeated rows. Here ranks may have unequal numbers of rows, or only a
stand-in. Nothing is assumed about a model's labels or a subclass's loss: each rank's loss is weighted as a whole.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import gather

from headrace.errors import HeadraceError
from headrace.loader.device import Tensors
from headrace.loader.huggingface.inputs import ModelInputs
from headrace.loader.huggingface.ranks import Ranks, RowList, Shares, replaced
from headrace.loader.loader import Loader
from headrace.samples.base import IGNORED


class _Batches:
    def __init__(self, loader: Loader, make_inputs: ModelInputs, ranks: Ranks) -> None:
        self._loader, self._make_inputs, self._ranks = loader, make_inputs, ranks
        self.dataset, self.set_epoch = loader.dataset, loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader)

    def _inputs_and_rows(self) -> Iterator[tuple[Tensors, int]]:
        torch.empty((), dtype=torch.int64).random_()  # as a DataLoader does, so that dropout goes on to draw alike
        return map(self._make_inputs, self._loader)


class TrainingBatches(_Batches):
    """Gives the inputs of the training steps. The Trainer takes a window of them ahead, for one optimiser step."""

    def __init__(self, loader: Loader, make_inputs: ModelInputs, ranks: Ranks) -> None:
        super().__init__(loader, make_inputs, ranks)
        self._rows_taken: list[int] = []
        self._window: deque[Shares] = deque()
        self.is_stand_in = False  # of the latest step

    def __iter__(self) -> Iterator[Tensors]:
        for inputs, rows in self._inputs_and_rows():
            self._rows_taken.append(rows)
            yield inputs

    def counting_window(self, trainer: Any) -> AbstractContextManager[None]:
        """For the time in which the Trainer takes a window, which ends with its counting the labels."""
        self._rows_taken.clear()
        return replaced(trainer, _get_num_items_in_batch=partial(self._count, trainer._get_num_items_in_batch, trainer))

    def _count(self, count: Callable[..., Any], trainer: Any, window: list[Tensors], device: torch.device) -> Any:
        """The Trainer's `num_items_in_batch`, for the real rows alone."""
        shares = self._ranks.shares(self._rows_taken)
        self._window = deque(shares)
        if all(batch.are_even for batch in shares):
            return count(window, device)
        pairs = zip(window, shares, strict=True)
        items = count([inputs if batch.own else _unlabelled(inputs) for inputs, batch in pairs], device)
        if items is not None and not trainer.args.average_tokens_across_devices:  # each rank takes a mean of its own
            totals = [sum(counts) for counts in zip(*(batch.counts for batch in shares), strict=True)]
            items = items / (Shares(totals, self._ranks.rank).weight or 1)
        return items

    def step(self, step: Callable[..., Any], model: Any, inputs: Tensors, num_items_in_batch: Any = None) -> Any:
        """Runs the Trainer's `training_step`, with this rank's loss weighted by its share of the real rows.

        That is right for a mean over rows. A sum that is divided by `num_items_in_batch` is right without it. There is
        no telling which a loss is, so that number is weighted too, and for such a sum the two weights cancel.
        """
        shares = self._window.popleft() if self._window else Shares([1], 0)
        self.is_stand_in = not shares.own
        if shares.are_even:
            return step(model, inputs, num_items_in_batch)
        accelerator, weight = self._ranks.accelerator, shares.weight
        if num_items_in_batch is not None:
            num_items_in_batch = num_items_in_batch * weight if weight else num_items_in_batch + 1
        backward = accelerator.backward
        weighted = replaced(accelerator, backward=lambda loss, **options: backward(loss * weight, **options))
        with weighted, self._ranks.gathering_real_rows(shares):
            loss = step(model, inputs, num_items_in_batch)
        return loss * weight if weight else torch.zeros_like(loss)


def _unlabelled(inputs: Tensors) -> Tensors:
    names = [name for name in ("labels", "shift_labels") if torch.is_tensor(inputs.get(name))]
    return {**inputs, **{name: torch.full(inputs[name].shape, IGNORED, device=inputs[name].device) for name in names}}


class EvaluationBatches(_Batches, DataLoaderStateMixin):
    """Gives the inputs of an evaluation. While the loop works on one, the Trainer gathers only its real rows."""

    def __init__(self, loader: Loader, make_inputs: ModelInputs, ranks: Ranks, trainer: Any) -> None:
        super().__init__(loader, make_inputs, ranks)
        self._trainer, self.gradient_state = trainer, ranks.accelerator.gradient_state
        self.is_packed = loader.pipe.split.samples.packs_rows
        self._awaits_loss = False
        self._token_loss_sum, self._tokens = 0.0, 0

    @property
    def token_loss(self) -> float | None:
        """The mean over all labelled tokens of the latest pass, if its sequences are packed."""
        return self._token_loss_sum / self._tokens if self._tokens else None

    def __iter__(self) -> Iterator[Tensors]:
        self._token_loss_sum, self._tokens = 0.0, 0
        self.begin()
        try:
            for (inputs, rows, tokens), following in pairwise(chain(self._with_real_rows(), [None])):  # type: ignore[misc]
                self.end_of_dataloader = following is None  # which `batch_eval_metrics` reads
                with self._evaluating(rows, tokens):
                    yield inputs
        finally:
            self.end()

    def _with_real_rows(self) -> Iterator[tuple[Tensors, Shares, Shares]]:
        for inputs, own_rows in self._inputs_and_rows():
            has_tokens = own_rows and self.is_packed and torch.is_tensor(inputs.get("labels"))
            own_tokens = int((inputs["labels"] != IGNORED).sum()) if has_tokens else 0
            rows, tokens = self._ranks.shares([own_rows, own_tokens])
            if any(rows.counts):
                yield inputs, rows, tokens

    def _evaluating(self, rows: Shares, tokens: Shares) -> AbstractContextManager[Any]:
        trainer, accelerator, stack = self._trainer, self._ranks.accelerator, ExitStack()
        methods = {
            "prediction_step": partial(self._step, trainer.prediction_step, rows),
            "gather_function": partial(self._gather, rows, tokens),
        }
        stack.enter_context(replaced(trainer, **methods))
        stack.enter_context(replaced(accelerator, pad_across_processes=partial(_pad, accelerator.pad_across_processes)))
        stack.enter_context(self._ranks.gathering_real_rows(rows))
        return stack

    def _step(self, step: Callable[..., Any], rows: Shares, *args: Any, **options: Any) -> tuple[Any, Any, Any]:
        """Runs the Trainer's `prediction_step`, without letting it multiply the loss by the number of ranks.

        It does that for any model that takes `**kwargs`, even if the model ignores `num_items_in_batch`.
        """
        trainer = self._trainer
        pools = trainer.args.average_tokens_across_devices and not self.is_packed and self._ranks.size > 1
        count = partial(self._count, trainer._get_num_items_in_batch, rows if pools else None)
        unscaled = replaced(trainer.args, average_tokens_across_devices=False)
        with unscaled, replaced(trainer, _get_num_items_in_batch=count):
            loss, logits, labels = step(*args, **options)
        if logits is not None and trainer.get_cp_size() > 1:
            raise HeadraceError(
                "Under context parallelism a rank has the predictions for only a part of each sequence. Set "
                "prediction_loss_only=True, and predict from the saved model."
            )
        self._awaits_loss = loss is not None
        return loss, logits, tuple(map(_marked, labels)) if isinstance(labels, tuple) else _marked(labels)

    def _count(self, count: Callable[..., Any], rows: Shares | None, *args: Any) -> Any:
        """This rank's `num_items_in_batch`. Given `rows`, it is the rank's share of all the ranks' items."""
        if (items := count(*args)) is None:
            return None
        items = items * self._trainer.get_tp_size()  # the Trainer divides by it, as if it had added the ranks' up
        if rows:
            total = self._ranks.gather(items, shares=rows, once=True).sum()
            items = total * rows.own / sum(rows.counts) if rows.own else items
        return items

    def _gather(self, rows: Shares, tokens: Shares, value: Any) -> Any:
        """After a step the loop first gathers the loss, repeated for a full batch. It gets one for each real row."""
        if not self._awaits_loss:
            return self._ranks.gather(value, shares=rows, once=True)
        self._awaits_loss = False
        losses = gather(value.flatten()[:1]).view(self._ranks.size, -1).mean(1)
        if any(tokens.counts):
            pairs = zip(losses.tolist(), tokens.counts, strict=True)
            self._token_loss_sum += sum(loss * count for loss, count in pairs if count)
            self._tokens += sum(tokens.counts)
        return losses.repeat_interleave(torch.tensor(rows.counts, device=losses.device))


def _marked(labels: Any) -> Any:
    return RowList(labels) if isinstance(labels, list) else labels


def _pad(pad: Callable[..., Any], value: Any, *args: Any, **options: Any) -> Any:
    """Padding is an exchange for each tensor, so ranks whose lists differ in length would wait for each other."""
    if isinstance(value, tuple) and any(isinstance(item, RowList) for item in value):
        return tuple(_pad(pad, item, *args, **options) for item in value)
    return value if isinstance(value, RowList) else pad(value, *args, **options)
