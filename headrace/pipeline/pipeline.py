"""The pipeline that a user holds: any batch on demand, or all of them through a loader or a feed."""

import copy
import logging
import operator
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa

from headrace import engine
from headrace.batching.bad_rows import BadRowLog
from headrace.batching.builder import BatchBuilder
from headrace.batching.split import Split
from headrace.config.pipeline_settings import PipelineSettings
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from headrace.lake.cache_size import bytes_for_two_windows
from headrace.lake.group_cache import GroupCache
from headrace.lake.index import Index
from headrace.lake.labels import Label
from headrace.lake.reader import Reader
from headrace.lake.storage import Storage
from headrace.order.access_order import AccessOrder, GroupKey
from headrace.order.tickets import StepRange, Ticket
from headrace.pipeline import state as saved_state
from headrace.pipeline.history import History, Period, newest_rows
from headrace.pipeline.recipe import as_begun, as_json, table_recipe
from headrace.pipeline.splits import build_splits
from headrace.samples.base import Batch, widened
from headrace.samples.rows import Part
from headrace.samples.tables import Tables, index_tables, still_valid

if TYPE_CHECKING:
    import torch

    from headrace.loader.loader import Loader

log = logging.getLogger("headrace")

_MIN_AUTO_CACHE_BYTES = 2**30


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Pipeline:
    """The batches of a table, as a function of the step. `headrace.load` returns one.

    `batch` builds any one batch in this process. `loader` builds them all in parallel on this machine, and `feed` and
    `dataset` on Ray. All give the same samples. Steps count from 0, across epochs.
    """

    settings: PipelineSettings
    storage: Storage
    split: Split  # the rows that this pipeline batches
    classes: list[Label]  # the label of each class number; empty for a task without classes
    epochs: int  # `train.epochs`, where `feed` and `dataset` end
    bad_row_log: BadRowLog  # the bad rows that `batch` has met, here or in the other split's pipeline
    validation: "Pipeline | None"  # the pipeline of the validation rows, if there are any and this is not it
    tables: Tables | None = None  # the source tables of both splits, which a saved state pins
    history: History | None = None  # of the training rows, under `data.refresh`
    first_step: int = 0  # of the period in that history which this pipeline reads

    def __repr__(self) -> str:
        return f"<Pipeline: {self.num_rows:,} {self.split.name} rows, {self.steps_per_epoch:,} steps an epoch>"

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the builder, whose cache and threads belong to this process."""
        return {name: value for name, value in vars(self).items() if name not in ("_builders", "_other_period")}

    @property
    def num_rows(self) -> int:
        """The number of rows in this split, after filters."""
        return self.split.plan.num_rows

    @property
    def num_samples(self) -> int:
        """The number of samples in an epoch: rows, or for a task that packs them, sequences."""
        return self.split.plan.num_samples

    @property
    def sources(self) -> list[str]:
        """The names of `data.sources`. A batch's `source` has an offset in this list for each sample."""
        return list(self.split.sources)

    @property
    def steps_per_epoch(self) -> int:
        return self.split.plan.steps_per_epoch

    @property
    def splits(self) -> list[Split]:
        """This pipeline's split, then the validation split if there is one."""
        return [self.split, self.validation.split] if self.validation else [self.split]

    def step_range(self, *, start_step: int = 0, stop_step: int | None = None, validate: bool = False) -> StepRange:
        """The steps from `start_step` to the end of `train.epochs`, or up to `stop_step` if that comes first.

        If `validate` is set and there are validation rows, a pass over them follows each epoch and the last step.
        """
        shift = self.split.plan.step_shift
        end = self.epochs * self.steps_per_epoch - shift
        return StepRange(
            start_step=start_step,
            stop_step=end if stop_step is None else min(end, stop_step),
            steps_per_epoch=self.steps_per_epoch,
            val_steps=self.validation.steps_per_epoch if validate and self.validation else 0,
            step_shift=shift,
        )

    def locate(self, row_id: int) -> tuple[str, int]:
        """The file that stores the row with this `row_id` from a batch, and the row's number in that file."""
        return self.split.index.locate(row_id)

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        """Builds one rank's batch of any step, in this process and without Ray.

        The batch is a dict of NumPy arrays for `loader.batch_size / world_size` samples: the task's arrays, the columns
        of `data.keep`, `row_id`, and `valid`, which is false for padding. Raises `HeadraceError` once more than
        `data.max_bad_rows` distinct bad rows have been met.
        """
        if (pipe := self.at_step(step)) is not self:
            return pipe.batch(step, rank, world_size)
        ((batch, bad_rows),) = self._builder().build(Ticket(0, int(step), 1, rank), world_size)
        self.bad_row_log.add(bad_rows)
        return widened(batch, self.split.narrow)

    def dataset(self, world_size: int = 1, start_step: int = 0, stop_step: int | None = None) -> Any:
        """A `ray.data.Dataset` with a row for each sample, for the same steps as `feed`.

        Starts a local Ray if none is running. `streaming_split(world_size)` gives each rank its own batches, in order.
        """
        return self.feed(world_size, start_step, stop_step).samples()

    def loader(
        self,
        device: "torch.device | str | int | None" = None,
        normalize: bool = True,
        workers: int | Literal["auto"] = "auto",
        rank: int | None = None,
        world_size: int | None = None,
        *,
        pad: bool = False,
    ) -> "Loader":
        """A loader to use in place of Torch's DataLoader. It needs no Ray.

        Its batches are dicts of tensors on `device`, by default the CPU. `image` is normalised float32 N×3×H×W, or with
        `normalize=False` uint8 N×H×W×3. `workers` is the number of threads or processes for this rank. `rank` and
        `world_size` come from `torch.distributed` or the launcher's environment unless they are given.

        A pass's last batch is short. With `pad=True` every batch has the same size, and `valid` marks its real rows.
        """
        from headrace.loader.loader import Loader  # imports Torch

        return Loader(
            self, device=device, normalize=normalize, workers=workers, rank=rank, world_size=world_size, pad=pad
        )

    def feed(
        self,
        world_size: int = 1,
        start_step: int = 0,
        stop_step: int | None = None,
        *,
        state: Mapping[str, Any] | None = None,
    ) -> engine.Feed:
        """Builds the batches in parallel, on the engine that `engine` names. Starts a local Ray if it needs one.

        Hand the result to your ranks, each of which iterates over `.batches(rank)`. It runs from `start_step` to the
        end of `train.epochs`, or up to `stop_step` if that comes first. Given the `state_dict()` of a feed or loader,
        it starts from that state's step instead, on the files that the state pins.
        """
        if self.history:
            raise HeadraceError("A feed cannot follow data.refresh. Use pipe.loader(), or `headrace train`.")
        if state is not None:
            if start_step:
                raise HeadraceError("Give a feed either start_step or state, which holds a step of its own.")
            return self.restored(state).feed(world_size, state["step"], stop_step)
        self.split.plan.rank_batch_size(world_size)  # refuses a wrong world size before the engine starts
        step_range = self.step_range(start_step=start_step, stop_step=stop_step)
        return engine.open_feed(self, step_range, world_size=world_size)

    def pins(self) -> dict[str, Any]:
        """What a saved state holds besides its step: the recipe, the classes, and the files and rows."""
        return copy.deepcopy(self._pins)

    @cached_property
    def _pins(self) -> dict[str, Any]:
        assert self.tables
        history = {"history": self.history.as_json()} if self.history else {}
        return saved_state.pins(self.split.name, self._recipe(self.settings), self.tables) | history

    def _recipe(self, settings: PipelineSettings) -> dict[str, Any]:
        return as_json(table_recipe(settings) | self.split.samples.recipe())

    def restored(self, state: Mapping[str, Any]) -> "Pipeline":
        """The pipeline on the files that a saved state pins: this one, unless the table has changed since.

        Raises `HeadraceError` if the recipe differs, or if a pinned file is missing or has been rewritten.
        """
        assert self.tables
        accept = isinstance(self.settings, RunSettings) and self.settings.run.accept_changed_code
        saved_state.check(state, self.split.name)
        settings = as_begun(self.settings, state["recipe"])
        pinned = saved_state.pinned_tables(state, self._recipe(settings), accept_changed_code=accept)
        if self.history:
            history = History.from_json(state["history"])
            return resumed_pipeline(settings, self.storage, pinned, history, epochs=self.epochs, step=state["step"])
        has_same_rows = [own.fingerprint() for own in pinned.indexes] == [
            own.fingerprint() for own in self.tables.indexes
        ]
        if has_same_rows and table_recipe(self.settings).items() <= table_recipe(settings).items():
            if any(own.data.version is not None for own in settings.each_table()):
                still_valid(pinned, settings, self.storage)  # which tells of rows deleted in later versions
            return self
        pipe = build_pipeline(settings, epochs=self.epochs, tables=still_valid(pinned, settings, self.storage))
        if not has_same_rows:
            changed = "rows and classes" if pipe.classes != self.classes else "rows"
            log.warning(
                f"The table's {changed} have changed since that state was saved, and the resumed batches keep to the "
                "old ones. So take `classes`, `validation`, `batch` and `locate` from loader.pipe, or "
                "pipe.restored(state)."
            )
        restored = pipe if self.split.training else pipe.validation
        assert restored
        return restored

    def at_step(self, step: int) -> "Pipeline":
        """The pipeline on the files that a step reads: this one, unless `data.refresh` has recorded others."""
        if not self.history or (first_step := self.history.of_step(step).first_step) == self.first_step:
            return self
        assert self.tables
        if first_step not in self._other_period:
            self._other_period.clear()
            self._other_period[first_step] = resumed_pipeline(
                self.settings, self.storage, self.tables, self.history, epochs=self.epochs, step=step
            )
        return self._other_period[first_step]

    def at_epoch(self, epoch: int, agree: Callable[[Callable[[], Index]], Index] = operator.call) -> "Pipeline":
        """As `at_step`, for an epoch's start. If its files have yet to be chosen, it takes the table's newest.

        Several ranks pass `agree`, which has one of them call its argument and gives all of them the result.
        """
        if not self.history:
            return self
        if epoch < self.history.settled_epochs:
            return self.at_step(self.history.of_epoch(epoch).first_step)
        assert self.tables
        latest = self.at_step(sys.maxsize)
        first_step = latest.step_range().first_step_of(epoch)
        rows = agree(partial(newest_rows, self.settings, self.storage, self.tables))
        return replace(latest, history=self.history.settled(epoch, first_step, rows)).at_step(first_step)

    @cached_property
    def _other_period(self) -> dict[int, "Pipeline"]:
        return {}

    @cached_property
    def _builders(self) -> dict[int, BatchBuilder]:
        return {}

    def _builder(self) -> BatchBuilder:
        """The builder behind `batch`. A forked child makes its own, since it lacks the threads of its parent's."""
        if os.getpid() not in self._builders:
            self._builders[os.getpid()] = self._new_builder()
        return self._builders[os.getpid()]

    def _new_builder(self) -> BatchBuilder:
        """A builder with a cache of row groups in this process, which reads only on demand."""
        reader, limit = Reader(self.split.index, self.storage), self.settings.cache.memory_bytes

        def load(key: GroupKey) -> tuple[pa.Table, int]:
            _, group = key
            table = reader.read_compact(group)
            return table, table.nbytes

        if limit == "auto":
            limit = max(_MIN_AUTO_CACHE_BYTES, bytes_for_two_windows([self.split.plan]))
        cache = GroupCache(
            AccessOrder([self.split.plan]), load, limit_bytes=limit, threads=self.storage.threads, read_ahead=0
        )

        def fetch(wanted: Mapping[GroupKey, np.ndarray], visit: int, only: str | None = None) -> list[Part]:
            return list(zip(cache.get(list(wanted), visit=visit), wanted.values(), strict=True))

        return BatchBuilder([self.split], fetch)


