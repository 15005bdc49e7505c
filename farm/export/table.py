"""`farm export --table`: the winners' configs by one shape variable, as vLLM and SGLang read those of their MoE."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from farm.db import logs, queries
from farm.db.database import Database
from farm.db.location import Location
from farm.db.queries import Row
from farm.files import overwriting
from farm.records.atomic import replace_files
from farm.records.candidate import Candidate, assignments
from farm.records.errors import FarmError
from farm.results import answers
from farm.results.result import result_of, weak_checks
from farm.text.formatting import first_few


def _others(row: Row, variable: str) -> dict[str, int | str]:
    return {name: value for name, value in row["shape"].items() if name != variable}


def _by_size(rows: Sequence[Row], variable: str) -> dict[int, Row]:
    kernel = rows[0]["kernel"]
    if not (sized := [row for row in rows if type(row["shape"].get(variable)) is int]):
        names = dict.fromkeys(name for row in rows for name, value in row["shape"].items() if type(value) is int)
        raise FarmError(f"--table {variable}: {kernel} has no such size; it has {', '.join(names) or 'none'}")
    if len(devices := list(dict.fromkeys(row["device"] for row in sized))) > 1:
        raise FarmError(f"a table is of one device; choose one with --device: {first_few(devices)}")
    found: dict[int, Row] = {}
    # One shape has several winners only if nodes of one device name had different drivers or compilers.
    for row in sorted(sized, key=lambda row: (row["shape"][variable], row["time_ms"])):
        if found.setdefault(size := row["shape"][variable], row)["shape"] != row["shape"]:
            choices = first_few(list(dict.fromkeys(assignments(_others(each, variable)) for each in sized)))
            raise FarmError(f"{kernel} has several winners at {variable}={size}; choose with --shape: {choices}")
    return found


def _caveats(winners: Sequence[Row], variable: str, unsound: Collection[Candidate]) -> list[str]:
    def has_failed(row: Row) -> bool:
        return Candidate.of(row["config"], tuple(row["transforms"])) in unsound

    def sizes(test: Callable[[Row], Any]) -> str:
        return first_few([str(row["shape"][variable]) for row in winners if test(row)], 8, ", ")

    found = [
        f"the configs at {variable} = {among} {text}"
        for among, text in (
            (sizes(lambda row: row["evidence"] == "estimated"), "are the emulator's estimates, and not measured"),
            (sizes(lambda row: row["evidence"] == "imported"), "are imported, and the farm has not checked them"),
            (sizes(has_failed), "have failed at other shapes, and a server also uses each at the sizes around it"),
            (sizes(lambda row: row["transforms"]), "won with PTX transforms, which a table cannot hold"),
            (sizes(lambda row: weak_checks(result_of(row))), "were checked on less than usual; see `farm best`"),
        )
        if among
    ]
    if any(_others(row, variable) != _others(winners[0], variable) for row in winners):
        found.append(f"the winners' shapes differ in more than {variable}; --shape chooses among them")
    return found


def _file_name(winners: Sequence[Row], variable: str) -> str:
    """As vLLM looks for it, if the other shape variables are its `E` and `N`."""
    shapes = [_others(row, variable) for row in winners]
    shared = {name: value for name, value in shapes[0].items() if all(its.get(name) == value for its in shapes)}
    kept = {name: shared[name] for name in "EN"} if {"E", "N"} <= shared.keys() else shared
    return re.sub(r"[\s/\0]+", "_", assignments({**kept, "device_name": winners[0]["device"]})) + ".json"


def _text(table: Any) -> bytes:
    return json.dumps(table, indent=2).encode() + b"\n"


def _is_own(won: Sequence[Row], variable: str, content: bytes) -> bool:
    """A table has no room for a seal. It is the farm's if it is laid out so, and all its configs have won here."""
    known = [(str(row["shape"].get(variable)), row["config"]) for row in won]
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        table = json.loads(content)
        return _text(table) == content.replace(b"\r\n", b"\n") and all(entry in known for entry in table.items())
    return False


def export_table(
    db: str | os.PathLike[str] | None,
    question: answers.Question,
    variable: str,
    path: Path,
    force: bool,
    note: Callable[[str], None],
) -> tuple[Path, dict[str, Any]]:
    """The file and what it holds. `path` may be a folder that exists."""
    with Database(location := Location.parse(db), writable=False) as database:
        winners = _by_size(answers.select(database, question, note), variable)
        won = queries.configs_that_won(database, question.kernel or "")
        every, tuned = (
            queries.tasks_with_winners(database, question.kernel),
            {row["version"] for row in winners.values()},
        )
        unsound = logs.unsound(database, [row["id"] for row in every if row["version"] in tuned])
    path = path / _file_name(list(winners.values()), variable) if path.is_dir() else path
    if not path.absolute().parent.is_dir():
        raise FarmError(f"--to {path} must be a file in a folder that exists")
    what = f"a table that the farm wrote of {question.kernel}"
    overwriting.require_file(path, what, lambda content: _is_own(won, variable, content), force, location)
    table = {str(size): result_of(row).config for size, row in winners.items()}
    try:
        replace_files({path: _text(table)})
    except OSError as error:
        raise FarmError(f"cannot write {path}: {error.strerror}; check --to") from None
    for text in _caveats(list(winners.values()), variable, unsound):
        note(f"note: {text}")
    return path, table
