"""The content of `result.json`, and the picture beside it."""

import io
from collections import Counter
from typing import Any

from headrace.config.training_settings import Train
from headrace.pipeline import accounts
from headrace.pipeline.pipeline import Pipeline
from headrace.pipeline.timeline import Timeline
from headrace.tables.indexed import newest
from train.events import Validated
from train.state.branch import origin
from train.state.resume import out_of_patience, steps_from
from train.state.run_dir import RunDir
from train.workflows.confusion_picture import confusion_picture


def validation_result(validated: Validated) -> dict[str, Any]:
    """Returns the `val_` entries, and those of each source under `sources`. `val_accuracy` is None if not measured."""
    result: dict[str, Any] = {"val_rows": validated.rows, "val_accuracy": None}
    sources: dict[str, Any] = {name: {"val_rows": count} for name, count in (validated.source_rows or {}).items()}
    for name, value in validated.metrics.items():
        source, _, metric = name.partition("/")
        if source in sources and metric:
            sources[source][f"val_{metric}"] = value
        else:
            result[f"val_{name}"] = value
    if validated.per_class:
        result["per_class"] = validated.per_class["classes"]
    return result | ({"sources": sources} if sources else {})


def save_result(run: RunDir, result: dict[str, Any], validated: Validated, classes: list[Any]) -> dict[str, Any]:
    """Writes `result.json` and returns it. It draws `confusion.png` if validation has counted the mistaken classes."""
    if cells := (validated.per_class or {}).get("confusion"):
        content = io.BytesIO()
        confusion_picture(cells, classes).save(content, "PNG")
        run.write("confusion.png", content.getbuffer())
    result = {"version": 1, **result}
    run.write_json("result.json", result)
    return result


def _phases(timeline: Timeline, steps: int) -> list[dict[str, Any]]:
    """The run's beginning, and each change within its first so many steps."""
    firsts = sorted({0, *(own.first_step for own in timeline.phases if own.changes and own.first_step < steps)})
    return [
        {
            "first_step": first,
            "steps": end - first,
            "batch_size": phase.batch_size,
            **({"sequence_length": phase.sample_tokens} if phase.sample_tokens else {}),
            "changes": [change for own in timeline.phases if own.first_step == first for change in own.changes],
        }
        for phase, first, end in zip(map(timeline.phase_at, firsts), firsts, [*firsts[1:], steps], strict=True)
    ]


def save_training_result(
    pipe: Pipeline, run: RunDir, state: dict[str, Any], start_step: int, config: Train
) -> dict[str, Any]:
    """`state` is the last checkpoint, and `pipe` the pipeline of the step before it."""
    index, packing = newest(pipe.split.index, pipe.settings.data), accounts.of_packing(pipe.split)
    bad_rows = Counter(bad_row.split for bad_row in run.bad_rows())
    dropped_rows = 0 if packing else pipe.split.batcher.dropped_rows
    validated = Validated(**state["validated"]) if state["validated"] else Validated(state["step"], 0, {})
    validation = validation_result(validated)
    scores = validation.pop("sources", {})
    sources = {name: own | scores.get(name, {}) for name, own in accounts.of_sources(pipe.split, state["step"]).items()}
    step, tokens = state["step"], pipe.timeline.tokens_before(state["step"])
    result = {
        "steps": step,
        **({"tokens": tokens} if tokens else {}),
        "resumed_from_step": start_step,
        **({"from_checkpoint": source} if (source := origin(run)) else {}),
        **validation,
        "best": state["best"],
        "counts": state["counts"],
        "rows": {
            "found": index.found_rows,
            "filtered": index.found_rows - pipe.num_rows,
            "in_each_epoch": pipe.num_rows - dropped_rows - packing.get("rows_too_long", 0),
            "dropped_at_tail": dropped_rows,
            "replaced": bad_rows["training"],
            "masked_in_validation": bad_rows["validation"],
        },
        **({} if index.table_version is None else {"table_version": index.table_version}),
        **({"packing": packing} if packing else {}),
        **({"sources": sources} if sources else {}),
        "phases": _phases(pipe.timeline, step),
        "stopped_early": out_of_patience(state["best"], step, steps_from(step, pipe, config), config.patience),
    }
    return save_result(run, result, validated, pipe.classes)
