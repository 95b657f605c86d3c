"""The pipeline that a user holds: any batch on demand, or all of them through a loader or a feed."""

import copy
import logging
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from headrace.batching.bad_rows import BadRowLog
from headrace.batching.builder import BatchBuilder, builder_on_demand
from headrace.batching.cursor import Cursor
from headrace.batching.engine import Feed
from headrace.batching.split import Split
from headrace.config.pipeline_settings import PipelineSettings
from headrace.engine import make_engine
from headrace.errors import HeadraceError, suggest
from headrace.lake.labels import Label
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order.memo import recent
from headrace.order.tickets import StepRange, Ticket
from headrace.pipeline import lookup
from headrace.pipeline.indexing import index_tables
from headrace.pipeline.recipe import fingerprints, recorded, table_recipe
from headrace.pipeline.refresh import next_phase
from headrace.pipeline.resume import Refusal, accepted
from headrace.pipeline.splits import build_splits
from headrace.pipeline.step_rows import StepRows
from headrace.pipeline.timeline import Phase, Timeline
from headrace.samples.base import Batch, widened
from headrace.tables.field_classes import with_field_classes
from headrace.tables.indexed import Tables, newest, still_valid

if TYPE_CHECKING:
    import torch

    from headrace.loader.loader import Loader

log = logging.getLogger("headrace")

