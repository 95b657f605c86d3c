"""What the model needs in each phase of a run, whose batches may have another size than those before."""

from collections.abc import Mapping
from math import gcd
from typing import TYPE_CHECKING, Any, cast

from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError, first_line
from headrace.pipeline.pipeline import Pipeline
from headrace.pipeline.step_sizes import StepSizes, Stretch
from headrace.pipeline.timeline import Timeline
from train.models import sizes
from train.state.tokenizers import vocabulary_digest
from train.workflows.objective import objective_facts, objective_of
from train.workflows.start import facts_from

if TYPE_CHECKING:
    from train.objectives.base import Objective

_SETTINGS = {"image_size": "image_size", "max_length": "text.max_length"}  # that decide each of the facts


def step_sizes(timeline: Timeline) -> StepSizes:
    return StepSizes(Stretch(own.first_step, own.batch_size, own.sample_tokens) for own in timeline.phases)


def sizes_so_far(pipe: Pipeline, start: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """The `built_sizes` of the model in the checkpoint `state`, or of the one that a new run starts with."""
    if state.get("built_for") is not None:
        return state["built_for"]
    facts = pipe.at_step(max(0, state.get("step", 0) - 1)).split.usual_task.facts()
    return sizes.built_sizes(facts) | start.get("built_for", {})


def objective_in(pipe: Pipeline, start: Mapping[str, Any], so_far: Mapping[str, Any]) -> "Objective":
    """The model half of the task in a pipeline's phase, given the `sizes_so_far`."""
    settings = cast(RunSettings, pipe.settings)
    facts = objective_facts(settings, pipe) | facts_from(start, settings)
    if facts.get("tokenizer"):
        facts["vocabulary_digest"] = vocabulary_digest(facts["tokenizer"])
    return objective_of(settings, sizes.after(so_far, facts))


def check_model_takes_sizes(pipe: Pipeline, steps: range, start: Mapping[str, Any], so_far: Mapping[str, Any]) -> None:
    """Raises now, and not hours into the run, if the model cannot take an image size or a length that is to come."""
    changes = [own.first_step for own in pipe.timeline.phases if own.changes and own.first_step in steps]
    tried = [dict(so_far)]
    for step in changes:
        own = pipe.at_step(step)
        if (wanted := sizes.built_sizes(own.split.usual_task.facts())) in tried:
            continue
        tried.append(wanted)
        # A model may fail here for other reasons, as one does that runs only on a GPU.
        if (error := _trial(own, step, start, so_far)) and not _trial(pipe.at_step(step - 1), step - 1, start, so_far):
            named = " and ".join(
                f"{_SETTINGS[name]}={size}" for name, size in wanted.items() if size != so_far.get(name)
            )
            raise HeadraceError(
                f"model={cast(RunSettings, own.settings).model.label} cannot go on with {named} from step {step:,}: "
                f"{first_line(error)}\nKeep the size that it has, or choose a model that takes any."
            )


def _trial(pipe: Pipeline, step: int, start: Mapping[str, Any], so_far: Mapping[str, Any]) -> Exception | None:
    """Computes the loss of a few samples on the CPU, and returns the error if there is one."""
    import torch

    from headrace.loader.device import to_device

    size = gcd(pipe.split.batcher.batch_size, *pipe.settings.buckets.batch_size)
    objective = objective_in(pipe, start, so_far)
    samples = next(count for count in range(min(2, size), size + 1) if not size % count)  # batch norm needs two
    if pipe.lacking:  # the code of a past phase, on which the model has trained
        return None
    batch = pipe.batch(step, 0, size // samples)
    try:
        with torch.no_grad():
            tensors = to_device(batch, torch.device("cpu"), objective.facts.get("image_size"))
            objective.loss(objective.create_model(), tensors)
    except Exception as error:  # models fail in as many ways as there are models
        return error
    return None
