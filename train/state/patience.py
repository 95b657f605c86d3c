"""The rule by which `train.patience` ends a run early."""

from typing import Any

from headrace.order.tickets import StepRange


def out_of_patience(best: dict[str, Any] | None, step: int, step_range: StepRange, patience: int | None) -> bool:
    """Whether `patience` whole epochs have passed between the best validation and `step`, which `step_range` holds."""
    if not (best and patience):
        return False
    best_epoch = best.get("epoch", step_range.epoch_of(best["step"]))  # an older checkpoint has only the step
    return step_range.epoch_of(step) - best_epoch >= patience
