"""Filters rows by SQL `WHERE` expressions, and rules out files and row groups by their bounds."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from headrace.lake.sql import (
    BINARY,
    COMPARISONS,
    Expression,
    column_name,
    compare,
    comparison_parts,
    is_constant,
    to_arrow,
)

LOW, HIGH = "\0min ", "\0max "  # go before a column's name, to name its bounds


class Filter(Expression):
    """A condition on rows. As in SQL, a row for which it is null is left out."""

    noun = "condition"

    def __init__(self, text: str, setting: str) -> None:
        super().__init__(text, setting, like="split = 'train' AND year >= 2024")

    def may_pass(self, table: pa.Table) -> np.ndarray:
        """Return a mask of the rows that pass, which is exact if the table has all of the filter's columns.

        A row may also stand for a file or a row group, and give a column's `LOW` and `HIGH` bounds, or nothing of it.
        It is then left out only if none of the rows that it stands for can pass.
        """
        numbered = table.append_column("\0row", pa.array(np.arange(table.num_rows)))
        passing = np.zeros(table.num_rows, bool)
        with self._explaining():
            passing[numbered.filter(_may_pass(self._tree, table.schema))["\0row"].to_numpy()] = True
        return passing


def _may_pass(node: Any, bounds: pa.Schema) -> pc.Expression:
    """Translate a condition on rows into one on their bounds, which is true unless the bounds rule every row out."""
    node = node.unnest() if isinstance(node, exp.Paren) else node
    if all(column_name(column) in bounds.names for column in node.find_all(exp.Column)):
        return to_arrow(node, bounds)
    if isinstance(node, exp.And | exp.Or):
        return BINARY[type(node)](_may_pass(node.this, bounds), _may_pass(node.expression, bounds))
    result = pc.scalar(True)
    if type(node) not in COMPARISONS:
        return result
    kind, left, right = comparison_parts(node)
    name = column_name(left) if isinstance(left, exp.Column) and is_constant(right) else ""
    # Bounds of text say nothing about its order as numbers or dates.
    if LOW + name in bounds.names and (right.is_string or bounds.field(LOW + name).type != pa.large_string()):
        for strict, inclusive, bound in [(exp.LT, exp.LTE, LOW + name), (exp.GT, exp.GTE, HIGH + name)]:
            if kind in (strict, inclusive, exp.EQ):
                test = compare(strict if kind is strict else inclusive, exp.column(bound), right, bounds)
                result &= pc.coalesce(test, True)
    return result