# Several ranks give one of these, which has one of them call its argument and gives all of them the result.
Agree = Callable[[Callable[[], Phase | None]], Phase | None]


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
    timeline: Timeline
    tables: Tables  # the source tables of both splits, in the phase of the timeline that this pipeline reads

    def __repr__(self) -> str:
        return f"<Pipeline: {self.num_rows:,} {self.split.name} rows, {self.steps_per_epoch:,} steps an epoch>"

    @cached_property
    def num_rows(self) -> int:
        """The number of rows in this split, after filters."""
        return newest(self.split.index, self.settings.data).num_rows

    @property
    def num_samples(self) -> int:
        """The number of samples in an epoch: rows, or for a task that packs them, sequences."""
        return self.split.order.num_samples

    @property
    def sources(self) -> list[str]:
        """The names of `data.sources`. A batch's `source` has an offset in this list for each sample."""
        return list(self.split.sources)

    @property
    def steps_per_epoch(self) -> int:
        return self.split.batcher.steps_per_epoch

    @property
    def refreshes(self) -> bool:
        """Whether its rows may change from one epoch to the next, under `data.refresh`."""
        return self.settings.data.refresh and self.split.training

    @property
    def splits(self) -> list[Split]:
        """This pipeline's split, then the validation split if there is one."""
        return [self.split, self.validation.split] if self.validation else [self.split]

    def step_range(self, *, start_step: int = 0, stop_step: int | None = None, validate: bool = False) -> StepRange:
        """The steps from `start_step` to the end of `train.epochs`, or up to `stop_step` if that comes first.

        If `validate` is set and there are validation rows, a pass over them follows each epoch and the last step.
        """
        shift = self.split.batcher.step_shift
        end = self.epochs * self.steps_per_epoch - shift
        return StepRange(
            start_step=start_step,
            stop_step=end if stop_step is None else min(end, stop_step),
            steps_per_epoch=self.steps_per_epoch,
            val_steps=self.validation.steps_per_epoch if validate and self.validation else 0,
            step_shift=shift,
        )

    def classes_of(self, field: str) -> list[Label]:
        """The label of each class number of one field. `classes` has those of `label`, or else of the first."""
        samples = self.split.samples
        if field not in (names := [name for name, own in samples.fields.items() if own.has_classes]):
            raise HeadraceError(f"There is no field {field} with classes. {suggest(field, names) if names else ''}")
        return samples.facts().get("field_classes", {}).get(field, self.classes)

    def locate(self, row_id: int) -> tuple[str, int]:
        """The file that stores the row with this `row_id` from a batch, and the row's number in that file."""
        return self.split.index.locate(row_id)

    def rows(self, step: int) -> np.ndarray:
        """The id of every row in a step's global batch, in its order. Packed sequences give all their rows, once each.

        Like a batch's `row_id`, they are for `at_step(step).locate`.
        """
        return lookup.rows(self, step)

    def steps_of(self, row_id: int, epoch: int = 0) -> list[int]:
        """The steps of an epoch that draw a row, or any of its tokens. It looks only at the row's own windows."""
        return lookup.steps_of(self, row_id, epoch)

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        """Builds one rank's batch of any step, in this process and without Ray.

        The batch is a dict of NumPy arrays for `loader.batch_size / world_size` samples: the task's arrays, the columns
        of `data.keep`, `row_id`, and `valid`, which is false for padding. Raises `HeadraceError` once more than
        `data.max_bad_rows` distinct bad rows have been met.
        """
        if (pipe := self.at_step(step)) is not self:
            return pipe.batch(step, rank, world_size)
        ((batch, bad_rows),) = self._builder(os.getpid()).build(Ticket(0, int(step), 1, rank), world_size)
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
        as_tuple: Sequence[str] | None = None,
    ) -> "Loader":
        """A loader to use in place of Torch's DataLoader. It needs no Ray.

        Its batches are dicts of tensors on `device`, by default the CPU. `image` is normalised float32 N×3×H×W, or with
        `normalize=False` uint8 N×H×W×3. `workers` is the number of threads or processes for this rank. `rank` and
        `world_size` come from `torch.distributed` or the launcher's environment unless they are given.

        A pass's last batch is short. With `pad=True` every batch has the same size, and `valid` marks its real rows.
        With `as_tuple=("image", "label")`, a batch is a tuple of those entries.
        """
        from headrace.loader.loader import Loader  # imports Torch

        return Loader(
            self,
            device=device,
            normalize=normalize,
            workers=workers,
            rank=rank,
            world_size=world_size,
            pad=pad,
            as_tuple=as_tuple,
        )

    def feed(
        self,
        world_size: int = 1,
        start_step: int = 0,
        stop_step: int | None = None,
        *,
        state: Mapping[str, Any] | None = None,
    ) -> Feed:
        """Builds the batches in parallel, on the engine that `engine` names. Starts a local Ray if it needs one.

        Hand the result to your ranks, each of which iterates over `.batches(rank)`. It runs from `start_step` to the
        end of `train.epochs`, or up to `stop_step` if that comes first. Given the `state_dict()` of a feed or loader,
        it starts from that state's step instead, on the files that the state pins.
        """
        if state is not None:
            if start_step:
                raise HeadraceError("Give a feed either start_step or state, which holds a step of its own.")
            return self.restored(state).feed(world_size, state["step"], stop_step)
        pipe = self.ready_for(start_step)
        pipe.split.batcher.rank_batch_size(world_size)  # refuses a wrong world size before the engine starts
        step_range = pipe.step_range(start_step=start_step, stop_step=stop_step)
        if step_range.stop_step > (end := pipe.last_known_step(start_step) + 1):
            raise HeadraceError(
                f"A feed's steps are fixed when it opens, but under data.refresh those from {end} on depend on files "
                "that are chosen later. Open a feed for each epoch, on pipe.at_epoch(epoch) and with a stop_step, or "
                "use pipe.loader()."
            )
        bad_row_log, cursor = BadRowLog(self.settings.data.max_bad_rows), Cursor(pipe.pins(), start_step)
        engine = make_engine(self.settings, self.storage)
        return engine.open_feed(pipe.splits, step_range, world_size=world_size, bad_row_log=bad_row_log, cursor=cursor)

    def pins(self) -> dict[str, Any]:
        """What a saved state holds besides its step: the recipe, the classes, and the files and rows."""
        return copy.deepcopy(self._pins)

    @cached_property
    def _pins(self) -> dict[str, Any]:
        return self.timeline.as_state(self.split.name)

    def restored(self, state: Mapping[str, Any]) -> "Pipeline":
        """The pipeline on the files that a saved state pins: this one, unless the table has changed since.

        Raises `HeadraceError` if the recipe differs, or if a pinned file is missing or has been rewritten.
        """
        saved = Timeline.of_state(state, self.split.name)
        # Calls may have changed what the user's code refers to, so its fingerprints are those from the start.
        code = fingerprints(self.timeline.recipe)

        def recipe_of(settings: PipelineSettings) -> dict[str, Any]:
            now = recorded(table_recipe(settings) | self.split.samples.recipe(), saved.recipe)
            return now if state["version"] == 1 else now | code

        settings = accepted(saved, self.settings, recipe_of, Refusal("Cannot resume from that state", "start afresh"))
        phase = saved.phase_at(state["step"]) if self.split.training else saved.phases[-1]
        pinned = saved.tables(phase)
        has_same_rows = pinned.fingerprints() == self.tables.fingerprints()
        has_same_choices = table_recipe(self.settings).items() <= table_recipe(settings).items()  # for each `auto`
        if has_same_rows and has_same_choices and not self.refreshes:
            if any(own.data.version is not None for own in settings.each_table()):
                still_valid(pinned, settings, self.storage)  # which tells of rows deleted in later versions
            return self
        pipe = resume_pipeline(settings, saved, phase, epochs=self.epochs, code=code)
        if not has_same_rows and not self.refreshes:
            has_same_classes = (pipe.classes, saved.field_classes) == (self.classes, self.timeline.field_classes)
            changed = "rows" if has_same_classes else "rows and classes"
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
        if not self.refreshes or (phase := self.timeline.phase_at(step)).first_step == self.split.batcher.first_step:
            return self
        return self._phase_from(phase.first_step)

    def at_epoch(self, epoch: int, agree: Agree = operator.call) -> "Pipeline":
        """As `at_step`, for an epoch's start. If its files have yet to be chosen, it takes the table's newest."""
        if not self.refreshes or epoch < self.timeline.settled_epochs:
            return self.at_step(self.timeline.phase_of(epoch).first_step)
        latest = self.at_step(sys.maxsize)
        step = latest.step_range().first_step_of(epoch)
        phase = agree(lambda: next_phase(self.settings, self.storage, latest.tables, latest.split.order, epoch, step))
        return replace(latest, timeline=self.timeline.settled(epoch, phase)).at_step(step)

    def ready_for(self, step: int) -> "Pipeline":
        """As `at_step`, but it chooses the files of the step's epoch if that has yet to be done."""
        pipe = self.at_step(step)
        return pipe.at_epoch(pipe.split.batcher.place_of(step)[0])

    def last_known_step(self, step: int) -> int:
        """The last step that is sure to read the same files as this one."""
        steps = self.step_range()
        return steps.first_step_of(steps.epoch_of(step) + 1) - 1 if self.refreshes else sys.maxsize

    @recent(1)
    def _phase_from(self, step: int) -> "Pipeline":
        timeline, code = self.timeline, fingerprints(self.timeline.recipe)
        return resume_pipeline(self.settings, timeline, timeline.phase_at(step), epochs=self.epochs, code=code)

    @recent(1)
    def _step_rows(self, pid: int) -> StepRows:
        return StepRows(self.split, self.storage)

    @recent(1)
    def _builder(self, pid: int) -> BatchBuilder:
        """The builder behind `batch`. A forked child makes its own, since it lacks the threads of its parent's."""
        return builder_on_demand(self.split, Source(self.split.index, self.storage), self.settings.cache.memory_bytes)


