"""Reads a table from a CSV file, as a program or a spreadsheet saved it."""

import csv
import dataclasses
import io
import math
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from farm.formats.tables import cells, columns, kinds, shapes
from farm.records.candidate import Candidate
from farm.records.errors import FarmError
from farm.records.table import UNSOUND, Row, Table
from farm.text.formatting import counted

T = TypeVar("T")

MAX_PARAMETERS = 256
_TITLE_LINES = 50
_SEPARATORS = ",;\t|"
_RESERVED = {"timems": "time_ms", "status": "status", "transforms": "transforms"}


def _column_name(cell: str) -> str:
    return _RESERVED.get(columns.plain_name(cell), cell.strip())


def _find_header(path: Path, text: io.StringIO) -> tuple[list[str], str, int]:
    """The columns' names, the separator and the header's line. What stands above it is a title."""
    nearest = ""
    for number in range(1, _TITLE_LINES + 1):
        line = text.readline()[:100_000]
        for separator in _SEPARATORS:
            names = list(map(_column_name, next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])))
            if {"time_ms", "status"} <= set(names):
                return names, separator, number
            for has, lacks in (("time_ms", "status"), ("status", "time_ms")):
                nearest = nearest or f"; line {number} has {has}, but no {lacks}" * (has in names)
    if kind := kinds.of_text(text.getvalue()):
        raise FarmError(f"{path} is {kind}")
    wanted = f"the columns time_ms and status in its first {_TITLE_LINES} lines"
    raise FarmError(f"{path} has no header with {wanted}{nearest}")


class _Sheet:
    """The data rows' cells by column, and the line that each row is on."""

    def __init__(self, path: Path, content: str) -> None:
        self._path, self.lines = path, list[int]()
        text = io.StringIO(content, newline=None)
        self._names, separator, above = _find_header(path, text)
        self.separator = separator
        # The line within which the file ends.
        self._open_line = 0 if content.endswith(("\n", "\r")) else text.getvalue().count("\n") + 1
        if twice := next((name for name in self._names if name and self._names.count(name) > 1), None):
            raise FarmError(f"{path}: line {above}: the header has the column {twice!r} twice")
        rows = list(self._rows(text, separator, above))
        if not rows:
            raise FarmError(f"{path} has a header but no rows")
        self.columns = dict(zip(self._names, zip(*rows, strict=True), strict=True))
        self.columns.pop("", None)
        self.open_column = self._names[-1] if self.lines[-1] == self._open_line and content[-1] != '"' else ""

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
                    raise self.error(first, "a cell runs over the line's end; is a quote left open?")
                row, found = row + [""] * (width - len(row)), len(row)
                if found < needed or any(row[width:]) or any(row[at] for at in unnamed):
                    hint = "; a number with a decimal comma needs quotes" * (found > needed and separator == ",")
                    raise self.error(first, f"it has {counted(found, 'cell')}, and the header names {needed}{hint}")
                self.lines.append(first)
                yield row[:width]
        except csv.Error as error:
            raise self.error(line + 1, f"{error}; is a quote left open?") from None

    def _is_header(self, row: Sequence[str]) -> bool:
        """As where files were joined."""
        at = self._names.index("status")
        return at < len(row) and row[at].lower() == "status" and list(map(_column_name, row)) == self._names

    def error(self, line: int, problem: str) -> FarmError:
        hint = ". The file ends within this row; is it cut off?" * (line == self._open_line)
        return FarmError(f"{self._path}: cannot read the row on line {line}: {problem}{hint}")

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
            raise self.error(line, f"{name} {error.text[:60]!r} {error}") from None


def _parameters(
    path: Path, sheet: _Sheet, given: Sequence[str] | None, variables: Sequence[str], warn: Callable[[str], None]
) -> list[str]:
    """With the columns of the shape's `variables`."""
    names = [name for name in sheet.columns if name not in _RESERVED.values()]
    of_shape = shapes.columns_named(path, variables, names)
    if {"id", "config", "purpose"} <= set(names):
        raise FarmError(f"{path} is a list of trials; `farm trials --t4` writes what can be imported")
    if unknown := [name for name in given or () if name not in names]:
        raise FarmError(f"{path} has no column {unknown[0]!r} for --parameters; it has {', '.join(names[:50])}")
    left_out = columns.annotations({name: sheet.columns[name] for name in names}) if given is None else []
    if left_out := [name for name in left_out if name not in of_shape]:
        warn(f"{path}: not taken for parameters: {', '.join(left_out)}; --parameters names those that are")
        given = [name for name in names if name not in left_out]
    parameters = [name for name in names if given is None or name in given or name in of_shape]
    if len(parameters) > MAX_PARAMETERS or not (parameters or "transforms" in sheet.columns):
        raise FarmError(
            f"{path} has {len(parameters) or 'no'} parameter columns; a table has from 1 to {MAX_PARAMETERS}"
        )
    return parameters


