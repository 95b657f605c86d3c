"""The pipeline that a user holds: any batch on demand, or all of them through a loader or a feed."""

import copy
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
from headrace.batching.engine import Feed
from headrace.batching.split import Split
from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import HeadraceError, suggest
from headrace.lake.labels import Label
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order.memo import recent
from headrace.order.tickets import StepRange, Ticket
from headrace.pipeline import feeds, lookup, openings
from headrace.pipeline.openings import Opening
from headrace.pipeline.phase import Phase
from headrace.pipeline.recipe import fingerprints, whole_recipe
from headrace.pipeline.refresh import next_phase
from headrace.pipeline.resume import Refusal
from headrace.pipeline.splits import build_splits
from headrace.pipeline.steering import Given, Resume, steered
from headrace.pipeline.step_rows import StepRows
from headrace.pipeline.timeline import Timeline
from headrace.samples.base import Batch, widened
from headrace.tables.indexed import Tables, newest
from headrace.text.sharing import loading_once

if TYPE_CHECKING:
    import torch

    from headrace.loader.loader import Loader

# Several ranks give one of these, which has one of them call its argument and gives all of them the result.
Agree = Callable[[Callable[[], Phase | None]], Phase | None]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Pipeline:
    """The batches of a table, as a function of the step. `headrace.load` returns one.

    `batch` builds any one batch in this process. `loader` builds them all in parallel on this machine, and `feed` and
    `dataset` on Ray. All give the same samples. Steps count from 0, across epochs.
    """

    settings: PipelineSettings  # with the values that are in force in its phase
    storage: Storage
    split: Split  # the rows that this pipeline batches
    classes: list[Label]  # the label of each class number; empty for a task without classes
    epochs: int  # `train.epochs`, where `feed` and `dataset` end
    bad_row_log: BadRowLog  # the bad rows that `batch` has met, here or in the other split's pipeline
    validation: "Pipeline | None"  # the pipeline of the validation rows, if there are any and this is not it
    timeline: Timeline
    phase: Phase  # of the timeline. Each has a pipeline of its own, to which this one passes on the other steps
    tables: Tables  # the source tables of both splits, in that phase
    given: Given
    lacking: tuple[str, ...] = ()  # the entries of a past phase's recipe for which the user's code is no longer given

    def __repr__(self) -> str:
        return f"<Pipeline: {self.num_rows:,} {self.split.name} rows, {self.steps_per_epoch:,} steps an epoch>"

    @cached_property
    def num_rows(self) -> int:
        """The number of rows in this split, after filters."""
        tables = newest(self.split.index, self.settings.data).tables
        return sum(table.num_rows - len(table.left_out.at(self.phase.first_step)) for table in tables)

    @property
    def num_samples(self) -> int:
        """The number of samples in an epoch: rows, or for a task that packs them, sequences."""
        if not (self.split.training and self.phase.is_rest):
            return self.split.batcher.num_samples
        earlier = self.phase.samples_before - self.timeline.samples_before(self.first_step_of(self.phase.first_epoch))
        return earlier + self.split.batcher.num_samples

    @property
    def sources(self) -> list[str]:
        """The names of `data.sources`. A batch's `source` has an offset in this list for each sample."""
        return list(self.split.sources)

    @property
    def steps_per_epoch(self) -> int:
        """The steps of the epoch in which its phase begins, counting those before and after any change."""
        return self.steps_in(self.phase.first_epoch)

    def steps_in(self, epoch: int) -> int:
        return self.first_step_of(epoch + 1) - self.first_step_of(epoch)

    def epoch_of(self, step: int) -> int:
        return self._measured.epoch_of(step) if self.split.training else self.split.batcher.place_of(step)[0]

    def first_step_of(self, epoch: int) -> int:
        """Under `data.refresh`, the epochs whose files have yet to be chosen are taken to get no new ones."""
        return (
            self._measured.first_step_of(epoch) if self.split.training else epoch * self.split.batcher.steps_per_epoch
        )

    @cached_property
    def _measured(self) -> Timeline:
        """A state of an earlier release does not say how long the epochs of its last phase are."""
        return self.timeline if self.timeline.phases[-1].epoch_steps else self.at_step(sys.maxsize).timeline

    @property
    def refreshes(self) -> bool:
        """Whether its rows may change from one epoch to the next, under `data.refresh`."""
        return self.settings.data.refresh and self.split.training

    @property
    def splits(self) -> list[Split]:
        """This pipeline's split, then the validation split if there is one."""
        return [self.split, self.validation.split] if self.validation else [self.split]

    def step_range(self, *, start_step: int = 0, stop_step: int | None = None, validate: bool = False) -> StepRange:
        """The steps from `start_step` to the end of `train.epochs` or of its phase, or up to an earlier `stop_step`.

        If `validate` is set and there are validation rows, a pass over them follows each epoch and the last step.
        """
        epoch, steps = self.split.batcher.first_epoch, self.split.batcher.steps_per_epoch
        first, end = self.split.batcher.first_step, min(self.first_step_of(self.epochs), self.end_of_phase)
        if self.split.training and self.phase.is_rest:
            first, steps = self.first_step_of(epoch), self.steps_per_epoch
        return StepRange(
            start_step=start_step,
            stop_step=end if stop_step is None else min(end, stop_step),
            steps_per_epoch=steps,
            val_steps=self.validation.steps_per_epoch if validate and self.validation else 0,
            step_shift=epoch * steps - first,
        )

    @property
    def end_of_phase(self) -> int:
        """The step at which the next phase begins, or `sys.maxsize`."""
        return (self.split.training and self.timeline.next_change(self.phase.first_step)) or sys.maxsize

    def check_world_size(self, world_size: int) -> None:
        """Raises unless every batch from its phase on divides among so many ranks."""
        later = [phase.batch_size for phase in self.timeline.phases if phase.first_step >= self.end_of_phase]
        for size in {self.split.batcher.batch_size, *filter(None, [] if self.settings.buckets.batch_size else later)}:
            replace(self.split.batcher, batch_size=size).rank_batch_size(world_size)

    def check_code(self) -> None:
        """Raises if its phase had code of the user's that has been replaced since, without which it has no batches."""
        if self.lacking:
            raise HeadraceError(
                f"The steps from {self.phase.first_step:,} on were built with another {', '.join(self.lacking)}, which "
                "a state cannot hold. To see them again, load a pipeline with that, and call its restored(state, "
                "accept_changes=True). pipe.rows(step) needs no code."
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
        self.check_code()
        ((batch, bad_rows),) = self._builder(os.getpid()).build(Ticket(0, int(step), 1, rank), world_size)
        self.bad_row_log.add(bad_rows)
        return widened(batch, self.split.narrow)

    def dataset(self, world_size: int = 1, start_step: int = 0, stop_step: int | None = None) -> Any:
        """A `ray.data.Dataset` with a row for each sample, for the same steps as `feed`.

        Starts a local Ray if none is running. `streaming_split(world_size)` gives each rank its own batches, in order.
        """
        if self.settings.buckets.batch_size or self.settings.buckets.image_size:
            raise HeadraceError(
                "A dataset's rows have one shape and one batch size, unlike these buckets. Use pipe.feed."
            )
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
        accept_changes: bool = False,
    ) -> "Loader":
        """A loader to use in place of Torch's DataLoader. It needs no Ray.

        Its batches are dicts of tensors on `device`, by default the CPU. `image` is normalised float32 N×3×H×W, or with
        `normalize=False` uint8 N×H×W×3. `workers` is the number of threads or processes for this rank. `rank` and
        `world_size` come from `torch.distributed` or the launcher's environment unless they are given.

        A pass's last batch is short. With `pad=True` every batch has the same size, and `valid` marks its real rows.
        With `as_tuple=("image", "label")`, a batch is a tuple of those entries. `accept_changes` applies to every
        state that is loaded, as by a framework; see `restored`.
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
            accept_changes=accept_changes,
        )

    def feed(
        self,
        world_size: int = 1,
        start_step: int = 0,
        stop_step: int | None = None,
        *,
        state: Mapping[str, Any] | None = None,
        accept_changes: bool = False,
    ) -> Feed:
        """Builds the batches in parallel, on the engine that `engine` names. Starts a local Ray if it needs one.

        Hand the result to your ranks, each of which iterates over `.batches(rank)`. It runs from `start_step` to the
        end of `train.epochs`, or up to `stop_step` if that comes first. Given the `state_dict()` of a feed or loader,
        it starts from that state's step instead, on the files that the state pins; see `restored`.
        """
        if state is not None:
            if start_step:
                raise HeadraceError("Give a feed either start_step or state, which holds a step of its own.")
            return self.restored(state, accept_changes=accept_changes).feed(world_size, state["step"], stop_step)
        if accept_changes:
            raise HeadraceError("accept_changes=True has no effect on a feed that is given no state.")
        return feeds.open_feed(self, world_size, start_step, stop_step)

    def pins(self) -> dict[str, Any]:
        """What a saved state holds besides its step: the recipe, the classes, and the files and rows."""
        return copy.deepcopy(self._pins)

    @cached_property
    def _pins(self) -> dict[str, Any]:
        return self.timeline.as_state(self.split.name)

    @loading_once()
    def restored(self, state: Mapping[str, Any], *, accept_changes: bool = False) -> "Pipeline":
        """The pipeline that goes on from a saved state, on the files that it pins. It gives the earlier steps too.

        Rows that a Delta or Iceberg table has deleted since are left out from the state's step on. With
        `accept_changes`, this pipeline's batch size, transforms, sources and so on apply from there too.

        Raises `HeadraceError` if the recipe differs otherwise, or if a pinned file is missing or has been rewritten.
        """
        if not (opening := openings.restored(self, state, accept_changes=accept_changes)):
            return self
        pipe = _pipeline(opening, self.epochs)
        restored = pipe if self.split.training else pipe.validation
        assert restored
        return restored

    def at_step(self, step: int) -> "Pipeline":
        """The pipeline of a step's phase: this one, unless a change or `data.refresh` has recorded another."""
        if not self.split.training or (phase := self.timeline.phase_at(step)) is self.phase:
            return self
        return self._phase_from(phase.first_step)

    def at_epoch(self, epoch: int, agree: Agree = operator.call) -> "Pipeline":
        """As `ready_for`, for an epoch's start."""
        return self.ready_for(self.first_step_of(epoch), agree)

    def ready_for(self, step: int, agree: Agree = operator.call) -> "Pipeline":
        """As `at_step`. If the files of the step's epoch have yet to be chosen, it takes the table's newest."""
        if not self.refreshes or (epoch := self.epoch_of(step)) < self.timeline.settled_epochs:
            return self.at_step(step)
        own = self.at_step(first := self.first_step_of(epoch))
        phase = agree(lambda: next_phase(own.settings, own.storage, own.tables, own.split.order, epoch, first))
        if not phase:
            return replace(own, timeline=replace(own.timeline, settled_epochs=epoch + 1)).at_step(step)
        with loading_once():
            return _pipeline(openings.refreshed(own, phase), self.epochs).at_step(step)

    def last_known_step(self, step: int) -> int:
        """The last step that is sure to lie in the same phase as this one."""
        end = self.split.training and self.timeline.next_change(step)
        last = end - 1 if end else sys.maxsize
        return min(last, self.first_step_of(self.epoch_of(step) + 1) - 1) if self.refreshes else last

    @recent(2)
    @loading_once()
    def _phase_from(self, step: int) -> "Pipeline":
        phase = self.timeline.phase_at(step)
        checked = self.tables if phase.rows is self.phase.rows else None
        return _pipeline(openings.of_phase(self.given, self.timeline, phase, checked), self.epochs)

    @recent(1)
    def _step_rows(self, pid: int) -> StepRows:
        return StepRows(self.split, self.storage)

    @recent(1)
    def _builder(self, pid: int) -> BatchBuilder:
        """The builder behind `batch`. A forked child makes its own, since it lacks the threads of its parent's."""
        return builder_on_demand(self.split, Source(self.split.index, self.storage), self.settings.cache.memory_bytes)


