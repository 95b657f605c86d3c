"""What `buckets.by` means for a task: something that a field measures, or an SQL expression of the table's columns."""

from collections.abc import Mapping

from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import HeadraceError
from headrace.fields.added import task_class
from headrace.fields.base import Field, Measure
from headrace.lake.sql import Expression


def bucket_measure(settings: PipelineSettings, fields: Mapping[str, Field] | None = None) -> Measure | None:
    """That of the first field which has one of that name. Only the measures of open `fields` can be taken."""
    if not (name := settings.buckets.by):
        return None
    each = (field.measures() for field in (fields or task_class(settings).fields).values())
    return next((measures[name] for measures in each if name in measures), None)


def bucket_expression(settings: PipelineSettings) -> Expression | None:
    if not (text := settings.buckets.by) or bucket_measure(settings):
        return None
    if not (expression := Expression(text, "buckets.by", like="width / height")).columns:
        raise HeadraceError(
            f"{expression.label} reads no column, so all rows would have one bucket. Leave out its quotes."
        )
    return expression


def bucket_columns(settings: PipelineSettings) -> dict[str, str]:
    """The stored columns that the buckets need, each with the name of that setting."""
    expression = bucket_expression(settings)
    return dict.fromkeys(expression.columns if expression else (), "buckets.by")


def has_buckets(settings: PipelineSettings) -> bool:
    """Whether rows are sorted into numbered buckets. Without edges, a field's lengths only sort each window."""
    config, measure = settings.buckets, bucket_measure(settings)
    if not (measure and measure.is_padded and not config.edges):
        return bool(config.by)
    for name in ("values", "batch_size", "image_size"):
        if getattr(config, name):
            raise HeadraceError(
                f"buckets.{name} needs buckets.edges, without which {config.by} is only sorted by length."
            )
    return False
