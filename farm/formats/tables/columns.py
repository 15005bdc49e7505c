"""Which of a table's columns are parameters. Taken for one, a column of notes or repeats would part a config's rows,
and one that is ok could win beside one that went wrong."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from farm.records.table import UNSOUND, Table, typed

Columns = Mapping[str, Sequence[str]]

_NOTES = re.compile(
    r"(note|comment|remark|description|reason|(error)?(message|msg)|error)s?|timestamp|date(time)?|host(name)?"
    r"|unnamed\d+|[gt]flops?|speedup|std(dev)?|stdev|(min|max|mean|median|std|stddev|spread|compile)(time)?ms"
)
_REPEATS = re.compile(r"(repeat|rep|repetition|replicate|run|trial|attempt|sample|iteration)(id|no|number)?|id|index|")
_FEWEST_UNIQUE = 8  # rows, for a column whose cells all differ to be remarkable


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _counts(cells: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Whether it numbers the rows, or each config's rows."""
    numbers = [number for number in map(typed, cells) if isinstance(number, int)]
    if not others or len(numbers) < len(cells):
        return False
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, config in zip(numbers, zip(*others, strict=True), strict=True):
        groups[config].append(number)
    start = min(numbers)
    return start in (0, 1) and any(
        all(sorted(group) == list(range(start, start + len(group))) for group in grouping)
        for grouping in ([numbers], groups.values())
    )


def annotations(columns: Columns) -> list[str]:
    """Those whose names and cells say that they are no parameters. Whole numbers under a macro's name are one."""
    notes = [
        name
        for name, cells in columns.items()
        if _NOTES.fullmatch(plain_name(name)) and not (name.isupper() and all(map(str.isdecimal, cells)))
    ]
    repeats = [name for name in columns if _REPEATS.fullmatch(plain_name(name))]
    others = [cells for name, cells in columns.items() if name not in (*notes, *repeats)]
    return notes + [name for name in repeats if not name.isupper() and _counts(columns[name], others)]


def _is_doubtful(name: str, columns: Columns) -> bool:
    cells, others = columns[name], {other: cells for other, cells in columns.items() if other != name}
    seen = Counter(cells)
    is_prose = any(" " in cell and count == 1 for cell, count in seen.items())
    is_unique = len(seen) == len(cells) >= _FEWEST_UNIQUE and any(len(set(each)) > 1 for each in others.values())
    stands_out = not name.isupper() and all(map(str.isupper, others))
    return bool(others) and (
        is_prose
        or is_unique
        or _REPEATS.fullmatch(plain_name(name)) is not None
        or (stands_out and _counts(cells, list(others.values())))
    )


def doubt(table: Table, columns: Columns) -> tuple[int, list[str]] | None:
    """A row that went wrong and differs from the winner only in columns that may be no parameters, with those."""
    wrong = [(number, row.candidate) for number, row in enumerate(table.rows) if row.status in UNSOUND]
    if not wrong or table.winner is None:
        return None
    doubtful, winner = {name for name in columns if _is_doubtful(name, columns)}, table.winner.candidate
    for number, candidate in wrong if doubtful else ():
        differing = [name for name, _ in sorted({*candidate.values} - {*winner.values})]
        if candidate.transforms == winner.transforms and doubtful.issuperset(differing):
            return number, differing
    return None
