"""What rank 0 records of a run: events, dashboards, checkpoints and the best model."""

from contextlib import ExitStack

from headrace.loader.device import Tensors
from train.events import OnEvent, Progress, Validated
from train.rank.dashboards import Dashboards
from train.rank.job import Job
from train.rank.learner import RankLearner
from train.state.checkpoints import Checkpoints, save_model


class Recorder:
    """Reports events and writes a run's files. Without `on_event`, as on every rank but 0, it does nothing.

    For a job that only evaluates, it reports events but writes nothing.
    """

    def __init__(self, job: Job, learner: RankLearner, on_event: OnEvent | None, cleanup: ExitStack) -> None:
        self._job, self._learner, self._on_event = job, learner, on_event
        self._checkpoints = Checkpoints(job.run.storage, job.run.url)
        self._dashboards = None
        if on_event and job.step_range.stop_step:
            self._dashboards = Dashboards(
                job.settings.logging, job.run, learner, cleanup, run_yaml=job.settings.as_yaml()
            )

    def report(self, event: Progress | Validated) -> None:
        if self._dashboards:  # first, since a search may stop the run on hearing of the event
            self._dashboards.log(event)
        if self._on_event:
            self._on_event(event)

    def inspect(self, batch: Tensors) -> None:
        if self._dashboards:
            self._dashboards.inspect(batch)

    def save(self, *, best: bool = False) -> None:
        """Saves a checkpoint and flushes the dashboards. With `best`, it first saves the model as `best.pt`."""
        if self._dashboards:
            if best:
                save_model(self._job.run, "best.pt", self._learner.weights(), self._job.objective.description())
            self._checkpoints.save(self._learner.state())
            self._dashboards.flush()
