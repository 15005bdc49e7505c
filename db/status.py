"""What runs and sweeps tell of their progress, and what `farm status` reads of it.

The store's clock stamps and ages each heartbeat, so the machines need not agree on the time.
"""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, case, func, select, update

from farm.db.database import Database
from farm.db.queries import Row, among, utc
from farm.db.run_storage import storable_json
from farm.db.tables import runs, sweep_results, sweeps, tasks, trials

SILENT_AFTER = timedelta(seconds=30)
_SEARCHED_FOR_FAILURES = 200_000  # of the latest trials


def beat_of_run(run_id: int, database: Database, progress: Mapping[str, Any]) -> None:
    statement = update(runs).where(runs.c.id == run_id, runs.c.outcome.is_(None))
    statement = statement.values(seen_at=func.now(), progress=storable_json(progress))
    database.transact(lambda connection: connection.execute(statement))


def beat_of_sweep(sweep_id: int, database: Database, progress: Mapping[str, Any]) -> None:
    statement = update(sweeps).where(sweeps.c.id == sweep_id, sweeps.c.outcome == "running")
    statement = statement.values(seen_at=func.now(), progress=storable_json(progress))
    database.transact(lambda connection: connection.execute(statement))


def _latest(
    connection: Connection, query: Select[Any], is_open: ColumnElement[bool], now: datetime, last: int
) -> list[Row]:
    """All that are alive, and the `last` others. The query has a column `heard_at`."""
    heard_at = query.selected_columns.heard_at
    is_alive = is_open & (heard_at > now - SILENT_AFTER)
    parts = (
        query.where(is_alive),
        query.where(~is_alive).order_by(heard_at.desc(), query.selected_columns.id.desc()).limit(last),
    )
    return [
        {**row, "heard_at": utc(row["heard_at"]), "started_at": utc(row["started_at"]), "is_alive": part is parts[0]}
        for part in parts
        for row in connection.execute(part).mappings()
    ]


def _count_trials(connection: Connection, rows: Collection[Row], owner: ColumnElement[int]) -> None:
    failed = func.sum(case((trials.c.status != "ok", 1), else_=0))
    query = select(owner, func.count(), failed).join_from(trials, runs).group_by(owner)
    query = query.where(among(owner, [row["id"] for row in rows]), trials.c.purpose == "search")
    counts = {its: (count, int(failures)) for its, count, failures in connection.execute(query)}
    for row in rows:
        row["trials"], row["failed"] = counts.get(row["id"], (0, 0))


def commands(database: Database, last: int) -> tuple[datetime, list[Row]]:
    """The store's time, and the runs of `tune` and the sweeps: those that are alive, and then the `last` others."""
    with database.reading() as connection:
        now = utc(connection.execute(select(func.now())).scalar_one())
        heard_at = func.coalesce(runs.c.seen_at, runs.c.ended_at, runs.c.started_at).label("heard_at")
        tunes = select(runs, heard_at).where(runs.c.sweep_id.is_(None), runs.c.strategy != "import")
        done = select(func.count()).where(sweep_results.c.sweep_id == sweeps.c.id).scalar_subquery()
        swept = select(sweeps, sweeps.c.seen_at.label("heard_at"), done.label("results"))
        found = [
            row | {"kind": kind}
            for kind, query, is_open in (
                ("tune", tunes, runs.c.outcome.is_(None)),
                ("sweep", swept, sweeps.c.outcome == "running"),
            )
            for row in _latest(connection, query, is_open, now, last)
        ]
        others = sorted((row for row in found if not row["is_alive"]), key=lambda row: row["heard_at"], reverse=True)
        found = [*sorted((row for row in found if row["is_alive"]), key=lambda row: row["started_at"]), *others[:last]]
        for kind, owner in (("tune", runs.c.id), ("sweep", runs.c.sweep_id)):
            _count_trials(connection, [row for row in found if row["kind"] == kind], owner)
        return now, found


def failures(database: Database, run_ids: Collection[int], sweep_ids: Collection[int], most: int) -> list[Row]:
    """The last failed trials of these runs and sweeps, the latest first."""
    own = (trials.c[name] for name in ("id", "config", "transforms", "status", "error", "conditions", "created_at"))
    query = select(*own, trials.c.run_id, runs.c.sweep_id, tasks.c.kernel, tasks.c.shape, tasks.c.device)
    query = query.join_from(trials, tasks).join(runs, runs.c.id == trials.c.run_id)
    query = query.where(trials.c.status != "ok", among(runs.c.id, run_ids) | among(runs.c.sweep_id, sweep_ids))
    with database.reading() as connection:
        first = (connection.scalar(select(func.max(trials.c.id))) or 0) - _SEARCHED_FOR_FAILURES
        query = query.where(trials.c.id > first).order_by(trials.c.id.desc()).limit(most)
        return [dict(row) for row in connection.execute(query).mappings()]
