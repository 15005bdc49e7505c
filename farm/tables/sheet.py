"""Reads a table from a CSV file, as a program or a spreadsheet saved it."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from farm.tables import cells
from records.candidate import Candidate
from records.errors import FarmError
from records.table import Row, Table

T = TypeVar("T")

MAX_PARAMETERS = 256
_TITLE_LINES = 50
_SEPARATORS = ",;\t|"
_RESERVED = {"timems": "time_ms", "status": "status", "transforms": "transforms"}


def _column_name(cell: str) -> str:
    return _RESERVED.get(re.sub(r"[\W_]", "", cell.lower()), cell.strip())


def _find_header(path: Path, text: io.StringIO) -> tuple[list[str], str, int]:
    """The columns' names, the separator and the header's line. What stands above it is a title."""
    for number in range(1, _TITLE_LINES + 1):
        line = text.readline()[:100_000]
        for separator in _SEPARATORS:
            names = list(map(_column_name, next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])))
            if {"time_ms", "status"} <= set(names):
                return names, separator, number
    raise FarmError(f"{path} has no header with the columns time_ms and status in its first {_TITLE_LINES} lines")


class _Sheet:
    """The data rows' cells by column, and the line that each row is on."""

    def __init__(self, path: Path, content: str) -> None:
        self._path, self.lines = path, list[int]()
        text = io.StringIO(content, newline=None)
        self._names, separator, above = _find_header(path, text)
        self.separator = separator
        if twice := next((name for name in self._names if name and self._names.count(name) > 1), None):
            raise FarmError(f"{path}: line {above}: the header has the column {twice!r} twice")
        rows = list(self._rows(text, separator, above))
        if not rows:
            raise FarmError(f"{path} has a header but no rows")
        self.columns = dict(zip(self._names, zip(*rows, strict=True), strict=True))
        self.columns.pop("", None)

    def _rows(self, text: io.StringIO, separator: str, line: int) -> Iterator[list[str]]:
        reader, above = csv.reader(text, delimiter=separator, skipinitialspace=True), line
        width, needed = len(self._names), max(at for at, name in enumerate(self._names) if name) + 1
        # A first column with no name is the index that pandas and R write.
        unnamed = [at for at, name in enumerate(self._names) if at and not name]
        shared: dict[str, str] = {}  # a million rows hold few different cells
        try:
            for raw in reader:
                first, line = line + 1, above + reader.line_num
                row = [shared.setdefault(cell, cell.strip()) for cell in raw]
                is_comment = bool(row) and (row[0].startswith("# ") or (row[0].startswith("#") and not any(row[1:])))
                if not any(row) or is_comment or self._is_header(row):
                    continue
                if line > first or "\n" in raw[-1]:
                    raise self._error(first, "a cell runs over the line's end; is a quote left open?")
                row, found = row + [""] * (width - len(row)), len(row)
                if found < needed or any(row[width:]) or any(row[at] for at in unnamed):
                    hint = "; a number with a decimal comma needs quotes" * (found > needed and separator == ",")
                    raise self._error(first, f"it has {found} cells, and the header names {needed}{hint}")
                self.lines.append(first)
                yield row[:width]
        except csv.Error as error:
            raise self._error(line + 1, f"{error}; is a quote left open?") from None

    def _is_header(self, row: Sequence[str]) -> bool:
        """As where files were joined."""
        at = self._names.index("status")
        return at < len(row) and row[at].lower() == "status" and list(map(_column_name, row)) == self._names

    def _error(self, line: int, problem: str) -> FarmError:
        return FarmError(f"{self._path}: cannot read the row on line {line}: {problem}")

    def read(
        self, name: str, meaning: Callable[[Sequence[str]], Mapping[str, T]], rows: Sequence[int] | None = None
    ) -> list[T]:
        """A column's values, in all rows or those given."""
        rows = range(len(self.lines)) if rows is None else rows
        texts = [self.columns[name][row] for row in rows]
        try:
            return list(map(meaning(texts).__getitem__, texts))
        except cells.CellError as error:
            line = self.lines[rows[texts.index(error.text)]]
            raise self._error(line, f"{name} {error.text[:60]!r} {error}") from None


def read_csv(path: Path, content: str) -> Table:
    sheet = _Sheet(path, content)
    parameters = [name for name in sheet.columns if name not in _RESERVED.values()]
    if {"id", "config", "purpose"} <= set(parameters):
        raise FarmError(f"{path} is a list of trials; a table has one column for each parameter")
    if len(parameters) > MAX_PARAMETERS or not (parameters or "transforms" in sheet.columns):
        raise FarmError(f"{path} has {len(parameters)} parameter columns; a table has from 1 to {MAX_PARAMETERS}")
    statuses = sheet.read("status", cells.statuses)
    timed = [row for row, status in enumerate(statuses) if status == "ok"]
    times = dict(
        zip(timed, sheet.read("time_ms", lambda texts: cells.times(texts, sheet.separator), timed), strict=True)
    )
    mark = cells.decimal_mark(sheet.columns["time_ms"])
    columns = []
    for name in sorted(parameters):
        values = sheet.read(name, lambda texts: cells.values(texts, mark))
        columns.append(list(map({value: (name, value) for value in values}.__getitem__, values)))
    sequences = sheet.read("transforms", cells.sequences) if "transforms" in sheet.columns else [()] * len(statuses)
    rows = (
        Row(Candidate(tuple(config), sequence), status, times.get(at))
        for at, (status, sequence, *config) in enumerate(zip(statuses, sequences, *columns, strict=True))
    )
    return Table("", "", tuple(parameters), tuple(rows))
