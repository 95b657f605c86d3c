"""Evaluates SQL expressions on rows. sqlglot parses them, and Arrow computes them."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlglot
from sqlglot import exp

from headrace.errors import HeadraceError, first_line

COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.LT: operator.lt,
    exp.LTE: operator.le,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
}
_MIRRORED: dict[type, type] = {exp.LT: exp.GT, exp.LTE: exp.GTE, exp.GT: exp.LT, exp.GTE: exp.LTE}
BINARY: dict[type, Callable[[Any, Any], Any]] = {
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
    exp.Floor: "floor",
    exp.Ceil: "ceil",
    exp.ArraySize: "list_value_length",
}
_OF_SEVERAL: dict[type, str] = {
    exp.Coalesce: "coalesce",
    exp.Least: "min_element_wise",
    exp.Greatest: "max_element_wise",
}
_CASTS = {"DATE": pa.date32(), "TIMESTAMP": pa.timestamp("us"), "TEXT": pa.string(), "VARCHAR": pa.string()}
_CASTS |= dict.fromkeys(["INT", "BIGINT"], pa.int64()) | dict.fromkeys(["FLOAT", "DOUBLE"], pa.float64())
# The parts of a node that are read. One with any other, such as a cast's format, is refused.
_KNOWN_PARTS = {"this", "expression", "negate", "to", "is_string", "quoted", "table", "db", "catalog"}
_FURTHER_PARTS: dict[type, set[str]] = {
    **{kind: {"expressions", "ignore_nulls"} for kind in _OF_SEVERAL},
    exp.Case: {"ifs", "default"},
    exp.Round: {"decimals"},
}


def _null_if_zero(divisor: pc.Expression) -> pc.Expression:
    return pc.if_else(divisor == 0, pc.scalar(None), divisor)


class _Dialect(sqlglot.Dialect):
    class Tokenizer(sqlglot.Tokenizer):
        IDENTIFIERS = ['"', "`"]  # noqa: RUF012  the standard's quotes, and Spark's


class Expression:
    """`label` quotes the setting for messages, `columns` lists the columns that it reads, and `canonical` is the
    normalised SQL, for cache keys.
    """

    noun = "expression"

    def __init__(self, text: str, setting: str, *, like: str) -> None:
        self.label = f'{setting}="{text}"'
        try:
            tree = sqlglot.condition(text, dialect=_Dialect)
        except (sqlglot.errors.SqlglotError, RecursionError) as error:
            details = getattr(error.__cause__ or error, "errors", None)
            near_text = f" near `{details[0]['highlight']}`" if details and details[0].get("highlight") else ""
            raise HeadraceError(f"{self.label} is not an SQL {self.noun}{near_text}. Write it like: {like}") from None
        self._tree = exp.paren(tree).transform(_as_comparisons)
        self.columns = list(dict.fromkeys(map(column_name, self._tree.find_all(exp.Column))))
        self.canonical = tree.sql()

    def values(self, table: pa.Table) -> pa.Array:
        """Return its value for each row."""
        from pyarrow import dataset

        with self._explaining():
            columns = {"value": to_arrow(self._tree, table.schema)}
            return dataset.dataset(table).to_table(columns=columns, use_threads=False)["value"].combine_chunks()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            reason = first_line(error).replace("large_", "")
            raise HeadraceError(
                f"{self.label} cannot be applied: {reason}. Check the columns' types with `headrace describe`."
            ) from None


def column_name(column: exp.Column) -> str:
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
        ends = node.args["low"], node.args["high"]
        orders = [ends, ends[::-1]] if node.args.get("symmetric") else [ends]
        return _balanced_or([(node.this >= least).and_(node.this <= most) for least, most in orders])
    return node


def is_constant(node: Any) -> bool:
    return node.find(exp.Column) is None


def comparison_parts(node: Any) -> tuple[type, Any, Any]:
    """Return a comparison's operator, left side and right side, mirrored if that puts a constant on the right."""
    left, right = node.this.unnest(), node.expression.unnest()
    if is_constant(left):
        return _MIRRORED.get(type(node), type(node)), right, left
    return type(node), left, right


def _type_of(value: pc.Expression, schema: pa.Schema) -> pa.DataType:
    from pyarrow import dataset  # imports pandas, so only when there is a filter

    return dataset.dataset(schema.empty_table()).scanner(columns={"value": value}).projected_schema[0].type


