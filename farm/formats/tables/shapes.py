"""Parts a table of many shapes, whose variables were read as parameters, into a table for each shape."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from farm.records.candidate import Candidate, Value
from farm.records.errors import FarmError
from farm.records.table import Row, Table


def columns_named(path: Path, wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    """The one of `names` that each of `wanted` is, if need be in another letter case."""
    found = []
    for name in wanted:
        alike = [name] if name in names else [each for each in names if each.casefold() == name.casefold()]
        if len(alike) != 1:
            raise FarmError(f"{path} has no column {name!r} for --shape-columns; it has {', '.join(names[:50])}")
        found += alike
    if len(set(found)) < len(found):
        raise FarmError(f"--shape-columns {','.join(wanted)} names a column twice")
    return found


def by_shape(path: Path, table: Table, variables: Sequence[str]) -> list[tuple[Table, Sequence[int]]]:
    """Each with the numbers that its rows had."""
    if not variables:
        return [(table, range(len(table.rows)))]
    columns, whole = columns_named(path, variables, table.parameters), object()
    parameters = tuple(name for name in table.parameters if name not in columns)
    if not parameters and not any(row.candidate.transforms for row in table.rows):
        raise FarmError(f"{path} has no parameter columns beside its --shape-columns")
    groups: dict[tuple[Value, ...], dict[int, Row]] = {}
    for number, row in enumerate(table.rows):
        config = row.candidate.config
        candidate = Candidate.of({name: config[name] for name in parameters}, row.candidate.transforms)
        groups.setdefault(tuple(config[name] for name in columns), {})[number] = Row(candidate, row.status, row.time_ms)
    parts: list[tuple[Table, Sequence[int]]] = []
    for values, rows in groups.items():
        shape = dict(table.shape)
        for name, value in zip(variables, values, strict=True):
            if isinstance(value, float):
                raise FarmError(f"{path}: {name} is {value}, but a shape's variables are whole numbers or words")
            shape[name] = value
        part = dataclasses.replace(table, parameters=parameters, rows=tuple(rows.values()), shape=shape, part_of=whole)
        parts.append((part, list(rows)))
    return parts
