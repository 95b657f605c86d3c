"""Chooses a shuffle window in which a table's labels mix, where the user has not set one."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.config.pipeline_settings import PipelineSettings, Shuffle
from headrace.errors import HeadraceError, human_bytes
from headrace.fields import Numbers
from headrace.fields.added import task_class
from headrace.lake.indexing import IndexedTable
from headrace.lake.storage import Storage
from headrace.lake.value_counts import MOST_VALUES, count_values
from headrace.order import mixing, windows
from headrace.order.arrangement import Arrangement
from headrace.order.group_counts import NO_COUNTS, GroupCounts
from headrace.pipeline.orders import estimated_arrangement
from headrace.tables.task_columns import columns_read

log = logging.getLogger("headrace")

ORDER_BYTES = 40  # for each row of a window, while it is being shuffled
_MOST_BYTES = 4 * 2**30
_LIMITS = ("window_bytes", "window_rows")  # the settings that size a window
_RANGES = 8  # into which a label with many values is cut


def label_counts(settings: PipelineSettings, storage: Storage, table: IndexedTable) -> GroupCounts:
    """How often each label is drawn from each row group. It is empty if the table has no label to mix.

    A label that is no class, such as a number to predict, counts by the range that it falls in.
    """
    if table.label_column:
        numbers = {label: number for number, label in enumerate(dict.fromkeys(table.labels)) if label is not None}
        number_of = np.array([-1 if label is None else numbers[label] for label in table.labels], np.int64)
        counts = table.label_counts.renumbered(number_of)
        return (counts.balanced() if settings.sampling.balance else counts) if numbers else NO_COUNTS
    schema, name = table.index.as_stored.schema, _label_column(settings)
    if name not in schema.names or name not in table.index.schema.names or not _is_sortable(schema.field(name).type):
        return NO_COUNTS
    counted = count_values(storage, table.index.as_stored, schema.field(name))
    if not counted.num_rows:
        return NO_COUNTS
    numbers = pc.rank(counted["value"], tiebreaker="dense").to_numpy().astype(np.int64)
    rows = counted["rows"].to_numpy()
    if numbers.max() > MOST_VALUES:
        totals = np.bincount(numbers, rows)
        numbers = (_RANGES * (np.cumsum(totals) - totals) / totals.sum()).astype(np.int64)[numbers]
    lengths = np.bincount(counted["group"].to_numpy(), minlength=table.index.groups.num_rows)
    return GroupCounts.of(lengths, numbers, rows)


def _label_column(settings: PipelineSettings) -> str:
    """The column of the role `label`, or else of the first field of numbers to predict."""
    columns, fields = columns_read(settings), task_class(settings).fields
    roles = ["label", *(name for name, field in fields.items() if isinstance(field, Numbers))]
    return next((columns[role] for role in roles if role in columns), settings.data.columns["label"])


def _is_sortable(kind: pa.DataType) -> bool:
    numeric = (pa.types.is_integer, pa.types.is_float32, pa.types.is_float64, pa.types.is_decimal, pa.types.is_boolean)
    return kind == pa.large_string() or any(is_type(kind) for is_type in numeric)


def choose(settings: PipelineSettings, table: Arrangement, counts: GroupCounts) -> tuple[Shuffle, str | None]:
    """Enlarges the window until the labels mix, if 4 GiB will do. A limit that the user has set is obeyed.

    Returns the settings to use, with advice if the labels mix poorly under them.
    """
    shuffle = settings.shuffle
    if not counts or mixing.is_good(table, counts):
        return shuffle, None
    order, better = table.shuffled, mixing.window_that_mixes(table, counts).shuffled
    changes = {name: value for name in _LIMITS if (value := getattr(better, name)) != getattr(order, name)}
    needed_bytes = max(int(order.group_bytes.sum()), ORDER_BYTES * order.num_rows) / better.num_windows
    if all(map(shuffle.is_auto, changes)) and needed_bytes <= windows.TOLERANCE * _MOST_BYTES:
        return shuffle.with_chosen(**changes), None
    typed = [f"shuffle.{name}={human_bytes(size) if 'bytes' in name else size}" for name, size in changes.items()]
    cause = "a class lies in few row groups" if settings.sampling.balance else "the rows are sorted or grouped by label"
    return shuffle, (
        f"Batches will mix poorly, since in {settings.data.setting('path')} {cause}. Spread the rows once with "
        f"snapshot.enabled=true snapshot.spread=true, or set {' '.join(typed)}, for which each window takes "
        f"{human_bytes(needed_bytes)}."
    )


def shuffle_that_mixes(settings: PipelineSettings, storage: Storage, table: IndexedTable) -> Shuffle:
    """The shuffle settings, with a window that mixes this training table. Raises if a default cannot."""
    rows = estimated_arrangement(settings, table.index)
    if not rows.shuffled.enabled or rows.shuffled.num_windows == 1:
        return settings.shuffle
    shuffle, advice = choose(settings, rows, label_counts(settings, storage, table))
    if advice and all(map(shuffle.is_auto, _LIMITS)):
        raise HeadraceError(advice)
    if advice:
        log.warning(advice)
    return shuffle
