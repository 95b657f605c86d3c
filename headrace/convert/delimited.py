"""Reads CSV and its relatives. Input that could be read in two ways is an error, never a guess."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from headrace.config.command_settings import Pack
from headrace.config.section import Auto
from headrace.convert.cell_types import FLOAT, Column
from headrace.convert.lines import Lines, in_chunks
from headrace.errors import HeadraceError, suggest

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 10


class _Reading:
    """What a pass over the whole file in one dialect has found, below `skipped` lines. Raises if it does not fit."""

    def __init__(self, lines: Lines, skipped: int, delimiter: str, quoting: bool) -> None:
        self.lines, self.skipped, self.delimiter, self.quoting = lines, skipped, delimiter, quoting
        rows = self.rows()
        self.header_line, self.header, _ = next(rows, (0, [], 0))
        self.columns, self.num_rows = [Column(name.strip(), lines.url) for name in self.header], 0
        for numbers, chunk in in_chunks(rows):
            if not self.num_rows:
                self.first_rows = chunk[:1000]
            self.num_rows += len(chunk)
            for column, cells in zip(self.columns, zip(*chunk, strict=True), strict=True):
                column.count(numbers, cells)
        if not self.num_rows:
            raise HeadraceError(f"{lines.url} has no rows below its header.")

    def rows(self) -> Iterator[tuple[int, list[str], int]]:
        """Yield the header and then the rows, all of its width, each as its line number, cells and characters.

        Blank rows are dropped, and so are the repeats of the header that joining files leaves.
        """
        header_text = next(filter(str.strip, islice(self.lines, self.skipped, None)), "")
        csv.field_size_limit(2**31 - 1)
        reader = csv.reader(
            islice(self.lines, self.skipped, None),
            delimiter=self.delimiter,
            skipinitialspace=f"{self.delimiter} " in header_text,
            strict=True,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
        )
        header: list[str] = []
        line = self.skipped + 1
        try:
            for cells in reader:
                repeats_header = len(cells) > 1 and cells == header
                if (text := "".join(cells)).strip() and not repeats_header:
                    header = header or cells
                    fitted = cells if len(cells) == len(header) else self._fitted(line, cells)
                    yield line, fitted, len(text) + len(header)
                line = self.skipped + reader.line_num + 1
        except csv.Error as error:
            raise HeadraceError(
                f"Line {line} of {self.lines.url} has a stray or unclosed quote ({error}). "
                "If quotes are just text, set pack.quoting=false."
            ) from None

    def _fitted(self, line: int, cells: list[str]) -> list[str]:
        """A row may lack the last columns if they have no name, and may have blank cells beyond them."""
        width = len(self.header)
        if any(map(str.strip, self.header[len(cells) :] + cells[width:])):
            raise HeadraceError(
                f"Line {line} of {self.lines.url} has {len(cells)} fields, but the header on line {self.header_line} "
                f"has {width}. Quote text that holds the delimiter; if a title stands above the header, pass it with "
                "pack.skip_lines."
            )
        return (cells + [""] * width)[:width]

    def cells_with(self, mark: str) -> Iterator[tuple[int, int, str]]:
        """Yield the line, the column's offset and the text of each cell that holds `mark`."""
        for line, cells, _ in self.rows():
            yield from ((line, at, cell.strip()) for at, cell in enumerate(cells) if mark in cell)


def read_delimited(lines: Lines, config: Pack) -> tuple[Iterator[tuple[pa.Table, list[str]]], list[str]]:
    """Return the rows in chunks, with the line on which each begins ("line 3"), and any remarks for the user.

    One pass finds the dialect and the columns' types, which the last line may decide, and another gives the rows.
    """
    skipped, delimiter = config.skip_lines, config.delimiter
    if hint := re.fullmatch(r"sep=(.)\n", next(islice(lines, skipped, None), "")):  # Excel's own first line
        delimiter, skipped = delimiter or hint[1], skipped + 1
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter and len(delimiter) != 1:
        raise HeadraceError(f"pack.delimiter={delimiter} must be one character, or `tab`.")
    reading = _below_any_title(lines, skipped, delimiter, config.quoting)
    title = next(islice(lines, skipped, None)).strip()[:60]
    note = f"Took line {reading.skipped + 1} for the header, and `{title}` for a title."
    columns = {at: column for at, column in enumerate(reading.columns) if column.name}
    names = [column.name for column in columns.values()]
    if unknown := min(config.types.keys() - names, default=None):
        raise HeadraceError(f"pack.types.{unknown} is not a column of {lines.url}. {suggest(unknown, names)}")
    kinds = {at: config.types.get(column.name) or column.kind() for at, column in columns.items()}

    def chunks() -> Iterator[tuple[pa.Table, list[str]]]:
        for numbers, rows in in_chunks(islice(reading.rows(), 1, None)):
            cells = list(zip(*rows, strict=True))
            arrays = [column.array(numbers, cells[at], kinds[at]) for at, column in columns.items()]
            yield pa.table(arrays, names), [f"line {number}" for number in numbers]

    return chunks(), [note] if reading.skipped > skipped else []


