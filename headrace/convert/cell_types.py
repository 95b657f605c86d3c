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


class Column:
    """Counts the sorts of cell in a column, a chunk at a time, and keeps the first of each sort for messages."""

    def __init__(self, name: str, url: str) -> None:
        self.name, self._url, self.counts = name, url, Counter[str]()
        self._first: dict[str, str] = {}

    def count(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        lower = pc.utf8_lower(pc.utf8_trim_whitespace(pa.array(cells, pa.large_string())))

        def matching(pattern: str) -> pa.Array:
            return pc.match_substring_regex(lower, f"^({pattern})$")

        plain, integer, infinite = matching(FLOAT.pattern), matching(_INTEGER), matching(_INFINITE)
        not_plain = pc.invert(pc.or_(pc.or_(plain, infinite), matching("nan|")))
        other = pc.and_not(not_plain, pc.is_in(lower, pa.array(_MISSING, lower.type)))
        integers = pc.utf8_ltrim(pc.if_else(integer, lower, "0"), "+-").cast(pa.int64())
        sorts = {
            "filled": pc.not_equal(lower, ""),
            "plain": plain,
            "fraction": pc.or_(pc.and_not(plain, integer), infinite),
            "beyond floats": pc.greater(integers, 2**53),
            "not plain": not_plain,  # markers such as NA, and the sorts below
            "other": other,
            "word": pc.and_not(other, matching(_GROUPED)),
            "code": pc.and_(other, pc.utf8_is_digit(lower)),  # such as 007
        }
        for sort, is_of_sort in sorts.items():
            self.counts[sort] += is_of_sort.true_count
            if is_of_sort.true_count and sort not in self._first:
                row = pc.index(is_of_sort, True).as_py()
                self._first[sort] = f"line {lines[row]} has `{cells[row].strip()[:60]}`"

    def kind(self) -> str:
        """Return "integer" or "float" if every cell is plainly one, and "text" if few are. Raise for the rest."""
        counts = self.counts
        most_words = max(1, counts["plain"] // 10) if counts["plain"] >= 3 else 0
        if not (counts["plain"] or counts["other"]) or counts["code"] or counts["word"] > most_words:
            return "text"
        loses_digits = counts["fraction"] and self._first.get("beyond floats")
        if unclear := self._first.get("word") or self._first.get("not plain") or loses_digits:
            raise HeadraceError(
                f"Column {self.name} of {self._url} holds numbers, but {unclear}. Mend it, or keep the column as "
                f"written with pack.types.{self.name}=text; =integer or =float reads NA as missing."
            )
        return "float" if counts["fraction"] else "integer"

    def array(self, lines: Sequence[int], cells: Sequence[str], kind: str) -> pa.Array:
        """Convert a chunk's cells. An empty cell is null, and so is a marker such as NaN or NA among numbers."""
        if kind == "text":
            return pa.array([cell if cell.strip() else None for cell in cells], pa.string())
        parse, arrow_type = (int, pa.int64()) if kind == "integer" else (float, pa.float64())
        values = []
        try:
            for cell in map(str.strip, cells):
                values.append(None if cell.lower() in _MISSING else parse(cell))
            return pa.array(values, arrow_type)
        except ValueError:
            problem = f"Line {lines[len(values)]} of {self._url} has `{cell}` in {self.name}, which is no {kind}."
        except OverflowError:
            problem = f"Column {self.name} of {self._url} has numbers too large for 64 bits."
        raise HeadraceError(f"{problem} Use pack.types.{self.name}=text.")
