"""Gives a column of CSV cells its type. A column that could be read in two ways is an error, never a guess."""

import re
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError

_INTEGER = r"[+-]?(0|[1-9]\d{0,17})"  # 007 and very long numbers are identifiers
FLOAT = re.compile(r"[+-]?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_GROUPED = "[+-]?\\d+([,.'\u00a0\u202f ]\\d{3})*([,.]\\d+)?"  # 1,5 or 1,234 or 1.234,5
_INFINITE = r"[+-]?inf(inity)?"
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"}


class CellCensus:
    """Counts the sorts of cell in a column, a chunk at a time, and keeps the first of each sort for messages."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._first: dict[str, tuple[int, str]] = {}

    def add(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        trimmed = pc.utf8_trim_whitespace(pa.array(cells, pa.large_string()))
        lower = pc.utf8_lower(trimmed)

        def matching(pattern: str) -> pa.Array:
            return pc.match_substring_regex(lower, f"^({pattern})$")

        def note(sort: str, is_of_sort: pa.Array) -> None:
            self.counts[sort] += is_of_sort.true_count
            if is_of_sort.true_count and sort not in self._first:
                row = pc.index(is_of_sort, True).as_py()
                self._first[sort] = lines[row], trimmed[row].as_py()

        plain, integer, infinite = matching(FLOAT.pattern), matching(_INTEGER), matching(_INFINITE)
        not_plain = pc.invert(pc.or_(pc.or_(plain, infinite), matching("nan|")))
        other = pc.and_not(not_plain, pc.is_in(lower, pa.array(_MISSING, lower.type)))
        integers = pc.utf8_ltrim(pc.if_else(integer, lower, "0"), "+-").cast(pa.int64())
        note("filled", pc.not_equal(lower, ""))
        note("plain", plain)
        note("fraction", pc.or_(pc.and_not(plain, integer), infinite))
        note("beyond floats", pc.greater(integers, 2**53))
        note("not plain", not_plain)  # markers such as NA, and the sorts below
        note("other", other)
        note("word", pc.and_not(other, matching(_GROUPED)))
        note("code", pc.and_(other, pc.utf8_is_digit(lower)))  # such as 007

    def kind(self, name: str, url: str) -> str:
        """Return "integer" or "float" if every cell is plainly one, and "text" if the column is not mostly numbers.

        Raises for anything in between.
        """
        counts = self.counts
        most_words = max(1, counts["plain"] // 10) if counts["plain"] >= 3 else 0
        if not (counts["plain"] or counts["other"]) or counts["code"] or counts["word"] > most_words:
            return "text"
        unclear = self._first.get("word") or self._first.get("not plain")
        if counts["fraction"]:  # a float column would lose the digits of large integers
            unclear = unclear or self._first.get("beyond floats")
        if unclear:
            line, cell = unclear
            raise HeadraceError(
                f"Column {name} of {url} holds numbers, but line {line} has `{cell[:60]}`. Mend it, or keep the "
                f"column as written with pack.types.{name}=text; =integer or =float reads NA as missing."
            )
        return "float" if counts["fraction"] else "integer"


def typed_column(name: str, lines: Sequence[int], cells: Sequence[str], kind: str, url: str) -> pa.Array:
    """Build a column of this kind. An empty cell is null, and so is a marker such as NaN or NA among numbers."""
    if kind == "text":
        return pa.array([cell if cell.strip() else None for cell in cells], pa.string())
    parse, arrow_type = (int, pa.int64()) if kind == "integer" else (float, pa.float64())
    values = []
    for line, cell in zip(lines, map(str.strip, cells), strict=True):
        try:
            values.append(None if cell.lower() in _MISSING else parse(cell))
        except ValueError:
            raise HeadraceError(f"Line {line} of {url} has `{cell}` in {name}, which is no {kind}.") from None
    try:
        return pa.array(values, arrow_type)
    except OverflowError:
        raise HeadraceError(
            f"Column {name} of {url} has numbers too large for 64 bits. Use pack.types.{name}=text."
        ) from None
