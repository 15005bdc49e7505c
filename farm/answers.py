"""Which stored winners answer a question. This reads the tasks and their winners, never the trials."""

import difflib
import math
import os
from collections.abc import Callable, Hashable, Sequence

from db import queries
from db.database import Database
from db.location import Location
from db.queries import Row
from db.tables import IMPORTED
from farm.devices import matches
from farm.result import Result, result_of
from records.candidate import Shape, assignments, shape_distance
from records.errors import FarmError, NoResultError


def _least(rows: Sequence[Row], group: Callable[[Row], Hashable], key: Callable[[Row], float]) -> list[Row]:
    """The rows that have their group's least key."""
    least: dict[Hashable, float] = {}
    for row in rows:
        least[group(row)] = min(least.get(group(row), math.inf), key(row))
    return [row for row in rows if key(row) == least[group(row)]]


def current(rows: Sequence[Row]) -> list[Row]:
    """Of each kernel's most recently tuned version and of its imports, the latest task for each shape and device."""
    tuned = sorted((row for row in rows if row["version"] != IMPORTED), key=lambda row: row["last_run_id"])
    latest = {row["kernel"]: row["version"] for row in tuned}
    return _least(
        [row for row in rows if row["version"] in (IMPORTED, latest.get(row["kernel"]))],
        lambda row: (row["kernel"], row["version"], frozenset(row["shape"].items()), row["device"]),
        # Tables with other columns are other tasks, and none is staler than another.
        lambda row: row["time_ms"] or math.inf if row["version"] == IMPORTED else -row["last_run_id"],
    )


def _weakness(row: Row) -> int:
    return ("measured", "imported", "estimated").index(row["evidence"])


def _strongest(rows: Sequence[Row], group: Callable[[Row], Hashable]) -> list[Row]:
    """An import or an estimate answers only where there is nothing better."""
    return _least(rows, group, _weakness)


def _strongest_of_any_shape(rows: Sequence[Row]) -> list[Row]:
    """An import whose shape is unknown may be of any, so it competes with the results of all."""
    measured = {row["kernel"] for row in rows if row["evidence"] == "measured"}
    rows = [row for row in rows if row["shape"] or row["evidence"] != "imported" or row["kernel"] not in measured]
    shapeless = {row["kernel"] for row in rows if row["evidence"] == "imported" and not row["shape"]}
    rows = [row for row in rows if row["evidence"] != "estimated" or row["kernel"] not in shapeless]
    return _strongest(rows, lambda row: (row["kernel"], frozenset(row["shape"].items())))


def _listing(names: Sequence[str], most: int = 8) -> str:
    distinct = list(dict.fromkeys(names))
    return "; ".join(distinct[:most]) + "; ..." * (len(distinct) > most)


def _no_winner(database: Database, kernel: str | None, has_tasks: bool) -> NoResultError:
    if has_tasks:
        return NoResultError(
            f"the latest version of {kernel or 'each kernel'} has no candidate that works; `farm trials` shows why"
        )
    if not (names := queries.kernels(database)):
        return NoResultError(f"the store {database.location} has no results; run `farm tune`, or check --db")
    close = difflib.get_close_matches(kernel or "", names, 1)
    hint = f"did you mean {close[0]}?" if close else f"it has {_listing(names)}"
    return NoResultError(f"the store {database.location} has no kernel {kernel!r}; {hint}")


def select(database: Database, kernel: str | None, shape: Shape | None, device: str | None, nearest: bool) -> list[Row]:
    """The winners' rows; never none. `shape` may give only some of the variables."""
    if nearest and shape is None:
        raise FarmError("--nearest needs a --shape to be near to")
    tasks = current(queries.standings(database, kernel))
    if not (rows := [row for row in tasks if row["time_ms"] is not None]):
        raise _no_winner(database, kernel, bool(tasks))
    subject = kernel or "the store"
    # One device's whole name may be a part of another's.
    exact = [row for row in rows if device is not None and row["device"].casefold() == device.casefold()]
    if not (on_device := exact or [row for row in rows if matches(device, row["device_kind"], row["device"])]):
        raise NoResultError(f"{subject} has no result on {device!r}, only on {_listing([r['device'] for r in rows])}")
    if shape is None:
        return _strongest_of_any_shape(on_device)
    tuned = _listing([assignments(row["shape"]) or "no shape" for row in on_device])
    if not (comparable := [row for row in on_device if shape.keys() <= row["shape"].keys()]):
        raise FarmError(f"--shape {assignments(shape)} names a variable that {subject} lacks; it has {tuned}")
    if nearest:
        comparable = _strongest(comparable, lambda row: row["kernel"])
        return _least(
            comparable, lambda row: (row["kernel"], row["device"]), lambda row: shape_distance(shape, row["shape"])
        )
    if found := [row for row in comparable if shape.items() <= row["shape"].items()]:
        return _strongest(found, lambda row: (row["kernel"], frozenset(row["shape"].items())))
    raise NoResultError(
        f"{subject} has no result at {assignments(shape)}, only at {tuned}; "
        "tune that shape, or ask `farm best` for the --nearest"
    )


def best(
    db: str | os.PathLike[str] | None,
    kernel: str | None,
    shape: Shape | None,
    device: str | None,
    nearest: bool,
) -> list[Result]:
    with Database(Location.parse(db), writable=False) as database:
        return [result_of(row) for row in select(database, kernel, shape, device, nearest)]
