"""Stores recorded tables. A row's uid is a digest of what it says, so it is stored once however often it comes."""

import socket
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from db.database import Database, insert_or
from db.journal import trial_row
from db.tables import IMPORTED, runs, tasks, trials, winners
from records.digest import digest
from records.measurement import Measurement, Trial
from records.table import UNSOUND, Table

_BATCH = 5000


def _task_key(table: Table) -> str:
    return digest(table.kernel, IMPORTED, sorted(table.parameters), table.shape, table.device)


def _trials(table: Table, key: str) -> list[Trial]:
    found: dict[str, Trial] = {}
    for row in table.rows:
        uid = digest(key, row.candidate.values, row.candidate.transforms, row.status, row.time_ms)
        while uid in found:  # a file may hold one result twice
            uid = digest(uid)
        measurement = Measurement(row.status, () if row.time_ms is None else (row.time_ms,))
        found[uid] = Trial(row.candidate, "search", measurement, evidence="imported", uid=uid)
    return list(found.values())


def _open_task(connection: Connection, table: Table, run_id: int) -> int:
    row: dict[str, Any] = dict.fromkeys(("target", "arch", "driver", "toolchain"), "")
    row |= {"key": _task_key(table), "kernel": table.kernel, "version": IMPORTED, "shape": table.shape}
    row |= {"device": table.device, "device_kind": IMPORTED, "limits": {}, "last_run_id": run_id}
    configs = [each.candidate.config for each in table.rows]
    row["spec"] = {"params": {name: list(dict.fromkeys(each[name] for each in configs)) for name in table.parameters}}
    statement = insert_or(connection, tasks).values(**row)
    statement = statement.on_conflict_do_update(index_elements=["key"], set_={"last_run_id": run_id})
    return int(connection.execute(statement.returning(tasks.c.id)).scalar_one())


def crown(connection: Connection, task_id: int) -> None:
    query = select(trials.c.id, trials.c.config, trials.c.transforms).where(trials.c.task_id == task_id)
    failed = connection.execute(query.where(trials.c.status.in_(UNSOUND)))
    unsound = {digest(row.config, row.transforms) for row in failed}
    # The fastest is most likely sound, and the others are then not read.
    working = query.where(trials.c.status == "ok").order_by(trials.c.time_ms, trials.c.id)
    with connection.execute(working, execution_options={"yield_per": 100}) as rows:
        fastest = next((row.id for row in rows if digest(row.config, row.transforms) not in unsound), None)
    connection.execute(delete(winners).where(winners.c.task_id == task_id))
    if fastest is not None:
        connection.execute(insert(winners), {"task_id": task_id, "trial_id": fastest, "build": {}})


def _store(connection: Connection, table: Table, its_trials: Sequence[Trial]) -> int:
    of_table = select(trials.c.uid).join(tasks).where(tasks.c.key == _task_key(table))
    stored = set(connection.scalars(of_table))
    if not (new := [trial for trial in its_trials if trial.uid not in stored]):
        return 0
    run = {"kernel": table.kernel, "strategy": "import", "seed": 0, "options": {}, "host": socket.gethostname()}
    run_id = connection.execute(
        insert(runs).values(**run, started_at=datetime.now(UTC)).returning(runs.c.id)
    ).scalar_one()
    task_id = _open_task(connection, table, run_id)  # which also locks it against another import
    statement = insert_or(connection, trials).on_conflict_do_nothing(index_elements=["uid"])
    for start in range(0, len(new), _BATCH):
        connection.execute(statement, [trial_row(run_id, task_id, trial) for trial in new[start : start + _BATCH]])
    crown(connection, task_id)
    connection.execute(update(runs).where(runs.c.id == run_id).values(ended_at=datetime.now(UTC), outcome="done"))
    return len(new)


def store_tables(database: Database, tables: Sequence[Table]) -> list[int]:
    """All of them, or none. Returns how many of each one's rows were new."""
    prepared = [(table, _trials(table, _task_key(table))) for table in tables]
    return database.transact(lambda connection: [_store(connection, table, its) for table, its in prepared])
