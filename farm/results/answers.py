"""Which stored winners answer a question. This reads the tasks and their winners, never the trials."""

import difflib
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from farm.db import queries
from farm.db.database import Database
from farm.db.location import Location
from farm.db.queries import Row
from farm.records.candidate import Shape, assignments
from farm.records.errors import FarmError, NoResultError
from farm.records.spelling import DEVICE_VARIABLE, DeviceFromEnvironment, command, either, option
from farm.results import versions
from farm.results.result import Result, result_of
from farm.targets.selection import matches
from farm.text.formatting import first_few


@dataclass(frozen=True)
class Question:
    """A query for stored winners, by kernel, shape, device and version."""

    kernel: str | None = None
    shape: Shape | None = None  # it may give only some of the variables
    device: str | None = None
    version: str | None = None
    nearest: bool = False


def _weakness(row: Row) -> int:
    return ("measured", "imported", "estimated").index(row["evidence"])


def strongest(rows: Sequence[Row], group: Callable[[Row], Hashable]) -> list[Row]:
    """An import or an estimate answers only where there is nothing better."""
    return versions.least(rows, group, _weakness)


def _strongest_of_any_shape(rows: Sequence[Row]) -> list[Row]:
    """An import whose shape is unknown may be of any, so it competes with the results of all."""
    measured = {row["kernel"] for row in rows if row["evidence"] == "measured"}
    rows = [row for row in rows if row["shape"] or row["evidence"] != "imported" or row["kernel"] not in measured]
    shapeless = {row["kernel"] for row in rows if row["evidence"] == "imported" and not row["shape"]}
    rows = [row for row in rows if row["evidence"] != "estimated" or row["kernel"] not in shapeless]
    return strongest(rows, lambda row: (row["kernel"], frozenset(row["shape"].items())))


def no_winner(database: Database, kernel: str | None, has_tasks: bool) -> NoResultError:
    if has_tasks:
        subject = kernel or "the store"
        return NoResultError(f"{subject} has no candidate that has passed its checks; {command('trials')} shows why")
    if not (names := queries.kernels(database)):
        return NoResultError(
            f"the store {database.location} has no results; run {command('tune')}, or check {option('db')}"
        )
    close = difflib.get_close_matches(kernel or "", names, 1)
    hint = f"did you mean {close[0]}?" if close else f"it has {first_few(names)}"
    return NoResultError(f"the store {database.location} has no kernel {kernel!r}; {hint}")


def on_device(rows: Sequence[Row], device: str | None) -> list[Row]:
    # One device's whole name may be a part of another's.
    exact = [row for row in rows if device is not None and row["device"].casefold() == device.casefold()]
    return exact or [row for row in rows if matches(device, row["device_kind"], row["device"])]


def at_shape(rows: Sequence[Row], shape: Shape | None) -> list[Row]:
    return [row for row in rows if (shape or {}).items() <= row["shape"].items()]


def _nearest(database: Database, rows: Sequence[Row], shape: Shape, note: Callable[[str], None]) -> list[Row]:
    from farm.results.nearest import nearest  # only here, since it loads the parser of expressions

    groups: dict[tuple[str, str], list[Row]] = {}
    for row in strongest(rows, lambda row: row["kernel"]):
        groups.setdefault((row["kernel"], row["device"]), []).append(row)
    if found := [row for group in groups.values() for row in nearest(database, group, shape, note)]:
        return found
    raise NoResultError(f"the constraints forbid every measured config at {assignments(shape)}; tune that shape")


def _answers(database: Database, rows: Sequence[Row], question: Question, note: Callable[[str], None]) -> list[Row]:
    subject, shape = question.kernel or "the store", question.shape
    if not (there := on_device(rows, question.device)):
        devices = first_few([row["device"] for row in rows])
        origin = f", which {DEVICE_VARIABLE} names" * isinstance(question.device, DeviceFromEnvironment)
        raise NoResultError(f"{subject} has no result on {question.device!r}{origin}, only on {devices}")
    if shape is None:
        return _strongest_of_any_shape(there)
    tuned = first_few([assignments(row["shape"]) or "no shape" for row in there])
    if not (comparable := [row for row in there if shape.keys() <= row["shape"].keys()]):
        raise FarmError(f"{option('shape', assignments(shape))} names a variable that {subject} lacks; it has {tuned}")
    if question.nearest:
        return _nearest(database, comparable, shape, note)
    if found := at_shape(comparable, shape):
        return strongest(found, lambda row: (row["kernel"], frozenset(row["shape"].items())))
    raise NoResultError(
        f"{subject} has no result at {assignments(shape)}, only at {tuned}; "
        f"tune that shape, or ask "
        + either("`farm best` for the --nearest or to --predict", "`farm.best` with nearest=True or predict=True")
    )


def select(database: Database, question: Question, note: Callable[[str], None]) -> list[Row]:
    """The winners' rows; never none."""
    if question.nearest and question.shape is None:
        raise FarmError(f"{option('nearest')} needs a {option('shape')} to be near to")
    every = queries.tasks_with_winners(database, question.kernel)
    is_chosen = bool(every) and question.version is not None
    tasks = versions.of_version(every, question.version or "") if is_chosen else versions.current(every)
    if not (rows := [row for row in tasks if row["time_ms"] is not None]):
        raise no_winner(database, question.kernel, bool(tasks))
    earlier = (
        [] if is_chosen else at_shape(versions.only_earlier(on_device(every, question.device), rows), question.shape)
    )
    texts = [
        versions.earlier_text([row for row in earlier if row["kernel"] == kernel])
        for kernel in dict.fromkeys(row["kernel"] for row in earlier)
    ]
    try:
        found = _answers(database, rows, question, note)
    except NoResultError as error:
        raise NoResultError(
            f"{'; '.join(texts)}; give that option, or tune it again" if texts else str(error)
        ) from None
    for text in [*texts, *versions.caveats(every, found, is_chosen)]:
        note(f"note: {text}")
    return found


def best(db: str | os.PathLike[str] | None, question: Question, note: Callable[[str], None]) -> list[Result]:
    with Database(Location.parse(db), writable=False) as database:
        return [result_of(row) for row in select(database, question, note)]
