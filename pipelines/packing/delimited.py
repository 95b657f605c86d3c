"""Reads CSV and its relatives. What could be read in two ways is named, not guessed."""

import csv
import io
import re
from collections import Counter

import pyarrow as pa

from pipelines.core.errors import HeadraceError, suggest
from pipelines.packing.settings import Pack

Lines = list[tuple[int, list[str]]]  # each row's line number and cells

_DELIMITERS = ",;\t|"
_INTEGER = re.compile(r"[+-]?(0|[1-9]\d{0,17})", re.ASCII)  # 007 and very long numbers are identifiers
_FLOAT = re.compile(r"[+-]?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[+-]?\d+([,.'\u00a0\u202f ]\d{3})*([,.]\d+)?", re.ASCII)  # 1,5 or 1,234 or 1.234,5
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"}


def read_delimited(text: str, url: str, config: Pack) -> tuple[pa.Table, list[int]]:
    """The table, and each row's line."""
    lines, skipped, delimiter = io.StringIO(text, newline=None).readlines(), config.skip_lines, config.delimiter
    if hint := re.fullmatch(r"sep=(.)\n", "".join(lines[skipped : skipped + 1])):  # Excel's own first line
        delimiter, skipped = delimiter or hint[1], skipped + 1
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter and len(delimiter) != 1:
        raise HeadraceError(f"pack.delimiter={delimiter} must be one character, or `tab`.")
    header, rows = _split(lines, skipped, delimiter, url)
    names = _names(header, rows, url)
    if unknown := config.types.keys() - set(names.values()):
        raise HeadraceError(
            f"pack.types.{min(unknown)} is not a column of {url}. {suggest(min(unknown), names.values())}"
        )
    columns = {
        name: _column(name, [(line, cells[place]) for line, cells in rows], config.types.get(name), url)
        for place, name in names.items()
    }
    return pa.table(columns), [line for line, _ in rows]


def _parse(lines: list[str], skipped: int, delimiter: str, url: str) -> Lines:
    """Without blank rows, and without the repeats of the header that joining files leaves."""
    header_line = next((line for line in lines[skipped:] if line.strip()), "")
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(
        lines[skipped:], delimiter=delimiter, skipinitialspace=f"{delimiter} " in header_line, strict=True
    )
    rows: Lines = []
    line = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not (rows and len(cells) > 1 and cells == rows[0][1]):
                rows.append((line, cells))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise HeadraceError(f"Line {line} of {url} has a stray or unclosed quote ({error}).") from None
    if len(rows) < 2:
        raise HeadraceError(f"{url} has no rows below its header.")
    (first, header), width = rows[0], len(rows[0][1])
    for line, cells in rows[1:]:
        if len(cells) < len("\0".join(header).rstrip("\0 ").split("\0")) or any(map(str.strip, cells[width:])):
            raise HeadraceError(
                f"Line {line} of {url} has {len(cells)} fields, but the header on line {first} has {width}. Quote text "
                "that holds the delimiter; if a title stands above the header, pass it with pack.skip_lines."
            )
    return [(line, (cells + [""] * width)[:width]) for line, cells in rows]


def _split(lines: list[str], skipped: int, delimiter: str | None, url: str) -> tuple[tuple[int, list[str]], Lines]:
    header_line = re.sub(r'"[^"]*"', "", next((line for line in lines[skipped:] if line.strip()), ""))
    candidates = (
        [delimiter] if delimiter else sorted((d for d in _DELIMITERS if d in header_line), key=header_line.count)
    )
    if not candidates:  # one column, unless the first line is a title above other delimiters
        below = [line for line in lines[skipped:] if line.strip()][1:]
        candidates = [next((d for d in _DELIMITERS if below and all(d in line for line in below[:2])), ",")]
    readings, failure = {}, None
    for candidate in candidates:
        try:
            readings[candidate] = _parse(lines, skipped, candidate, url)
        except HeadraceError as error:
            failure = error
    if len(readings) > 1:
        raise HeadraceError(
            f"{url} reads with {' and with '.join(map(repr, readings))} between fields. Set pack.delimiter."
        )
    if failure and not readings:
        raise failure
    ((header, *rows),) = readings.values()
    return header, rows


def _names(header: tuple[int, list[str]], rows: Lines, url: str) -> dict[int, str]:
    """By place. Columns with neither a name nor a value are dropped."""
    line, names = header[0], {}
    for place, name in enumerate(map(str.strip, header[1])):
        if name:
            names[place] = name
        elif any(cells[place].strip() for _, cells in rows):
            if place:
                raise HeadraceError(
                    f"Column {place + 1} of {url} has values but no name on line {line}. Name it; if that line is "
                    "a title, pass it with pack.skip_lines."
                )
            names[place] = "index"  # pandas writes its index with no name
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise HeadraceError(f"Line {line} of {url} names the column {twice[0]} twice. Rename one.")
    for place, name in names.items():
        if (_FLOAT.fullmatch(name) and len(names) < 4) or any(
            cells[place] == name for _, cells in rows[:1000] if len(names) == 2
        ):
            raise HeadraceError(f"Line {line} of {url} looks like data ({name}). Add a header that names the columns.")
    return names


def _column(name: str, cells: list[tuple[int, str]], kind: str | None, url: str) -> pa.Array:
    """Numbers if every value is plainly one, else text. An empty cell is null."""
    filled = [(line, cell.strip()) for line, cell in cells if cell.strip()]
    given = [(line, cell) for line, cell in filled if cell.lower() not in _MISSING]
    if kind is None:
        plain = sum(bool(_FLOAT.fullmatch(cell)) for _, cell in given)
        odd = [pair for pair in given if not (_FLOAT.fullmatch(pair[1]) or _GROUPED.fullmatch(pair[1]))]
        codes = any(cell.isdigit() and not _FLOAT.fullmatch(cell) for _, cell in given)  # such as 007
        numeric = given and not codes and len(odd) <= max(plain >= 3, plain // 10)
        unclear = [*odd, *(pair for pair in filled if not _FLOAT.fullmatch(pair[1]))]
        if not all(_INTEGER.fullmatch(cell) for _, cell in given):  # a float would lose their digits
            unclear += [pair for pair in given if _INTEGER.fullmatch(pair[1]) and abs(int(pair[1])) > 2**53]
        if numeric and unclear:
            raise HeadraceError(
                f"Column {name} of {url} holds numbers, but line {unclear[0][0]} has `{unclear[0][1][:60]}`. Mend it, "
                f"or keep the column as written with pack.types.{name}=text; =integer or =float reads NA as missing."
            )
        kind = "text" if not numeric else "integer" if all(_INTEGER.fullmatch(cell) for _, cell in given) else "float"
    if kind == "text":
        return pa.array([cell if cell.strip() else None for _, cell in cells], pa.string())
    values: dict[int, float] = {}
    for line, cell in given:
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
