"""Reads CSV and its relatives. Input that could be read in two ways is an error, never a guess."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from headrace.config.command_settings import Pack
from headrace.config.pipeline_settings import Auto
from headrace.convert.cell_types import FLOAT, typed_column
from headrace.errors import HeadraceError, suggest

Lines = list[tuple[int, list[str]]]  # each row's line number and cells

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 10


class _Reading(NamedTuple):
    """One way to read a file."""

    names: dict[int, str]  # of the columns, by offset
    rows: Lines
    notes: list[str]


def read_delimited(text: str, url: str, config: Pack) -> tuple[pa.Table, list[int], list[str]]:
    """Return the table, the line number on which each of its rows begins, and any remarks for the user."""
    lines, skipped, delimiter = io.StringIO(text, newline=None).readlines(), config.skip_lines, config.delimiter
    if hint := re.fullmatch(r"sep=(.)\n", "".join(lines[skipped : skipped + 1])):  # Excel's own first line
        delimiter, skipped = delimiter or hint[1], skipped + 1
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter and len(delimiter) != 1:
        raise HeadraceError(f"pack.delimiter={delimiter} must be one character, or `tab`.")
    names, rows, notes = _below_any_title(lines, skipped, delimiter, config.quoting, url)
    if unknown := config.types.keys() - set(names.values()):
        raise HeadraceError(
            f"pack.types.{min(unknown)} is not a column of {url}. {suggest(min(unknown), names.values())}"
        )
    columns = {
        name: typed_column(name, [(line, cells[offset]) for line, cells in rows], config.types.get(name), url)
        for offset, name in names.items()
    }
    return pa.table(columns), [line for line, _ in rows], notes


def _below_any_title(lines: list[str], skipped: int, delimiter: str | None, quoting: bool | Auto, url: str) -> _Reading:
    """Read the file. If that fails and its first lines look like a title, read it from below those."""
    try:
        return _read(lines, skipped, delimiter, quoting, url)
    except HeadraceError:
        for first in range(skipped + 1, min(skipped + _MOST_TITLE_LINES, len(lines) - 2) + 1):
            if _is_title(lines[skipped:first], lines[first], delimiter):
                with suppress(HeadraceError):
                    reading = _read(lines, first, delimiter, quoting, url)
                    if _is_more_than_one_column(reading, lines[first - 1]):
                        note = f"Took line {first + 1} for the header, and `{lines[skipped].strip()[:60]}` for a title."
                        return reading._replace(notes=[note, *reading.notes])
        raise


def _is_more_than_one_column(reading: _Reading, line_above: str) -> bool:
    """Return False if the title could be the name of a single column, whose every text has the same delimiters."""
    is_set_off = not line_above.strip() or line_above.rstrip("\n")[-1] in _DELIMITERS
    return is_set_off or any(FLOAT.fullmatch(cell.strip()) for _, cells in reading.rows[:100] for cell in cells)


def _is_title(above: list[str], header: str, delimiter: str | None) -> bool:
    """Return whether each line has just one cell or, if a blank line follows them, fewer cells than the header."""
    delimiter = delimiter or _likely_delimiters([header])[-1]
    *counts, width = (
        sum(bool(cell.strip()) for cell in next(csv.reader([line], delimiter=delimiter))) for line in [*above, header]
    )
    return width > 1 and max(counts) < (2 if counts[-1] else width)


def _parse_with_quoting(
    lines: list[str], skipped: int, delimiter: str, quoting: bool | Auto, url: str
) -> tuple[Lines, list[str]]:
    """As `_parse`, with any remark. A TSV may have quoting or none, so with `auto` both readings of it are tried."""
    if quoting != "auto" or delimiter != "\t" or not any('"' in line for line in lines):
        return _parse(lines, skipped, delimiter, bool(quoting), url), []
    try:
        plain = _parse(lines, skipped, delimiter, False, url)
    except HeadraceError:
        return _parse(lines, skipped, delimiter, True, url), []
    try:
        quoted = _parse(lines, skipped, delimiter, True, url)
    except HeadraceError:
        return plain, []
    if len(quoted) != len(plain):
        line = next(cells[0] for cells, other in zip(plain, [*quoted, None], strict=False) if cells != other)
        raise HeadraceError(
            f"A quote on line {line} of {url} either joins several lines into one cell, or is just text. Set "
            "pack.quoting to true or to false."
        )
    with_quotes = [cell.strip() for _, cells in plain for cell in cells if '"' in cell]
    if not all(cell.startswith('"') for cell in with_quotes):  # a writer that quotes would have quoted that cell
        return plain, []
    is_sure = any('""' in cell for cell in with_quotes) or plain[0] != quoted[0]
    return quoted, [] if is_sure else ["Removed the quotes around whole cells. pack.quoting=false keeps them."]


def _parse(lines: list[str], skipped: int, delimiter: str, quoting: bool, url: str) -> Lines:
    """Split lines into cells, and return the header and then the rows, all of the header's width.

    Blank rows are dropped, and so are the repeats of the header that joining files leaves.
    """
    header_line = next((line for line in lines[skipped:] if line.strip()), "")
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(
        lines[skipped:],
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in header_line,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
    )
    rows: Lines = []
    line = skipped + 1
    try:
        for cells in reader:
            repeats_header = rows and len(cells) > 1 and cells == rows[0][1]
            if any(map(str.strip, cells)) and not repeats_header:
                rows.append((line, cells))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise HeadraceError(
            f"Line {line} of {url} has a stray or unclosed quote ({error}). "
            "If quotes are just text, set pack.quoting=false."
        ) from None
    if len(rows) < 2:
        raise HeadraceError(f"{url} has no rows below its header.")
    (first, header), width = rows[0], len(rows[0][1])
    least_width = len("\0".join(header).rstrip("\0 ").split("\0"))  # a row may omit unnamed columns at the end
    for line, cells in rows[1:]:
        if len(cells) < least_width or any(map(str.strip, cells[width:])):
            raise HeadraceError(
                f"Line {line} of {url} has {len(cells)} fields, but the header on line {first} has {width}. Quote text "
                "that holds the delimiter; if a title stands above the header, pass it with pack.skip_lines."
            )
    return [(line, (cells + [""] * width)[:width]) for line, cells in rows]


def _likely_delimiters(lines: list[str]) -> list[str]:
    """Return the delimiters that the header has outside quotes, the commonest last, or one guess if it has none."""
    non_blank = [line for line in lines if line.strip()]
    header_line = re.sub(r'"[^"]*"', "", non_blank[0]) if non_blank else ""
    if in_header := [delimiter for delimiter in _DELIMITERS if delimiter in header_line]:
        return sorted(in_header, key=header_line.count)
    # There is one column, unless the first line is a title above lines with a delimiter.
    below = non_blank[1:3]
    for delimiter in _DELIMITERS:
        if below and all(delimiter in line for line in below):
            return [delimiter]
    return [","]


def _read(lines: list[str], skipped: int, delimiter: str | None, quoting: bool | Auto, url: str) -> _Reading:
    """Parse with the given delimiter, or else with the only likely one that works. Raises if several work."""
    candidates = [delimiter] if delimiter else _likely_delimiters(lines[skipped:])
    readings, failure = {}, None
    for candidate in candidates:
        try:
            readings[candidate] = _parse_with_quoting(lines, skipped, candidate, quoting, url)
        except HeadraceError as error:
            failure = error
    if len(readings) > 1:
        raise HeadraceError(
            f"{url} reads with {' and with '.join(map(repr, readings))} between fields. Set pack.delimiter."
        )
    if failure and not readings:
        raise failure
    (((header, *rows), notes),) = readings.values()
    return _Reading(_column_names(header, rows, url), rows, notes)


def _column_names(header: tuple[int, list[str]], rows: Lines, url: str) -> dict[int, str]:
    """Return the columns' names by offset, dropping columns with neither a name nor a value.

    Raises if a name is missing or doubled, or if the header looks like a row of data.
    """
    line, names = header[0], {}
    for offset, name in enumerate(map(str.strip, header[1])):
        if name:
            names[offset] = name
        elif any(cells[offset].strip() for _, cells in rows):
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
        recurs_as_value = len(names) == 2 and any(cells[offset] == name for _, cells in rows[:1000])
        if is_number or recurs_as_value:
            raise HeadraceError(f"Line {line} of {url} looks like data ({name}). Add a header that names the columns.")
    return names