def _below_any_title(lines: Lines, skipped: int, delimiter: str | None, quoting: bool | Auto) -> _Reading:
    """Read the file. If that fails and its first lines look like a title, read it from below those."""
    try:
        return _read(lines, skipped, delimiter, quoting)
    except HeadraceError:
        top = list(islice(lines, skipped, skipped + _MOST_TITLE_LINES + 2))
        for count in range(1, len(top) - 1):
            if _is_title(top[:count], top[count], delimiter):
                with suppress(HeadraceError):
                    reading = _read(lines, skipped + count, delimiter, quoting)
                    # Without either sign, the title could name a single column whose every text has the delimiter.
                    is_set_off = top[count - 1].isspace() or top[count - 1].rstrip("\n")[-1] in _DELIMITERS
                    if is_set_off or any(FLOAT.fullmatch(cell.strip()) for cell in chain(*reading.first_rows[:100])):
                        return reading
        raise


def _is_title(above: list[str], header: str, delimiter: str | None) -> bool:
    """Return whether each line has just one cell or, if a blank line follows them, fewer cells than the header."""
    delimiter = delimiter or _likely_delimiters([header])[-1]
    *counts, width = (
        sum(bool(cell.strip()) for cell in next(csv.reader([line], delimiter=delimiter))) for line in [*above, header]
    )
    return width > 1 and max(counts) < (2 if counts[-1] else width)


def _likely_delimiters(lines: Iterable[str]) -> list[str]:
    """Return the delimiters that the header has outside quotes, the commonest last, or one guess if it has none."""
    header, *below = list(islice(filter(str.strip, lines), 3)) or [""]
    header = re.sub(r'"[^"]*"', "", header)
    if in_header := [delimiter for delimiter in _DELIMITERS if delimiter in header]:
        return sorted(in_header, key=header.count)
    # There is one column, unless the first line is a title above lines with a delimiter.
    return [next((delimiter for delimiter in _DELIMITERS if all(delimiter in line for line in below)), ",")]


def _read(lines: Lines, skipped: int, delimiter: str | None, quoting: bool | Auto) -> _Reading:
    """Parse with the given delimiter, or else with the only likely one that works. Raises if several work."""

    def read_with(delimiter: str) -> _Reading:
        may_lack_quoting = quoting == "auto" and delimiter == "\t" and any('"' in line for line in lines)
        choices = [False, True] if may_lack_quoting else [bool(quoting)]
        readings = _those_that_fit(partial(_Reading, lines, skipped, delimiter), choices)
        return _with_or_without_quoting(*readings) if len(readings) > 1 else readings[0]

    readings = _those_that_fit(read_with, delimiter or _likely_delimiters(islice(lines, skipped, None)))
    if len(readings) > 1:
        delimiters = " and with ".join(repr(reading.delimiter) for reading in readings)
        raise HeadraceError(f"{lines.url} reads with {delimiters} between fields. Set pack.delimiter.")
    _check_header(readings[0])
    return readings[0]


def _those_that_fit(read: Callable[[Any], _Reading], choices: Iterable[Any]) -> list[_Reading]:
    """Read the file with each choice. If none fits, raise the error of the last."""
    readings = []
    for choice in choices:
        try:
            readings.append(read(choice))
        except HeadraceError as error:
            failure = error
    if not readings:
        raise failure
    return readings


def _with_or_without_quoting(plain: _Reading, quoted: _Reading) -> _Reading:
    """Choose between two readings of a TSV that both fit, by whether a writer that quotes could have made the file."""

    def undecided(line: int, does: str) -> HeadraceError:
        way_out = "Set pack.quoting to true or to false."
        return HeadraceError(f"A quote on line {line} of {plain.lines.url} either {does}, or is just text. {way_out}")

    if quoted.num_rows != plain.num_rows:
        line, _, _ = next(quoted.cells_with("\n"), None) or next(plain.cells_with('"'))
        raise undecided(line, "joins several lines into one cell")
    is_sure, counts = plain.header != quoted.header, Counter[int]()
    needless: dict[int, int] = {}  # by column, the first line with a cell that no writer has cause to quote
    for line, at, cell in plain.cells_with('"'):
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


def _check_header(reading: _Reading) -> None:
    """Raise if a name is doubled, if a column with values has none, or if the header looks like a row of data."""
    line, url = reading.header_line, reading.lines.url
    names: dict[str, int] = {}
    for at, column in enumerate(reading.columns):
        if column.counts["filled"] and not column.name:
            if at:
                raise HeadraceError(
                    f"Column {at + 1} of {url} has values but no name on line {line}. Name it; if that line is "
                    "a title, pass it with pack.skip_lines."
                )
            column.name = "index"  # pandas writes its index with no name
        if column.name and names.setdefault(column.name, at) != at:
            raise HeadraceError(f"Line {line} of {url} names the column {column.name} twice. Rename one.")
    for name, at in names.items():
        is_number = len(names) < 4 and FLOAT.fullmatch(name)
        recurs_as_value = len(names) == 2 and any(cells[at] == name for cells in reading.first_rows)
        if is_number or recurs_as_value:
            raise HeadraceError(f"Line {line} of {url} looks like data ({name}). Add a header that names the columns.")
