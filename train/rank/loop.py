"""The training loop of one rank. It takes any iterable of batches and knows nothing of Ray."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice

import torch

from headrace.loader.ahead import converted
from headrace.loader.device import Tensors, to_device
from headrace.order.tickets import TRAINING
from headrace.samples.base import Batch
from train.events import OnEvent, Progress, Stopped, StopRequested
from train.rank.job import Job
from train.rank.learner import Learner, build_learner
from train.rank.losses import PendingLosses, StepLoss, check_finite
from train.rank.memory import explaining_memory
from train.rank.recorder import Recorder
from train.rank.weights import check_nothing_is_left_random
from train.state.checkpoints import Checkpoints, read_model_file
from train.state.resume import out_of_patience

_PROGRESS_SECONDS = 0.25


def run_rank(
    job: Job, batches: Iterable[Batch], device: torch.device, on_event: OnEvent, *, threads: int | None = None
) -> None:
    """Trains and validates through the job's step range, starting from the checkpoint at its first step, if any.

    `batches` are this rank's, in the order of the step range's phases. Only rank 0 saves and reports events.
    `threads` is the number of Torch's CPU threads, on which the weights depend.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if threads:
        torch.set_num_threads(threads)
    convert = partial(to_device, device=device, image_size=job.objective.facts.get("image_size"))
    torch.backends.cudnn.benchmark = "image_size" in job.objective.facts  # every batch has one shape
    with explaining_memory(job.settings.loader.batch_size, job.settings.train.accumulate), ExitStack() as cleanup:
        device_batches = converted(batches, convert, device, ahead=device.type != "cpu")
        if job.other_work:
            job.other_work.run(job, device_batches, device, on_event)
            return
        learner, recorder = _load_learner(job, device), None
        if learner.rank == 0 and job.step_range.stop_step:  # a job that only evaluates writes nothing
            recorder = Recorder(job, learner, cleanup)
        pending = PendingLosses()
        try:
            _fit(job, learner, device_batches, pending, recorder, on_event if learner.rank == 0 else lambda event: None)
        except StopRequested:
            _read_losses(pending, recorder)
            if recorder and learner.step:
                recorder.save()
            on_event(Stopped(learner.step))


def _load_learner(job: Job, device: torch.device) -> Learner:
    """Builds the learner, from the checkpoint if the job resumes, and otherwise from any `model.init_from`."""
    settings, run, start_step = job.settings, job.run, job.step_range.start_step
    checkpoint = Checkpoints(run.storage, run.url).at(start_step) if start_step else None
    init_from = None if checkpoint else settings.model.init_from
    start = read_model_file(run.storage, init_from) if init_from else None
    if not checkpoint and job.step_range.stop_step:  # a run begins, where `evaluate` has no steps
        check_nothing_is_left_random(job.objective, start)
    learner = build_learner(settings, job.objective, device, job.total_steps, start, job.sizes)
    if checkpoint:
        learner.restore(checkpoint)
    return learner


def _read_losses(pending: PendingLosses, recorder: Recorder | None) -> list[StepLoss]:
    """Records the losses that have yet to be, and then raises if one is not finite."""
    losses = pending.take()
    if recorder:
        recorder.losses(losses)
    check_finite(losses)
    return losses


def _fit(
    job: Job,
    learner: Learner,
    batches: Iterator[Tensors],
    pending: PendingLosses,
    recorder: Recorder | None,
    on_event: OnEvent,
) -> None:
    """Runs the phases of the step range, unless `train.patience` ends it sooner."""
    step_range, config = job.step_range, job.settings.train
    seconds = wait_seconds = reported_at = 0.0
    for split, steps in step_range.phases():
        if split != TRAINING:
            validated = learner.validate(islice(batches, len(steps)))
            # The validation at `train.max_steps` does not compete for best.pt, so that a pause changes nothing.
            competes = step_range.is_validation_due(learner.step) or learner.step == job.total_steps
            is_best = competes and learner.note_validation(validated, step_range.epoch_of(learner.step))
            if recorder:  # first, since a search may stop the run on hearing of the event
                recorder.save(validated, is_best=is_best)
            on_event(validated)
            if out_of_patience(learner.best, learner.step, step_range, config.patience):
                return
            continue
        for step in steps:
            began = time.perf_counter()
            batch = next(batches)
            fetched = time.perf_counter()
            loss = learner.train_step(batch)
            pending.add(learner.step, loss, learner.updater.step_rate)
            ended = time.perf_counter()
            if step > step_range.start_step:  # the first step is mostly start-up
                seconds, wait_seconds = seconds + ended - began, wait_seconds + fetched - began

            ends_phase = step == steps[-1]
            checkpoint_due = ends_phase or learner.step % config.checkpoint_every == 0
            if checkpoint_due or ended > reported_at + _PROGRESS_SECONDS:
                latest = _read_losses(pending, recorder)[-1]
                timed = step - step_range.start_step
                progress = Progress(learner.step, latest.loss, timed * job.batch_size, seconds, wait_seconds, timed)
                if recorder:
                    recorder.progress(progress)
                on_event(progress)
                reported_at = time.perf_counter()
                seconds += reported_at - ended  # reading the loss waits for a GPU to catch up
            if recorder and ends_phase and step_range.validates_after(learner.step):
                recorder.save()  # since the validation may fail; a resume then begins with it
            elif recorder and checkpoint_due:
                recorder.start_saving()
            if recorder and ends_phase:
                recorder.inspect(batch)
    next(batches, None)  # lets the stream finish and free its actors
