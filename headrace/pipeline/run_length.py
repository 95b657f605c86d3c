"""How many steps a run has, under `train.epochs`, `train.max_tokens` and `train.max_steps`."""

from headrace.config.training_settings import Train
from headrace.errors import HeadraceError
from headrace.order.batcher import Batcher
from headrace.pipeline.timeline import Timeline


def step_tokens(batcher: Batcher) -> int:
    """The tokens in a step of packed sequences, padding included. It is 0 if the samples are not such sequences."""
    return batcher.batch_size * (batcher.order.sequence_length or 0)


def budget_steps(timeline: Timeline, config: Train) -> int | None:
    """The steps of the whole updates that fit into `train.max_tokens`, or None if that is not set."""
    if not config.max_tokens:
        return None
    if not (update_tokens := timeline.tokens_before(config.accumulate)):
        raise HeadraceError(
            f"train.max_tokens={config.max_tokens} needs a task that packs sequences, such as clm or sft, since only "
            "those have the same number of tokens in every step. Use train.epochs."
        )
    if config.max_tokens < update_tokens:
        raise HeadraceError(
            f"train.max_tokens={config.max_tokens} is less than the {update_tokens:,} tokens of one update "
            "(loader.batch_size × text.max_length × train.accumulate). Raise it, or lower those."
        )
    return timeline.step_with_tokens(config.max_tokens) // config.accumulate * config.accumulate


def total_steps(timeline: Timeline, config: Train) -> int:
    """The steps that the schedule spans. Under `data.refresh`, the epochs to come are taken to get no new files."""
    return budget_steps(timeline, config) or timeline.first_step_of(config.epochs)


def stop_step(timeline: Timeline, config: Train) -> int:
    """The number of steps after which the run stops, for good or until `train.max_steps` is raised."""
    total = total_steps(timeline, config)
    return min(total, config.max_steps or total)
