"""Reads CSV and its relatives. Input that could be read in two ways is an error, never a guess."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from headrace.config.command_settings import Pack
from headrace.config.section import Auto
from headrace.convert.cell_types import FLOAT, CellCensus, typed_column
from headrace.convert.lines import Lines, in_chunks
from headrace.errors import HeadraceError, suggest

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 10


class _Dialect(NamedTuple):
    skipped: int  # lines above the header
    delimiter: str
    quoting: bool


class _Reading(NamedTuple):
    """What a pass over the whole file in one dialect has found."""

    dialect: _Dialect
    header_line: int
    header: list[str]
    first_rows: list[list[str]]
    num_rows: int
    columns: list[CellCensus]
    notes: Sequence[str] = ()


def read_delimited(lines: Lines, url: str, config: Pack) -> tuple[Iterator[tuple[pa.Table, list[str]]], list[str]]:
    """Return the rows in chunks, with the line on which each begins ("line 3"), and any remarks for the user.

    One pass finds the dialect and the columns' types, which the last line may decide, and another gives the rows.
    """
    skipped, delimiter = config.skip_lines, config.delimiter
    if hint := re.fullmatch(r"sep=(.)\n", next(islice(lines, skipped, None), "")):  # Excel's own first line
        delimiter, skipped = delimiter or hint[1], skipped + 1
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter and len(delimiter) != 1:
        raise HeadraceError(f"pack.delimiter={delimiter} must be one character, or `tab`.")
    reading = _below_any_title(lines, skipped, delimiter, config.quoting, url)
    names = _column_names(reading, url)
    if unknown := config.types.keys() - set(names.values()):
        raise HeadraceError(
            f"pack.types.{min(unknown)} is not a column of {url}. {suggest(min(unknown), names.values())}"
        )
    kinds = {at: config.types.get(name) or reading.columns[at].kind(name, url) for at, name in names.items()}

    def chunks() -> Iterator[tuple[pa.Table, list[str]]]:
        for numbers, rows in in_chunks(islice(_rows(lines, reading.dialect, url), 1, None)):
            cells = list(zip(*rows, strict=True))
            columns = {name: typed_column(name, numbers, cells[at], kinds[at], url) for at, name in names.items()}
            yield pa.table(columns), [f"line {number}" for number in numbers]

    return chunks(), list(reading.notes)


def _below_any_title(lines: Lines, skipped: int, delimiter: str | None, quoting: bool | Auto, url: str) -> _Reading:
    """Read the file. If that fails and its first lines look like a title, read it from below those."""
    try:
        return _read(lines, skipped, delimiter, quoting, url)
    except HeadraceError:
        top = list(islice(lines, skipped, skipped + _MOST_TITLE_LINES + 2))
        for count in range(1, len(top) - 1):
            if _is_title(top[:count], top[count], delimiter):
                with suppress(HeadraceError):
                    reading = _read(lines, skipped + count, delimiter, quoting, url)
                    if _is_more_than_one_column(reading, top[count - 1]):
                        note = (
                            f"Took line {skipped + count + 1} for the header, and `{top[0].strip()[:60]}` for a title."
                        )
                        return reading._replace(notes=[note])
        raise


def _is_more_than_one_column(reading: _Reading, line_above: str) -> bool:
    """Return False if the title could be the name of a single column, whose every text has the same delimiters."""
    is_set_off = not line_above.strip() or line_above.rstrip("\n")[-1] in _DELIMITERS
    return is_set_off or any(FLOAT.fullmatch(cell.strip()) for cells in reading.first_rows[:100] for cell in cells)


def _is_title(above: list[str], header: str, delimiter: str | None) -> bool:
    """Return whether each line has just one cell or, if a blank line follows them, fewer cells than the header."""
    delimiter = delimiter or _likely_delimiters([header])[-1]
    *counts, width = (
        sum(bool(cell.strip()) for cell in next(csv.reader([line], delimiter=delimiter))) for line in [*above, header]
    )
    return width > 1 and max(counts) < (2 if counts[-1] else width)


def _survey_with_quoting(lines: Lines, skipped: int, delimiter: str, quoting: bool | Auto, url: str) -> _Reading:
    """A TSV may have quoting or none, so with `auto` both readings of it are tried."""
    if quoting != "auto" or delimiter != "\t" or not any('"' in line for line in lines):
        return _survey(lines, _Dialect(skipped, delimiter, bool(quoting)), url)
    with_quoting = _Dialect(skipped, delimiter, True)
    try:
        plain = _survey(lines, _Dialect(skipped, delimiter, False), url)
    except HeadraceError:
        return _survey(lines, with_quoting, url)
    try:
        quoted = _survey(lines, with_quoting, url)
    except HeadraceError:
        return plain
    return _with_or_without_quoting(lines, plain, quoted, url)


def _with_or_without_quoting(lines: Lines, plain: _Reading, quoted: _Reading, url: str) -> _Reading:
    """Choose between two readings that both fit, by whether a writer that quotes could have made the file."""

    def cells_with(mark: str, reading: _Reading) -> Iterator[tuple[int, int, str]]:
        for line, cells, _ in _rows(lines, reading.dialect, url):
            yield from ((line, at, cell.strip()) for at, cell in enumerate(cells) if mark in cell)

    def undecided(line: int, does: str) -> HeadraceError:
        return HeadraceError(
            f"A quote on line {line} of {url} either {does}, or is just text. Set pack.quoting to true or to false."
        )

    if quoted.num_rows != plain.num_rows:
        line, _, _ = next(cells_with("\n", quoted), None) or next(cells_with('"', plain))
        raise undecided(line, "joins several lines into one cell")
    is_sure, counts = plain.header != quoted.header, Counter[int]()
    needless: dict[int, int] = {}  # by column, the first line with a cell that no writer has cause to quote
    for line, at, cell in cells_with('"', plain):
        if not cell.startswith('"'):  # a writer that quotes would have quoted that cell
            return plain
        is_sure = is_sure or '""' in cell
        counts[at] += 1
        if not re.search("[,;]", cell):
            needless.setdefault(at, line)
    for at, line in needless.items():
        if not is_sure and counts[at] < plain.columns[at].counts["filled"]:  # some writers quote all of a column
            raise undecided(line, "encloses its cell")
    return quoted


def _survey(lines: Lines, dialect: _Dialect, url: str) -> _Reading:
    """Go through the file in one dialect. Raises if it does not fit."""
    rows = _rows(lines, dialect, url)
    header_line, header, _ = next(rows, (0, [], 0))
    columns, num_rows = [CellCensus() for _ in header], 0
    first_rows: list[list[str]] = []
    for numbers, chunk in in_chunks(rows):
        first_rows, num_rows = first_rows or chunk[:1000], num_rows + len(chunk)
        for column, cells in zip(columns, zip(*chunk, strict=True), strict=True):
            column.add(numbers, cells)
    if not num_rows:
        raise HeadraceError(f"{url} has no rows below its header.")
    return _Reading(dialect, header_line, header, first_rows, num_rows, columns)


def _rows(lines: Lines, dialect: _Dialect, url: str) -> Iterator[tuple[int, list[str], int]]:
    """Yield the header and then the rows, all of its width, each as its line number, cells and number of characters.

    Blank rows are dropped, and so are the repeats of the header that joining files leaves.
    """
    skipped, delimiter, quoting = dialect
    header_text = next(filter(str.strip, islice(lines, skipped, None)), "")
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(
        islice(lines, skipped, None),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in header_text,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
    )
    header: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            repeats_header = len(cells) > 1 and cells == header
            if (text := "".join(cells)).strip() and not repeats_header:
                if not header:
                    header, header_line, width = cells, line, len(cells)
                    least_width = len("\0".join(header).rstrip("\0 ").split("\0"))  # unnamed last columns may be absent
                elif len(cells) != width:
                    if len(cells) < least_width or any(map(str.strip, cells[width:])):
                        raise HeadraceError(
                            f"Line {line} of {url} has {len(cells)} fields, but the header on line {header_line} has "
                            f"{width}. Quote text that holds the delimiter; if a title stands above the header, pass "
                            "it with pack.skip_lines."
                        )
                    cells = (cells + [""] * width)[:width]
                yield line, cells, len(text) + width
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise HeadraceError(
            f"Line {line} of {url} has a stray or unclosed quote ({error}). "
            "If quotes are just text, set pack.quoting=false."
        ) from None


def _likely_delimiters(lines: Iterable[str]) -> list[str]:
    """Return the delimiters that the header has outside quotes, the commonest last, or one guess if it has none."""
    non_blank = list(islice(filter(str.strip, lines), 3))
    header_line = re.sub(r'"[^"]*"', "", non_blank[0]) if non_blank else ""
    if in_header := [delimiter for delimiter in _DELIMITERS if delimiter in header_line]:
        return sorted(in_header, key=header_line.count)
    # There is one column, unless the first line is a title above lines with a delimiter.
    below = non_blank[1:]
    for delimiter in _DELIMITERS:
        if below and all(delimiter in line for line in below):
            return [delimiter]
    return [","]


def _read(lines: Lines, skipped: int, delimiter: str | None, quoting: bool | Auto, url: str) -> _Reading:
    """Parse with the given delimiter, or else with the only likely one that works. Raises if several work."""
    candidates = [delimiter] if delimiter else _likely_delimiters(islice(lines, skipped, None))
    readings, failure = {}, None
    for candidate in candidates:
        try:
            readings[candidate] = _survey_with_quoting(lines, skipped, candidate, quoting, url)
        except HeadraceError as error:
            failure = error
    if len(readings) > 1:
        raise HeadraceError(
            f"{url} reads with {' and with '.join(map(repr, readings))} between fields. Set pack.delimiter."
        )
    if failure and not readings:
        raise failure
    (reading,) = readings.values()
    _column_names(reading, url)  # a header that is none may be a title
    return reading


def _column_names(reading: _Reading, url: str) -> dict[int, str]:
    """Return the columns' names by offset, dropping columns with neither a name nor a value.

    Raises if a name is missing or doubled, or if the header looks like a row of data.
    """
    line, names = reading.header_line, {}
    for offset, name in enumerate(map(str.strip, reading.header)):
        if name:
            names[offset] = name
        elif reading.columns[offset].counts["filled"]:
            if offset:
                raise HeadraceError(
                    f"Column {offset + 1} of {url} has values but no name on line {line}. Name it; if that line is "
                    "a title, pass it with pack.skip_lines."
                )
            names[offset] = "index"  # pandas writes its index with no name
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise HeadraceError(f"Line {line} of {url} names the column {twice[0]} twice. Rename one.")
    for offset, name in names.items():
        is_number = len(names) < 4 and FLOAT.fullmatch(name)
        recurs_as_value = len(names) == 2 and any(cells[offset] == name for cells in reading.first_rows)
        if is_number or recurs_as_value:
            raise HeadraceError(f"Line {line} of {url} looks like data ({name}). Add a header that names the columns.")
    return names
