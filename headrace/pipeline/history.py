"""Which files each epoch has read, under `data.refresh`. With that record, a step still means one batch."""

import base64
import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.storage import Storage
from headrace.samples import classes
from headrace.samples.tables import Tables, check_splits, index_splits

log = logging.getLogger("headrace")


def index_as_text(index: Index) -> str:
    return base64.b64encode(index.save()).decode()


def index_from_text(text: str) -> Index:
    return Index.load(base64.b64decode(f"{text}==="), "The state")


class Period(NamedTuple):
    """Epochs that read the same training rows."""

    first_epoch: int
    first_step: int
    rows: Index


@dataclass(frozen=True)
class History:
    periods: tuple[Period, ...]
    settled_epochs: int  # those whose files have been chosen

    def of_epoch(self, epoch: int) -> Period:
        return next(period for period in reversed(self.periods) if period.first_epoch <= max(0, epoch))

    def of_step(self, step: int) -> Period:
        return next(period for period in reversed(self.periods) if period.first_step <= max(0, step))

    def settled(self, epoch: int, first_step: int, rows: Index) -> "History":
        """The history in which the next epoch to be settled, or a later one, reads these rows."""
        before = self.periods[-1].rows
        if rows.fingerprint() == before.fingerprint():
            return History(self.periods, epoch + 1)
        log.info(f"The table has changed: from step {first_step:,}, {rows.num_rows:,} rows, not {before.num_rows:,}.")
        return History((*self.periods, Period(epoch, first_step, rows)), epoch + 1)

    def as_json(self) -> dict[str, Any]:
        periods = [period._asdict() | {"rows": index_as_text(period.rows)} for period in self.periods]
        return {"periods": periods, "settled_epochs": self.settled_epochs}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "History":
        periods = (Period(**period | {"rows": index_from_text(period["rows"])}) for period in saved["periods"])
        return cls(tuple(periods), saved["settled_epochs"])


def newest_rows(settings: PipelineSettings, storage: Storage, began_with: Tables) -> Index:
    """Indexes the training rows as they are now.

    Raises if they have a new class, for which a model has no output, or may include rows that the run validates on.
    """
    data, each = settings.data, index_splits(settings, storage)
    check_splits(settings, storage, each, trains=True)
    if data.val_fraction and not data.val_key:
        held_out = began_with.indexes[1]
        if gone := {held_out.files[file] for file in held_out.column("file")} - set(each[0][0].listing.files):
            raise HeadraceError(
                f"data.refresh found that {min(gone).path} has been rewritten or removed. data.val_fraction chooses "
                "rows by their place in their file, so validation rows could now be trained on. Start a new run with "
                "data.val_key."
            )
    (table,) = classes.with_names(each[0][:1], data.classes or began_with.classes)
    if new := classes.unknown_labels(table, began_with.classes):
        raise HeadraceError(f"data.refresh found the new label {new[0]}, but a run keeps its classes. Start a new run.")
    return table.index