def compare(comparison: type, left: Any, other: Any, schema: pa.Schema) -> pc.Expression:
    """Compare two SQL nodes as people mean it: a column of years with '2024', a month of '07' with 7."""
    column, value = to_arrow(left, schema), to_arrow(other, schema)
    column_type = schema.field(column_name(left)).type if isinstance(left, exp.Column) else _type_of(column, schema)
    if pa.types.is_null(column_type):
        return pc.scalar(pa.scalar(None, pa.bool_()))
    if column_type in (pa.string(), pa.large_string()):
        if other.is_number:
            column = column.cast(pa.float64())
        elif isinstance(other, exp.Boolean):
            column = column.cast(pa.bool_())
        elif isinstance(other, exp.Cast):
            column = column.cast(_cast_type(other))
    elif pa.types.is_timestamp(column_type) and is_constant(other):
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
    return COMPARISONS[comparison](column, value)


def _cast_type(node: exp.Cast) -> pa.DataType:
    if node.to.this.name not in _CASTS or node.to.expressions:
        raise ValueError(f"a cast to {node.to.sql()} is not supported; there are: {', '.join(_CASTS)}")
    return _CASTS[node.to.this.name]


def _unsupported(node: Any) -> ValueError:
    return ValueError(f"`{node.sql()}` is not supported; docs/data.md lists what is")


def to_arrow(node: Any, schema: pa.Schema) -> pc.Expression:
    """Translate an SQL node into an Arrow expression over `schema`. Raises ValueError for unsupported SQL."""
    node = node.unnest() if isinstance(node, exp.Paren) else node
    kind = type(node)
    if any(value for part, value in node.args.items() if part not in _KNOWN_PARTS | _FURTHER_PARTS.get(kind, set())):
        raise _unsupported(node)
    if kind is exp.Column:
        column, stored = pc.field(column_name(node)), schema.field(column_name(node)).type
        if pa.types.is_timestamp(stored) and stored.tz:
            return column.cast(pa.timestamp(stored.unit, "UTC"))
        is_small = pa.types.is_integer(stored) and stored.bit_width < 64  # arithmetic would overflow
        return column.cast(pa.int64()) if is_small else column
    if kind in (exp.Literal, exp.Boolean, exp.Null):
        value = node.to_py()
        if isinstance(value, int) and value >= 2**63:
            return pc.scalar(pa.scalar(value, pa.uint64()))
        return pc.scalar(float(value) if isinstance(value, Decimal) else value)
    if kind in COMPARISONS:
        return compare(*comparison_parts(node), schema)
    if kind in BINARY:
        return BINARY[kind](to_arrow(node.this, schema), to_arrow(node.expression, schema))
    if kind in _UNARY:
        operand = to_arrow(node.this, schema)
        if kind is exp.ArraySize and node.expression:
            raise _unsupported(node)
        if kind is exp.Length and pa.types.is_nested(_type_of(operand, schema)):
            return pc.list_value_length(operand)
        is_text_date = kind in (exp.Year, exp.Month, exp.Day) and _type_of(operand, schema) == pa.large_string()
        return getattr(pc, _UNARY[kind])(operand.cast(pa.timestamp("us")) if is_text_date else operand)
    if kind in _OF_SEVERAL:
        return getattr(pc, _OF_SEVERAL[kind])(*(to_arrow(own, schema) for own in (node.this, *node.expressions)))
    if kind is exp.Round:
        digits = int(node.args["decimals"].sql()) if node.args.get("decimals") else 0
        return pc.round(to_arrow(node.this, schema), digits, "half_towards_infinity")
    if kind is exp.Case:
        return _case(node, schema)
    if kind is exp.Cast:
        return to_arrow(node.this, schema).cast(_cast_type(node), safe=False)
    if kind is exp.Is:
        tested = to_arrow(node.this, schema)
        is_null = isinstance(node.expression, exp.Null)
        result = tested.is_null() if is_null else pc.coalesce(tested == to_arrow(node.expression, schema), False)
    elif kind in (exp.Like, exp.ILike) and node.expression.is_string:
        result = pc.match_like(to_arrow(node.this, schema), node.expression.name, ignore_case=kind is exp.ILike)
    else:
        raise _unsupported(node)
    return ~result if node.args.get("negate") else result


def _case(node: exp.Case, schema: pa.Schema) -> pc.Expression:
    result = to_arrow(node.args.get("default") or exp.null(), schema)
    for branch in reversed(node.args["ifs"]):
        holds = to_arrow(node.this.eq(branch.this) if node.this else branch.this, schema)
        result = pc.if_else(pc.coalesce(holds, False), to_arrow(branch.args["true"], schema), result)
    return result
