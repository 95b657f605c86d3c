"""The content of `result.json`, and the picture beside it."""

import io
from typing import Any

from headrace.pipeline import accounts
from headrace.pipeline.pipeline import Pipeline
from headrace.samples.tables import newest
from train.state.run_dir import RunDir
from train.workflows.confusion_picture import confusion_picture


def validation_result(validated: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the `val_` entries, and those of each source under `sources`. `val_accuracy` is None if not measured."""
    rows, metrics = (validated["rows"], validated["metrics"]) if validated else (0, {})
    result: dict[str, Any] = {"val_rows": rows, "val_accuracy": None}
    source_rows = (validated or {}).get("source_rows") or {}
    sources = {name: {"val_rows": count} for name, count in source_rows.items()}
    for name, value in metrics.items():
        source, _, metric = name.partition("/")
        if source in sources and metric:
            sources[source][f"val_{metric}"] = value
        else:
            result[f"val_{name}"] = value
    if per_class := (validated or {}).get("per_class"):
        result["per_class"] = per_class["classes"]
    return result | ({"sources": sources} if sources else {})


def save_confusion(run: RunDir, validated: dict[str, Any] | None, classes: list[Any]) -> None:
    """Draws `confusion.png`, if the validation has counted which classes were taken for which."""
    if cells := ((validated or {}).get("per_class") or {}).get("confusion"):
        content = io.BytesIO()
        confusion_picture(cells, classes).save(content, "PNG")
        run.storage.write(f"{run.url}/confusion.png", content.getbuffer())


def training_result(pipe: Pipeline, run: RunDir, state: dict[str, Any], start_step: int) -> dict[str, Any]:
    """`state` is the last checkpoint."""
    index, bad_rows, packing = (
        newest(pipe.split.index, pipe.settings.data),
        run.bad_rows(),
        accounts.of_packing(pipe.split),
    )
    dropped_rows = 0 if packing else pipe.split.batcher.dropped_rows
    validation = validation_result(state["validated"])
    scores = validation.pop("sources", {})
    sources = {name: own | scores.get(name, {}) for name, own in accounts.of_sources(pipe.split, state["step"]).items()}
    return {
        "version": 1,
        "steps": state["step"],
        "resumed_from_step": start_step,
        **validation,
        "best": state["best"],
        "counts": state["counts"],
        "rows": {
            "found": index.found_rows,
            "filtered": index.found_rows - index.num_rows,
            "in_each_epoch": index.num_rows - dropped_rows - packing.get("rows_too_long", 0),
            "dropped_at_tail": dropped_rows,
            "replaced": sum(bad_row.split == "training" for bad_row in bad_rows),
            "masked_in_validation": sum(bad_row.split == "validation" for bad_row in bad_rows),
        },
        **({} if index.table_version is None else {"table_version": index.table_version}),
        **({"packing": packing} if packing else {}),
        **({"sources": sources} if sources else {}),
    }