def build_pipeline(settings: PipelineSettings, *, epochs: int, tables: Tables | None = None) -> Pipeline:
    """Builds a new training pipeline, with its validation pipeline if there is one.

    The tables are indexed unless `tables` is given. If a snapshot is enabled and missing, it is built.
    """
    storage = Storage(settings.storage, settings.cache)
    tables = with_field_classes(settings, storage, tables or index_tables(settings, storage))
    timeline = Timeline.of({}, tables)
    return _pipeline(settings, storage, tables, timeline, timeline.phases[0], epochs)


def resume_pipeline(
    settings: PipelineSettings, timeline: Timeline, phase: Phase, *, epochs: int, code: dict[str, Any] | None = None
) -> Pipeline:
    """Builds the training pipeline for one phase of a timeline. Raises if a file that it reads has changed.

    `code` has the fingerprints of the user's code, if this process has taken them already.
    """
    storage = Storage(settings.storage, settings.cache)
    tables = still_valid(timeline.tables(phase), settings, storage)
    return _pipeline(settings, storage, tables, replace(timeline, recipe=code or {}), phase, epochs)


def _pipeline(
    settings: PipelineSettings, storage: Storage, tables: Tables, timeline: Timeline, phase: Phase, epochs: int
) -> Pipeline:
    """The timeline's recipe is filled in here. It has only the entries that are not to be worked out again."""
    settings, splits = build_splits(settings, storage, tables, phase)
    classes = splits[0].samples.facts().get("classes", tables.classes)
    if settings.data.classes and not classes:
        raise HeadraceError(f"task={settings.task.name} reads no classes here, so data.classes has no effect.")
    pipe, shared, bad_row_log = None, table_recipe(settings), BadRowLog(settings.data.max_bad_rows)
    for split in reversed(splits):
        pipe = Pipeline(
            settings=settings,
            storage=storage,
            split=split,
            classes=classes,
            epochs=epochs,
            bad_row_log=bad_row_log,
            validation=pipe,
            timeline=replace(timeline, recipe=recorded(shared | split.samples.recipe()) | timeline.recipe),
            tables=replace(tables, indexed_tables=[]),
        )
    assert pipe
    return pipe