@loading_once()
def build_pipeline(settings: PipelineSettings, *, epochs: int, tables: Tables | None = None) -> Pipeline:
    """Builds a new training pipeline, with its validation pipeline if there is one.

    The tables are indexed unless `tables` is given. If a snapshot is enabled and missing, it is built.
    """
    return _pipeline(openings.new(settings, tables), epochs)


@loading_once()
def resume_pipeline(settings: PipelineSettings, timeline: Timeline, phase: Phase, *, epochs: int) -> Pipeline:
    """Builds the training pipeline of one phase, only to look at it. Raises if a file that it reads has changed."""
    return _pipeline(openings.as_saved(settings, timeline, phase), epochs)


@loading_once()
def resume_at(
    saved: Timeline,
    settings: PipelineSettings,
    step: int,
    *,
    epochs: int,
    refusal: Refusal,
    accept_changes: bool = False,
    also: Mapping[str, Any] = {},
) -> Pipeline:
    """Builds the training pipeline that goes on from a step of a timeline, as `Pipeline.restored` does from a state.

    `also` has further entries to compare with the saved recipe, which can never change.
    """
    wish = Resume(saved=saved, step=step, refusal=refusal, accept_changes=accept_changes, also=also, code={})
    timeline, opened, given = steered(wish, settings)
    return _pipeline(Opening(given, opened, timeline, timeline.phase_at(step), given.settings), epochs)


def _pipeline(opening: Opening, epochs: int) -> Pipeline:
    given, opened, timeline, phase, settings, lacking = opening
    settings, tables = settings.at(phase.first_step), replace(opened.tables, indexed_tables=[])
    splits = build_splits(settings, opened, phase)
    classes = splits[0].samples.facts().get("classes", tables.classes)
    if settings.data.classes and not classes:
        raise HeadraceError(f"task={settings.task.name} reads no classes here, so data.classes has no effect.")
    pipe, bad_row_log, timeline = (
        None,
        BadRowLog(settings.data.max_bad_rows),
        timeline.measured(phase, splits[0].batcher),
    )
    for split in reversed(splits):
        own = timeline
        if not (split.training or timeline.is_steered):
            own = replace(own, recipe=whole_recipe(settings, split.samples.recipe()) | fingerprints(given.recipe))
        pipe = Pipeline(
            settings=settings,
            storage=opened.storage,
            split=split,
            classes=classes,
            epochs=epochs,
            bad_row_log=bad_row_log,
            validation=pipe,
            timeline=own,
            phase=timeline.phase_at(phase.first_step),
            tables=tables,
            given=given,
            lacking=lacking,
        )
    assert pipe
    return pipe