def build_pipeline(settings: PipelineSettings, *, epochs: int, tables: Tables | None = None) -> Pipeline:
    """Builds the training pipeline, with its validation pipeline if there is one.

    The tables are indexed unless `tables` is given, as on a resume. If a snapshot is enabled and missing, it is built.
    """
    storage = Storage(settings.storage, settings.cache)
    tables = tables or index_tables(settings, storage)
    settings, splits = build_splits(settings, storage, tables)
    classes = splits[0].samples.facts().get("classes", tables.classes)
    if settings.data.classes and not classes:
        raise HeadraceError(f"task={settings.task.name} reads no classes here, so data.classes has no effect.")
    pipeline = partial(
        Pipeline,
        settings=settings,
        storage=storage,
        classes=classes,
        epochs=epochs,
        bad_row_log=BadRowLog(settings.data.max_bad_rows),
        tables=replace(tables, indexed_tables=[]),
    )
    validation = pipeline(split=splits[1], validation=None) if len(splits) > 1 else None
    history = History((Period(0, 0, tables.indexes[0]),), 1) if settings.data.refresh else None
    return pipeline(split=splits[0], validation=validation, history=history)


def resumed_pipeline(
    settings: PipelineSettings, storage: Storage, tables: Tables, history: History, *, epochs: int, step: int
) -> Pipeline:
    """Builds the pipeline on the training rows that a history has for a step. `tables` has the rest."""
    period = history.of_step(step)
    tables = still_valid(
        replace(tables, indexes=[period.rows, *tables.indexes[1:]], indexed_tables=[]), settings, storage
    )
    pipe = build_pipeline(settings, epochs=epochs, tables=tables)
    plan = replace(pipe.split.plan, step_shift=period.first_epoch * pipe.steps_per_epoch - period.first_step)
    return replace(pipe, split=replace(pipe.split, plan=plan), history=history, first_step=period.first_step)
