"""Gives a column of CSV cells its type. A column that could be read in two ways is an error, never a guess."""

import re

import pyarrow as pa

from headrace.errors import HeadraceError

_INTEGER = re.compile(r"[+-]?(0|[1-9]\d{0,17})", re.ASCII)  # 007 and very long numbers are identifiers
FLOAT = re.compile(r"[+-]?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[+-]?\d+([,.'\u00a0\u202f ]\d{3})*([,.]\d+)?", re.ASCII)  # 1,5 or 1,234 or 1.234,5
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"}
_INFINITE = re.compile(r"[+-]?inf(inity)?", re.I)


def typed_column(name: str, cells: list[tuple[int, str]], kind: str | None, url: str) -> pa.Array:
    """Build a column from (line, cell) pairs, as `kind` or else as the kind that its values show.

    An empty cell is null. So is NaN among numbers, and any marker such as NA if `kind` asks for numbers.
    """
    non_empty = [(line, cell.strip()) for line, cell in cells if cell.strip()]
    present = [(line, cell) for line, cell in non_empty if cell.lower() not in _MISSING]
    if kind is None:
        kind = _infer_kind(name, non_empty, present, url)
    if kind == "text":
        return pa.array([cell if cell.strip() else None for _, cell in cells], pa.string())
    values: dict[int, float] = {}
    for line, cell in present:
        try:
            values[line] = int(cell) if kind == "integer" else float(cell)
        except ValueError:
            raise HeadraceError(f"Line {line} of {url} has `{cell}` in {name}, which is no {kind}.") from None
    try:
        return pa.array([values.get(line) for line, _ in cells], pa.int64() if kind == "integer" else pa.float64())
    except OverflowError:
        raise HeadraceError(
            f"Column {name} of {url} has numbers too large for 64 bits. Use pack.types.{name}=text."
        ) from None


def _infer_kind(name: str, non_empty: list[tuple[int, str]], present: list[tuple[int, str]], url: str) -> str:
    """Return "integer" or "float" if every cell is plainly one, and "text" if the column is not mostly numbers.

    Raises for anything in between. `present` is `non_empty` without markers such as NA.
    """
    is_infinite = any(_INFINITE.fullmatch(cell) for _, cell in present)
    non_empty, present = (
        [(line, cell) for line, cell in cells if cell.lower() != "nan" and not _INFINITE.fullmatch(cell)]
        for cells in (non_empty, present)
    )
    num_plain = sum(bool(FLOAT.fullmatch(cell)) for _, cell in present)
    not_numbers = [(line, cell) for line, cell in present if not (FLOAT.fullmatch(cell) or _GROUPED.fullmatch(cell))]
    has_codes = any(cell.isdigit() and not FLOAT.fullmatch(cell) for _, cell in present)  # such as 007
    most_strays = max(1, num_plain // 10) if num_plain >= 3 else 0
    if not present or has_codes or len(not_numbers) > most_strays:
        return "text"
    all_integers = not is_infinite and all(_INTEGER.fullmatch(cell) for _, cell in present)
    unclear = not_numbers + [(line, cell) for line, cell in non_empty if not FLOAT.fullmatch(cell)]
    if not all_integers:  # a float column would lose the digits of large integers
        unclear += [(line, cell) for line, cell in present if _INTEGER.fullmatch(cell) and abs(int(cell)) > 2**53]
    if unclear:
        line, cell = unclear[0]
        raise HeadraceError(
            f"Column {name} of {url} holds numbers, but line {line} has `{cell[:60]}`. Mend it, "
            f"or keep the column as written with pack.types.{name}=text; =integer or =float reads NA as missing."
        )
    return "integer" if all_integers else "float"
