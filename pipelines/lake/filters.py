"""SQL `WHERE` expressions: parsed by sqlglot, evaluated by Arrow."""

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

from pipelines.core.errors import HeadraceError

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
    exp.Div: lambda a, b: pc.divide(a.cast(pa.float64(), safe=False), b),
    exp.Mod: lambda a, b: pc.subtract(a, pc.multiply(pc.trunc(pc.divide(a, b)), b)),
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


class _Dialect(sqlglot.Dialect):
    class Tokenizer(sqlglot.Tokenizer):
        IDENTIFIERS = ['"', "`"]  # noqa: RUF012  the standard's quotes, and Spark's


def low(name: str) -> str:
    """The column of a table of bounds that holds a column's minimum."""
    return f"\0min {name}"


def high(name: str) -> str:
    return f"\0max {name}"


class Filter:
    """A condition on rows. As in SQL, a row for which it is null is left out."""

    def __init__(self, text: str, setting: str) -> None:
        self.label = f'{setting}="{text}"'
        try:
            tree = sqlglot.condition(text, dialect=_Dialect)
        except (sqlglot.errors.SqlglotError, RecursionError) as error:
            details = getattr(error.__cause__ or error, "errors", None)
            place = f" near `{details[0]['highlight']}`" if details and details[0].get("highlight") else ""
            raise HeadraceError(
                f"{self.label} is not an SQL condition{place}. Write it like: split = 'train' AND year >= 2024"
            ) from None
        self._tree = exp.paren(tree).transform(_as_comparisons)
        self.columns = list(dict.fromkeys(map(_name, self._tree.find_all(exp.Column))))
        self.canonical = tree.sql()

    def rows(self, table: pa.Table) -> np.ndarray:
        """Which rows of a table with the filter's columns pass."""
        with self._explained():
            return _evaluate(_value(self._tree, table.schema), table)

    def possible(self, bounds: pa.Table) -> np.ndarray:
        """Which parts of a table may hold a passing row, given a row of `bounds` for each.

        `bounds` has the partition keys, and `low` and `high` of whichever other columns are known.
        """
        with self._explained():
            return _evaluate(_possible(self._tree, bounds.schema), bounds)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            reason = str(error).splitlines()[0].replace("large_", "")
            raise HeadraceError(
                f"{self.label} cannot be applied: {reason}. Check the columns' types with app.describe."
            ) from None


def _evaluate(condition: pc.Expression, table: pa.Table) -> np.ndarray:
    numbered = table.append_column("\0row", pa.array(np.arange(table.num_rows)))
    passing = np.zeros(table.num_rows, bool)
    passing[numbered.filter(condition)["\0row"].to_numpy()] = True
    return passing


def _name(column: exp.Column) -> str:
    return ".".join(part.name for part in column.parts)


def _either(nodes: Sequence[Any]) -> Any:
    """A balanced OR, since a chain of thousands would overflow the stack."""
    half = len(nodes) // 2
    return exp.Or(this=_either(nodes[:half]), expression=_either(nodes[half:])) if half else nodes[0]


def _as_comparisons(node: Any) -> Any:
    if isinstance(node, exp.In) and node.expressions:
        return _either([exp.EQ(this=node.this.copy(), expression=item) for item in node.expressions])
    if isinstance(node, exp.Between):
        above = exp.GTE(this=node.this.copy(), expression=node.args["low"])
        return exp.And(this=above, expression=exp.LTE(this=node.this, expression=node.args["high"]))
    return node


def _is_constant(node: Any) -> bool:
    return node.find(exp.Column) is None


def _sides(node: Any) -> tuple[type, Any, Any]:
    """A comparison with any constant on its right."""
    left, right = node.this.unnest(), node.expression.unnest()
    return (_MIRRORED.get(type(node), type(node)), right, left) if _is_constant(left) else (type(node), left, right)


def _type_of(value: pc.Expression, schema: pa.Schema) -> pa.DataType:
    from pyarrow import dataset  # imports pandas, so only when there is a filter

    return dataset.dataset(schema.empty_table()).scanner(columns={"value": value}).projected_schema[0].type


def _field(name: str, schema: pa.Schema) -> pc.Expression:
    """Times are in UTC, and small integers are widened so that arithmetic does not overflow."""
    kind = schema.field(name).type
    if pa.types.is_timestamp(kind) and kind.tz:
        return pc.field(name).cast(pa.timestamp(kind.unit, "UTC"))
    return pc.field(name).cast(pa.int64()) if pa.types.is_integer(kind) and kind.bit_width < 64 else pc.field(name)


