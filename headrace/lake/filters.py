"""Filters rows by SQL `WHERE` expressions, which sqlglot parses and Arrow evaluates."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlglot
from sqlglot import exp

from headrace.errors import HeadraceError, first_line

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.LT: operator.lt,
    exp.LTE: operator.le,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
}
_MIRRORED: dict[type, type] = {exp.LT: exp.GT, exp.LTE: exp.GTE, exp.GT: exp.LT, exp.GTE: exp.LTE}
_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    exp.And: operator.and_,
    exp.Or: operator.or_,
    exp.Add: lambda a, b: pc.add_checked(a, b),
    exp.Sub: lambda a, b: pc.subtract_checked(a, b),
    exp.Mul: lambda a, b: pc.multiply_checked(a, b),
    exp.Div: lambda a, b: pc.divide(a.cast(pa.float64(), safe=False), _null_if_zero(b)),
    exp.Mod: lambda a, b: pc.subtract(a, pc.multiply(pc.trunc(pc.divide(a, _null_if_zero(b))), b)),
}
_UNARY: dict[type, str] = {
    exp.Not: "invert",
    exp.Neg: "negate_checked",
    exp.Abs: "abs_checked",
    exp.Lower: "utf8_lower",
    exp.Upper: "utf8_upper",
    exp.Length: "utf8_length",
    exp.Year: "year",
    exp.Month: "month",
    exp.Day: "day",
}
_CASTS = {"DATE": pa.date32(), "TIMESTAMP": pa.timestamp("us"), "TEXT": pa.string(), "VARCHAR": pa.string()}
_CASTS |= dict.fromkeys(["INT", "BIGINT"], pa.int64()) | dict.fromkeys(["FLOAT", "DOUBLE"], pa.float64())


# The parts of a node that are read. One with any other, such as a cast's format, is refused.
_KNOWN_PARTS = {"this", "expression", "negate", "to", "is_string", "quoted", "table", "db", "catalog"}


def _null_if_zero(divisor: pc.Expression) -> pc.Expression:
    return pc.if_else(divisor == 0, pc.scalar(None), divisor)


class _Dialect(sqlglot.Dialect):
    class Tokenizer(sqlglot.Tokenizer):
        IDENTIFIERS = ['"', "`"]  # noqa: RUF012  the standard's quotes, and Spark's


def low(name: str) -> str:
    """Return the name under which a table of bounds holds a column's minimum."""
    return f"\0min {name}"


def high(name: str) -> str:
    """Return the name under which a table of bounds holds a column's maximum."""
    return f"\0max {name}"


class Filter:
    """A condition on rows. As in SQL, a row for which it is null is left out.

    `label` quotes the setting for messages, `columns` lists the columns that it reads, and `canonical` is the
    normalised SQL, for cache keys.
    """

    def __init__(self, text: str, setting: str) -> None:
        self.label = f'{setting}="{text}"'
        try:
            tree = sqlglot.condition(text, dialect=_Dialect)
        except (sqlglot.errors.SqlglotError, RecursionError) as error:
            details = getattr(error.__cause__ or error, "errors", None)
            near_text = f" near `{details[0]['highlight']}`" if details and details[0].get("highlight") else ""
            raise HeadraceError(
                f"{self.label} is not an SQL condition{near_text}. Write it like: split = 'train' AND year >= 2024"
            ) from None
        self._tree = exp.paren(tree).transform(_as_comparisons)
        self.columns = list(dict.fromkeys(map(_column_name, self._tree.find_all(exp.Column))))
        self.canonical = tree.sql()

    def rows(self, table: pa.Table) -> np.ndarray:
        """Return a mask of the rows that pass. The table must have the filter's columns."""
        with self._explain_errors():
            return _evaluate(_to_arrow(self._tree, table.schema), table)

    def possible(self, bounds: pa.Table) -> np.ndarray:
        """Return a mask of the files or row groups that may hold a passing row.

        `bounds` has a row for each of them. Its columns are the partition keys, and the `low` and `high` of whichever
        other columns have known bounds.
        """
        with self._explain_errors():
            return _evaluate(_may_pass(self._tree, bounds.schema), bounds)

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            reason = first_line(error).replace("large_", "")
            raise HeadraceError(
                f"{self.label} cannot be applied: {reason}. Check the columns' types with `headrace describe`."
            ) from None