def _rows(path: Path, sheet: _Sheet, parameters: Sequence[str], warn: Callable[[str], None]) -> list[Row]:
    statuses = sheet.read("status", cells.statuses)
    timed = [row for row, status in enumerate(statuses) if status == "ok"]

    def times_of(texts: Sequence[str]) -> Mapping[str, float]:
        if doubtful := cells.two_way_time(texts, sheet.separator):
            warn(f"{path}: a time such as {doubtful!r} may be either of two numbers, and is read as a fraction")
        return cells.times(texts)

    times = dict(zip(timed, sheet.read("time_ms", times_of, timed), strict=True))
    mark = cells.decimal_mark(sheet.columns["time_ms"])
    pairs = []
    for name in sorted(parameters):
        values = sheet.read(name, lambda texts: cells.values(texts, mark, sheet.separator))
        pairs.append(list(map({value: (name, value) for value in values}.__getitem__, values)))
    sequences = sheet.read("transforms", cells.sequences) if "transforms" in sheet.columns else [()] * len(statuses)
    return [
        Row(Candidate(tuple(config), sequence), status, times.get(at))
        for at, (status, sequence, *config) in enumerate(zip(statuses, sequences, *pairs, strict=True))
    ]


def _without_stump(path: Path, sheet: _Sheet, table: Table, warn: Callable[[str], None]) -> Table:
    """Many editors end a file without a line end. So does a write that was cut off, whose last cell may be a stump."""
    name, last = sheet.open_column, table.rows[-1]
    decides = table.winner is last or (last.status in UNSOUND and name != "time_ms")
    if name not in ("time_ms", "transforms", *table.parameters) or not decides:
        return table
    cell, rest = sheet.columns[name][-1], dataclasses.replace(table, rows=table.rows[:-1])
    cause = f"{path}: line {sheet.lines[-1]} has no line end, so its {name} {cell[:60]!r} may be cut off"
    lacks_digits = name == "time_ms" and not re.fullmatch(r".*[.,]\d+", cell)
    # Nearer to the others' best with one more digit than as it stands.
    if lacks_digits and (last.time_ms or 0) * math.sqrt(10) < (rest.optimum_ms or 0):
        warn(f"{cause}. It would win by far, and is left out; if it is whole, end the line")
        return rest
    warn(f"{cause}. Which config wins may depend on it; check it")
    return table


def _require_sizes(sheet: _Sheet, table: Table, names: Sequence[str]) -> None:
    """A size that was mistyped would make a shape of its own."""
    for name in names:
        values = [row.candidate.config[name] for row in table.rows]
        odd = [at for at, value in enumerate(values) if not isinstance(value, int)]
        if odd and (len(odd) < len(values) or not isinstance(values[0], str)):
            cell = sheet.columns[name][odd[0]]
            raise sheet.error(sheet.lines[odd[0]], f"{name} {cell[:60]!r} is not a whole number, which a size must be")


def _require_no_doubt(path: Path, sheet: _Sheet, table: Table, rows: Sequence[int]) -> None:
    if not any(row.status in UNSOUND for row in table.rows):
        return
    if found := columns.doubt(table, {name: [sheet.columns[name][row] for row in rows] for name in table.parameters}):
        number, doubtful = found
        raise FarmError(
            f"{path}: line {sheet.lines[rows[number]]} has a {table.rows[number].status}, and differs from the fastest "
            f"row only in {', '.join(doubtful)}, which may be notes or repeats. Name the parameters' columns, as in "
            f"--parameters {shlex.quote(','.join(name for name in table.parameters if name not in doubtful))}"
        )


def read_csv(
    path: Path, content: str, warn: Callable[[str], None], given: Sequence[str] | None, variables: Sequence[str] = ()
) -> list[Table]:
    """`given` names the parameters' columns, and `variables` those of the shape. There is a table for each shape."""
    sheet = _Sheet(path, content)
    parameters = _parameters(path, sheet, given, variables, warn)
    others = tuple(name for name in sheet.columns if name not in (*parameters, *_RESERVED.values()))
    whole = Table("", "", tuple(parameters), tuple(_rows(path, sheet, parameters, warn)), other_columns=others)
    _require_sizes(sheet, whole, shapes.columns_named(path, variables, parameters))
    tables = []
    for table, rows in shapes.by_shape(path, whole, variables):
        tables.append(_without_stump(path, sheet, table, warn) if rows[-1] == len(whole.rows) - 1 else table)
        if given is None:
            _require_no_doubt(path, sheet, tables[-1], rows)
    return tables