def _compare(kind: type, column: pc.Expression, wanted: pa.DataType, other: Any, schema: pa.Schema) -> pc.Expression:
    """Compares a column with a literal as people mean it: '2024' with a year, 7 with a month of '07'."""
    value = _value(other, schema)
    if pa.types.is_null(wanted):
        return pc.scalar(pa.scalar(None, pa.bool_()))
    if wanted in (pa.string(), pa.large_string()):
        if other.is_number:
            column = column.cast(pa.float64())
        elif isinstance(other, exp.Boolean):
            column = column.cast(pa.bool_())
        elif isinstance(other, exp.Cast):
            column = column.cast(_cast_type(other))
    elif pa.types.is_timestamp(wanted) and _is_constant(other):
        has_zone = other.is_string and any(sign in other.name[10:] for sign in "Z+-")
        value = value.cast(pa.timestamp("us", "UTC" if has_zone else None)).cast(
            pa.timestamp("us", wanted.tz and "UTC")
        )
    elif other.is_string:
        value = pc.scalar(pa.scalar(other.name).cast(wanted))
    elif other.is_number and (pa.types.is_float32(wanted) or pa.types.is_boolean(wanted)):
        value = value.cast(wanted, safe=False)
    elif other.is_number and pa.types.is_decimal(wanted):
        value = pc.scalar(Decimal(other.to_py()))
    elif other.is_number and not other.is_int and pa.types.is_integer(wanted):
        column = column.cast(pa.float64(), safe=False)
    elif other.is_int and pa.types.is_uint64(wanted) and other.to_py() >= 0:
        value = pc.scalar(pa.scalar(other.to_py(), wanted))
    return _COMPARISONS[kind](column, value)


def _cast_type(node: exp.Cast) -> pa.DataType:
    if node.to.this.name not in _CASTS:
        raise ValueError(f"a cast to {node.to.sql()} is not supported; there are: {', '.join(_CASTS)}")
    return _CASTS[node.to.this.name]


def _value(node: Any, schema: pa.Schema) -> pc.Expression:
    node = node.unnest() if isinstance(node, exp.Paren) else node
    kind = type(node)
    if kind is exp.Column:
        return _field(_name(node), schema)
    if kind in (exp.Literal, exp.Boolean, exp.Null):
        value = node.to_py()
        if isinstance(value, int) and value >= 2**63:
            return pc.scalar(pa.scalar(value, pa.uint64()))
        return pc.scalar(float(value) if isinstance(value, Decimal) else value)
    if kind in _COMPARISONS:
        kind, left, right = _sides(node)
        compared = _value(left, schema)
        wanted = schema.field(_name(left)).type if isinstance(left, exp.Column) else _type_of(compared, schema)
        return _compare(kind, compared, wanted, right, schema)
    if kind in _BINARY:
        return _BINARY[kind](_value(node.this, schema), _value(node.expression, schema))
    if kind in _UNARY:
        operand = _value(node.this, schema)
        is_text_date = kind in (exp.Year, exp.Month, exp.Day) and _type_of(operand, schema) == pa.large_string()
        return getattr(pc, _UNARY[kind])(operand.cast(pa.timestamp("us")) if is_text_date else operand)
    if kind is exp.Cast:
        return _value(node.this, schema).cast(_cast_type(node), safe=False)
    if kind is exp.Is:
        tested = _value(node.this, schema)
        is_null = isinstance(node.expression, exp.Null)
        result = tested.is_null() if is_null else pc.coalesce(tested == _value(node.expression, schema), False)
    elif kind in (exp.Like, exp.ILike) and node.expression.is_string:
        result = pc.match_like(_value(node.this, schema), node.expression.name, ignore_case=kind is exp.ILike)
    else:
        raise ValueError(f"`{node.sql()}` is not supported; docs/data.md lists what is")
    return ~result if node.args.get("negate") else result


def _possible(node: Any, bounds: pa.Schema) -> pc.Expression:
    """True unless the bounds rule the condition out."""
    node = node.unnest() if isinstance(node, exp.Paren) else node
    if all(_name(column) in bounds.names for column in node.find_all(exp.Column)):
        return _value(node, bounds)
    if isinstance(node, exp.And | exp.Or):
        return _BINARY[type(node)](_possible(node.this, bounds), _possible(node.expression, bounds))
    tests = []
    if type(node) in _COMPARISONS:
        kind, left, right = _sides(node)
        name = _name(left) if isinstance(left, exp.Column) and _is_constant(right) else ""
        # Bounds of text say nothing about its order as numbers or dates.
        if low(name) in bounds.names and (right.is_string or bounds.field(low(name)).type != pa.large_string()):
            sides = [(exp.LT, exp.LTE, low(name)), (exp.GT, exp.GTE, high(name))]
            tests = [
                _compare(
                    strict if kind is strict else loose, _field(bound, bounds), bounds.field(bound).type, right, bounds
                )
                for strict, loose, bound in sides
                if kind in (strict, loose, exp.EQ)
            ]
    result = pc.scalar(True)
    for test in tests:
        result &= pc.coalesce(test, True)
    return result