def _evaluate(condition: pc.Expression, table: pa.Table) -> np.ndarray:
    """Return a mask of the rows for which the condition is true."""
    numbered = table.append_column("\0row", pa.array(np.arange(table.num_rows)))
    passing = np.zeros(table.num_rows, bool)
    passing[numbered.filter(condition)["\0row"].to_numpy()] = True
    return passing


def _column_name(column: exp.Column) -> str:
    return ".".join(part.name for part in column.parts)


def _balanced_or(nodes: Sequence[Any]) -> Any:
    """Join conditions with OR as a balanced tree, since a chain of thousands would overflow the stack."""
    half = len(nodes) // 2
    return exp.Or(this=_balanced_or(nodes[:half]), expression=_balanced_or(nodes[half:])) if half else nodes[0]


def _as_comparisons(node: Any) -> Any:
    """Rewrite IN and BETWEEN as plain comparisons, and return any other node as it is."""
    if isinstance(node, exp.In) and node.expressions:
        return _balanced_or([exp.EQ(this=node.this.copy(), expression=item) for item in node.expressions])
    if isinstance(node, exp.Between):
        ends = [node.args["low"], node.args["high"]]
        ranges = [
            exp.And(
                this=exp.GTE(this=node.this.copy(), expression=least.copy()),
                expression=exp.LTE(this=node.this.copy(), expression=most.copy()),
            )
            for least, most in ([ends, ends[::-1]] if node.args.get("symmetric") else [ends])
        ]
        return _balanced_or(ranges)
    return node


def _is_constant(node: Any) -> bool:
    return node.find(exp.Column) is None


def _comparison_parts(node: Any) -> tuple[type, Any, Any]:
    """Return a comparison's operator, left side and right side, mirrored if that puts a constant on the right."""
    left, right = node.this.unnest(), node.expression.unnest()
    if _is_constant(left):
        return _MIRRORED.get(type(node), type(node)), right, left
    return type(node), left, right


def _type_of(value: pc.Expression, schema: pa.Schema) -> pa.DataType:
    from pyarrow import dataset  # imports pandas, so only when there is a filter

    return dataset.dataset(schema.empty_table()).scanner(columns={"value": value}).projected_schema[0].type


def _column_expression(name: str, schema: pa.Schema) -> pc.Expression:
    """Refer to a column, with zoned times in UTC and small integers widened so that arithmetic does not overflow."""
    kind = schema.field(name).type
    if pa.types.is_timestamp(kind) and kind.tz:
        return pc.field(name).cast(pa.timestamp(kind.unit, "UTC"))
    return pc.field(name).cast(pa.int64()) if pa.types.is_integer(kind) and kind.bit_width < 64 else pc.field(name)


def _compare(
    comparison: type, column: pc.Expression, column_type: pa.DataType, other: Any, schema: pa.Schema
) -> pc.Expression:
    """Compare a column with the SQL node `other` as people mean it: '2024' with a year, 7 with a month of '07'."""
    value = _to_arrow(other, schema)
    if pa.types.is_null(column_type):
        return pc.scalar(pa.scalar(None, pa.bool_()))
    if column_type in (pa.string(), pa.large_string()):
        if other.is_number:
            column = column.cast(pa.float64())
        elif isinstance(other, exp.Boolean):
            column = column.cast(pa.bool_())
        elif isinstance(other, exp.Cast):
            column = column.cast(_cast_type(other))
    elif pa.types.is_timestamp(column_type) and _is_constant(other):
        has_zone = other.is_string and any(sign in other.name[10:] for sign in "Z+-")
        value = value.cast(pa.timestamp("us", "UTC" if has_zone else None))
        value = value.cast(pa.timestamp("us", column_type.tz and "UTC"))
    elif other.is_string:
        value = pc.scalar(pa.scalar(other.name).cast(column_type))
    elif other.is_number and (pa.types.is_float32(column_type) or pa.types.is_boolean(column_type)):
        value = value.cast(column_type, safe=False)
    elif other.is_number and pa.types.is_decimal(column_type):
        value = pc.scalar(Decimal(other.to_py()))
    elif other.is_number and not other.is_int and pa.types.is_integer(column_type):
        column = column.cast(pa.float64(), safe=False)
    elif other.is_int and pa.types.is_uint64(column_type) and other.to_py() >= 0:
        value = pc.scalar(pa.scalar(other.to_py(), column_type))
    return _COMPARISONS[comparison](column, value)


