"""Finds the size that some transforms give by trying them on a table's first good row."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from headrace.errors import BadRow, HeadraceError
from headrace.lake.index import Index
from headrace.samples.base import RowFailure
from headrace.samples.child import ChildDied, ChildTimedOut, result_in_child
from headrace.samples.rows import Rows

_PROBED_ROWS = 8


def probed_size(
    transformed: Callable[[Rows], np.ndarray | BadRow],
    candidates: Iterable[tuple[int, Rows]],
    index: Index,
    *,
    in_child: bool,
    timeout_seconds: float,
    max_bad_rows: int,
    role: str,
) -> tuple[int, int] | None:
    """The height and width of the first good one of some single rows, each after its row id. None if there are none."""

    def size_or_reason(rows: Rows) -> tuple[int, int] | str:
        image = transformed(rows)
        return (image.shape[0], image.shape[1]) if isinstance(image, np.ndarray) else str(image)

    bad: dict[int, str] = {}
    for row_id, rows in candidates:
        try:
            probe = partial(size_or_reason, rows)
            outcome = result_in_child(probe, math.ceil(timeout_seconds)) if in_child else probe()
            if not isinstance(outcome, str):
                return outcome
            bad[row_id] = outcome
        except ChildTimedOut as error:
            cause = f"{error}. If that is to be expected, raise loader.timeout_seconds={timeout_seconds:g}"
            raise RowFailure(0, "A transform", cause).located(index, np.array([row_id])) from None
        except ChildDied as error:
            bad[row_id] = f"when it is transformed, {error}"
        except RowFailure as error:
            raise error.located(index, np.array([row_id])) from None
        if len(bad) > max(_PROBED_ROWS, max_bad_rows):
            break
    if not bad:
        return None
    file, row = index.locate(min(bad))
    raise HeadraceError(
        f"Bad row {row} of {file}: {bad[min(bad)]}. The rows after it are bad too, more than "
        f"data.max_bad_rows={max_bad_rows}. Check data.columns.{role}."
    )
