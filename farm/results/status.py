"""What a store's farm is doing: each run's progress, each device's busy share, and the recent failures."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from farm.db import status as stored
from farm.db.database import Database
from farm.db.queries import Row, utc

_MOST_FAILURES = 20


def _stamp(moment: datetime) -> str:
    return utc(moment).isoformat(timespec="seconds")


def _state(row: Row) -> str:
    if row["is_alive"]:
        return "running"
    return "silent" if row["outcome"] in (None, "running") else str(row["outcome"])


def _run(row: Row, now: datetime) -> dict[str, Any]:
    """Earlier releases told of no progress, and nor has a run in its first seconds."""
    told, is_sweep, is_alive = row["progress"] or {}, row["kind"] == "sweep", row["is_alive"]
    found = {"command": row["kind"], "id": row["id"], "name": row["name" if is_sweep else "kernel"]}
    found |= {"state": _state(row), "host": row["host"], "pid": told.get("pid")}
    found |= {"started_at": _stamp(row["started_at"]), "seen_at": _stamp(row["heard_at"])}
    found["age_s"] = max(round((now - row["heard_at"]).total_seconds()), 0)
    found["progress"] = 1.0 if row["outcome"] == "done" else told.get("progress")
    found |= {"left_s": told.get("left_s") if is_alive else None, "trials": row["trials"], "failed": row["failed"]}
    found |= {"tasks": told.get("tasks"), "tasks_done": row["results"] if is_sweep else told.get("tasks_done")}
    found["tasks_open"] = told.get("tasks_open", 0) if is_alive else 0
    found["open_tasks"] = told.get("open_tasks", []) if is_alive else []
    return found | {"error": told.get("error")}


def _devices(row: Row) -> Iterator[dict[str, Any]]:
    ended = {} if row["is_alive"] else {"held": False, "recently_busy": None}
    for device in (row["progress"] or {}).get("devices", ()):
        yield {"command": row["kind"], "id": row["id"], **device, **ended}


def _failure(row: Row) -> dict[str, Any]:
    owner = {"command": "sweep", "id": row["sweep_id"]} if row["sweep_id"] else {"command": "tune", "id": row["run_id"]}
    trial = {key: row[key] for key in ("kernel", "shape", "device", "config", "transforms", "status", "error")}
    return owner | {"at": _stamp(row["created_at"]), "trial": row["id"], **trial, "node": row["conditions"].get("node")}


def status(database: Database, last: int) -> dict[str, Any]:
    """Of all runs and sweeps that are running, and of the `last` others."""
    if database.empty:
        return {"now": _stamp(datetime.now(UTC)), "runs": [], "devices": [], "failures": [], "warnings": []}
    now, rows = stored.commands(database, last)
    run_ids, sweep_ids = ([row["id"] for row in rows if row["kind"] == kind] for kind in ("tune", "sweep"))
    warnings = [
        {"command": row["kind"], "id": row["id"], **each}
        for row in rows
        for each in reversed((row["progress"] or {}).get("warnings", ()))
    ]
    return {
        "now": _stamp(now),
        "runs": [_run(row, now) for row in rows],
        "devices": [device for row in rows for device in _devices(row)],
        "failures": list(map(_failure, stored.failures(database, run_ids, sweep_ids, _MOST_FAILURES))),
        "warnings": sorted(warnings, key=lambda each: each["at"], reverse=True)[:_MOST_FAILURES],
    }