def _cast_type(node: exp.Cast) -> pa.DataType:
    if node.to.this.name not in _CASTS or node.to.expressions:
        raise ValueError(f"a cast to {node.to.sql()} is not supported; there are: {', '.join(_CASTS)}")
    return _CASTS[node.to.this.name]


def _unsupported(node: Any) -> ValueError:
    return ValueError(f"`{node.sql()}` is not supported; docs/data.md lists what is")


def _to_arrow(node: Any, schema: pa.Schema) -> pc.Expression:
    """Translate an SQL node into an Arrow expression over `schema`. Raises ValueError for unsupported SQL."""
    node = node.unnest() if isinstance(node, exp.Paren) else node
    kind = type(node)
    if any(value for part, value in node.args.items() if part not in _KNOWN_PARTS):
        raise _unsupported(node)
    if kind is exp.Column:
        return _column_expression(_column_name(node), schema)
    if kind in (exp.Literal, exp.Boolean, exp.Null):
        value = node.to_py()
        if isinstance(value, int) and value >= 2**63:
            return pc.scalar(pa.scalar(value, pa.uint64()))
        return pc.scalar(float(value) if isinstance(value, Decimal) else value)
    if kind in _COMPARISONS:
        kind, left, right = _comparison_parts(node)
        compared = _to_arrow(left, schema)
        is_column = isinstance(left, exp.Column)
        left_type = schema.field(_column_name(left)).type if is_column else _type_of(compared, schema)
        return _compare(kind, compared, left_type, right, schema)
    if kind in _BINARY:
        return _BINARY[kind](_to_arrow(node.this, schema), _to_arrow(node.expression, schema))
    if kind in _UNARY:
        operand = _to_arrow(node.this, schema)
        is_text_date = kind in (exp.Year, exp.Month, exp.Day) and _type_of(operand, schema) == pa.large_string()
        return getattr(pc, _UNARY[kind])(operand.cast(pa.timestamp("us")) if is_text_date else operand)
    if kind is exp.Cast:
        return _to_arrow(node.this, schema).cast(_cast_type(node), safe=False)
    if kind is exp.Is:
        tested = _to_arrow(node.this, schema)
        is_null = isinstance(node.expression, exp.Null)
        result = tested.is_null() if is_null else pc.coalesce(tested == _to_arrow(node.expression, schema), False)
    elif kind in (exp.Like, exp.ILike) and node.expression.is_string:
        result = pc.match_like(_to_arrow(node.this, schema), node.expression.name, ignore_case=kind is exp.ILike)
    else:
        raise _unsupported(node)
    return ~result if node.args.get("negate") else result


def _may_pass(node: Any, bounds: pa.Schema) -> pc.Expression:
    """Translate a condition on rows into one on their bounds, which is true unless the bounds rule every row out."""
    node = node.unnest() if isinstance(node, exp.Paren) else node
    if all(_column_name(column) in bounds.names for column in node.find_all(exp.Column)):
        return _to_arrow(node, bounds)
    if isinstance(node, exp.And | exp.Or):
        return _BINARY[type(node)](_may_pass(node.this, bounds), _may_pass(node.expression, bounds))
    result = pc.scalar(True)
    for test in _bound_tests(node, bounds):
        result &= pc.coalesce(test, True)
    return result


def _bound_tests(node: Any, bounds: pa.Schema) -> list[pc.Expression]:
    """Return what a column's minimum and maximum must satisfy for its comparison with a constant to pass any row.

    The list is empty for any other node, and wherever the bounds cannot decide.
    """
    if type(node) not in _COMPARISONS:
        return []
    kind, left, right = _comparison_parts(node)
    name = _column_name(left) if isinstance(left, exp.Column) and _is_constant(right) else ""
    if low(name) not in bounds.names:
        return []
    if not right.is_string and bounds.field(low(name)).type == pa.large_string():
        return []  # bounds of text say nothing about its order as numbers or dates
    tests = []
    for strict, inclusive, bound in [(exp.LT, exp.LTE, low(name)), (exp.GT, exp.GTE, high(name))]:
        if kind in (strict, inclusive, exp.EQ):
            comparison = strict if kind is strict else inclusive
            column = _column_expression(bound, bounds)
            tests.append(_compare(comparison, column, bounds.field(bound).type, right, bounds))
    return tests
