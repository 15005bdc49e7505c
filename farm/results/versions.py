"""Which of a kernel's stored versions answers, and what a reader should know of the others."""

import math
import os
import socket
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from farm.db.queries import Row
from farm.db.tables import IMPORTED
from farm.records.candidate import assignments
from farm.records.digest import differing, file_digests
from farm.records.errors import NoResultError
from farm.records.spelling import option
from farm.results.result import version_of
from farm.text.formatting import first_few


def least(rows: Sequence[Row], group: Callable[[Row], Hashable], key: Callable[[Row], Any]) -> list[Row]:
    """The rows that have their group's least key."""
    keys: dict[Hashable, list[Any]] = {}
    for row in rows:
        keys.setdefault(group(row), []).append(key(row))
    smallest = {its: min(found) for its, found in keys.items()}
    return [row for row in rows if key(row) == smallest[group(row)]]


def _place(row: Row) -> Hashable:
    return row["kernel"], frozenset(row["shape"].items()), row["device"]


def _staleness(row: Row) -> tuple[float, ...]:
    """A run in which nothing works hides no earlier winner."""
    if row["version"] == IMPORTED:  # tables with other columns are other tasks, and none is staler than another
        return (row["time_ms"] or math.inf,)
    return row["time_ms"] is None, -row["last_run_id"]


def _latest(rows: Sequence[Row]) -> list[Row]:
    return least(rows, lambda row: (_place(row), row["version"] == IMPORTED), _staleness)


def _without_outdated(rows: Sequence[Row]) -> list[Row]:
    """A task is outdated if a later one with a winner has found other contents in a file that it read."""
    seen: dict[Hashable, dict[str, str | None]] = {}
    outdated = set()
    for row in sorted((row for row in rows if row["time_ms"]), key=_staleness):
        # Headers are a node's own, and the reference's files the coordinator's.
        parts = {(row["kernel"], row["device"], row["toolchain"]): row["reads"], row["kernel"]: row["opened"]}
        if any(differing(files or {}, seen.get(scope, {})) for scope, files in parts.items()):
            outdated.add(row["id"])
            continue
        for scope, files in parts.items():
            seen.setdefault(scope, {}).update(files or {})
    return [row for row in rows if row["id"] not in outdated]


def current(rows: Sequence[Row]) -> list[Row]:
    """Of each kernel's last version with a winner, and of its imports, the latest task for each shape and device."""
    tuned = sorted((row for row in rows if row["version"] != IMPORTED), key=_staleness, reverse=True)
    latest = {row["kernel"]: row["version"] for row in tuned}
    return _without_outdated(_latest([row for row in rows if row["version"] in (IMPORTED, latest.get(row["kernel"]))]))


def tasks_of(rows: Sequence[Row], wanted: str) -> list[Row]:
    """Those of the version that `wanted` is, or begins."""
    wanted = wanted.strip().lower()
    found = [row for row in rows if version_of(row) == wanted]
    found = found or [
        row for row in rows if wanted and (version_of(row).startswith(wanted) or row["version"] == wanted)
    ]
    if len({row["version"] for row in found}) != 1:
        cause = "begins several versions" if found else "is not a version in the store"
        raise NoResultError(f"{option('version', wanted, True)} {cause}; there are {listing(rows) or 'none'}")
    return found


def of_version(rows: Sequence[Row], wanted: str) -> list[Row]:
    return _latest(tasks_of(rows, wanted))


def listing(rows: Sequence[Row]) -> str:
    """Their versions, the last tuned first."""
    return ", ".join(list(dict.fromkeys(map(version_of, sorted(rows, key=lambda row: -row["last_run_id"]))))[:20])


def only_earlier(rows: Sequence[Row], answering: Sequence[Row]) -> list[Row]:
    """The latest winner of each shape and device at which none of the `answering` is a tuned one."""
    covered = {_place(row) for row in answering if row["time_ms"] and row["version"] != IMPORTED}
    return _latest(
        [row for row in rows if row["time_ms"] and row["version"] != IMPORTED and _place(row) not in covered]
    )


def earlier_text(earlier: Sequence[Row]) -> str:
    places = [f"{assignments(row['shape']) or row['device']} ({option('version', version_of(row))})" for row in earlier]
    return f"only an earlier version of {earlier[0]['kernel']} has a winner at {first_few(places)}"


def _changed_files(row: Row) -> list[str]:
    """None are known where the spec is not at hand, as on another machine."""
    if not (origin := row["origin"]) or not os.path.exists(origin["spec"]):
        return []
    files = {**origin["files"], **((row["reads"] or {}) if origin["builder"] == socket.gethostname() else {})}
    return differing(files, file_digests(files))


def caveats(rows: Sequence[Row], answers: Sequence[Row], is_chosen: bool) -> Iterator[str]:
    """Why the `answers` may not be what their reader expects. `is_chosen` if their version was asked for."""
    for kernel in dict.fromkeys(row["kernel"] for row in answers if row["version"] != IMPORTED):
        ours = [row for row in answers if row["kernel"] == kernel and row["version"] != IMPORTED]
        if changed := list(dict.fromkeys(path for row in ours for path in _changed_files(row))):
            names = first_few(changed, 4, ", ")
            yield f"{names} {'have' if changed[1:] else 'has'} changed since {kernel} was tuned; tune it again"
        if is_chosen:
            continue
        places, last_run = {_place(row) for row in ours}, max(row["last_run_id"] for row in ours)
        others = [row for row in rows if row["kernel"] == kernel and row["version"] != IMPORTED and row not in ours]
        if any(row["last_run_id"] > last_run and not row["time_ms"] and _place(row) in places for row in others):
            yield f"the last run of {kernel} found nothing that works, so this is the earlier version {listing(ours)}"
        spec = (ours[0]["origin"] or {}).get("spec")
        namesakes = {
            row["origin"]["spec"]: row for row in sorted(others, key=_staleness, reverse=True) if row["origin"]
        }
        for path, row in namesakes.items():
            if spec and path != spec and row["version"] != ours[0]["version"] and os.path.exists(path):
                yield f"this is {kernel} of {spec}; {path} has that name too, as {option('version', version_of(row))}"
