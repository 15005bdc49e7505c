"""Stores recorded tables. A row's uid is a digest of what it says, so it is stored once however often it comes.

Of a candidate's rows, those count that the latest import with that candidate held. They are those of its latest run,
unless that import also held rows that were stored before: then all that it held share its highest `revision`.
"""

import functools
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, insert, select, update

from farm.db import starting_points
from farm.db.database import Database, insert_or
from farm.db.run_storage import trial_row
from farm.db.tables import IMPORTED, runs, tasks, trials, winners
from farm.records.candidate import Candidate, Config
from farm.records.digest import digest
from farm.records.measurement import Measurement, Status, Trial
from farm.records.starting_points import ConfigTable
from farm.records.table import UNSOUND, Row, Table, representative, typed

_BATCH = 5000
_BY_ID = update(trials).where(trials.c.id == bindparam("trial_id"))


class _Stored(NamedTuple):
    id: int
    run_id: int
    status: Status
    time_ms: float | None
    revision: int


def _task_key(table: Table, device: str | None = None, more_parameters: Sequence[str] = ()) -> str:
    parameters = sorted((*table.parameters, *more_parameters))
    return digest(table.kernel, IMPORTED, parameters, table.shape, device or table.device)


def _uids(key: str, row: Row) -> Iterator[str]:
    """A file may hold one result several times."""
    uid = digest(key, row.candidate.values, row.candidate.transforms, row.status, row.time_ms)
    while True:
        yield uid
        uid = digest(uid)


def _trials(table: Table) -> dict[str, Trial]:
    found: dict[str, Trial] = {}
    key = _task_key(table)
    for row in table.rows:
        uid = next(uid for uid in _uids(key, row) if uid not in found)
        measurement = Measurement(row.status, () if row.time_ms is None else (row.time_ms,))
        found[uid] = Trial(row.candidate, "search", measurement, evidence="imported", uid=uid)
    return found


def _identity(config: Config, transforms: Sequence[str]) -> str:
    """A store may hold "37" from one import and 37 from another."""
    return repr([*(typed(config[name]) for name in sorted(config)), *transforms])


def _rows_of(connection: Connection, task_id: int) -> Iterator[Any]:
    names = "id uid run_id config transforms status time_ms conditions".split()
    query = select(*(trials.c[name] for name in names)).where(trials.c.task_id == task_id).order_by(trials.c.id)
    with connection.execute(query, execution_options={"yield_per": _BATCH}) as rows:
        yield from rows


def _stored(row: Any) -> _Stored:
    return _Stored(row.id, row.run_id, row.status, row.time_ms, row.conditions.get("revision", 0))


def _latest(rows: Sequence[_Stored]) -> list[_Stored]:
    if revision := max(row.revision for row in rows):
        return [row for row in rows if row.revision == revision]
    run_id = max(row.run_id for row in rows)
    return [row for row in rows if row.run_id == run_id]


def choose_winner(connection: Connection, task_id: int) -> None:
    """Choose an imported task's winner from its trials, or leave it none. A candidate that ever went wrong is out."""
    history: dict[str, list[_Stored]] = defaultdict(list)
    for row in _rows_of(connection, task_id):
        history[_identity(row.config, row.transforms)].append(_stored(row))
    sound = (_latest(rows) for rows in history.values() if not any(row.status in UNSOUND for row in rows))
    chosen = (rows[representative(rows)] for rows in sound)
    fastest = min(((row.time_ms, row.id) for row in chosen if row.time_ms), default=None)
    connection.execute(delete(winners).where(winners.c.task_id == task_id))
    if fastest is not None:
        connection.execute(insert(winners), {"task_id": task_id, "trial_id": fastest[1], "build": {}})


def _locked_task(connection: Connection, key: str) -> int | None:
    query = select(tasks.c.id).where(tasks.c.key == key).with_for_update(key_share=True)
    task_id: int | None = connection.scalar(query)
    return task_id


def _open_task(connection: Connection, table: Table, run_id: int) -> int:
    """This also locks it against another import."""
    row: dict[str, Any] = dict.fromkeys(("target", "arch", "driver", "toolchain"), "")
    row |= {"key": _task_key(table), "kernel": table.kernel, "version": IMPORTED, "shape": table.shape}
    row |= {"device": table.device, "device_kind": IMPORTED, "limits": {}, "last_run_id": run_id}
    configs = [each.candidate.config for each in table.rows]
    row["spec"] = {"params": {name: list(dict.fromkeys(each[name] for each in configs)) for name in table.parameters}}
    statement = insert_or(connection, tasks).values(**row)
    statement = statement.on_conflict_do_update(index_elements=["key"], set_={"last_run_id": run_id})
    return int(connection.execute(statement.returning(tasks.c.id)).scalar_one())


def _adopt(connection: Connection, table: Table, held: Mapping[str, Trial], missing: dict[str, Trial]) -> None:
    """Put right the rows that an earlier import read from the same file in another way, and take them off `missing`."""
    key = _task_key(table)
    readings = ((device, more) for device in (table.device, table.file_stem) for more in ((), table.other_columns))
    for former_key in dict.fromkeys(_task_key(table, *reading) for reading in readings):
        if not missing or (former_id := _locked_task(connection, former_key)) is None:
            continue
        moves, run_id = [], 0
        for old in _rows_of(connection, former_id):
            if old.uid not in held:
                config = {name: typed(old.config[name]) for name in table.parameters}
                uids = _uids(key, Row(Candidate.of(config, tuple(old.transforms)), old.status, old.time_ms))
                if missing.pop(uid := next(uid for uid in uids if uid in missing or uid not in held), None):
                    moves.append({"trial_id": old.id, "uid": uid, "config": config})
                    run_id = max(run_id, old.run_id)
        if moves:
            task_id = _locked_task(connection, key) or _open_task(connection, table, run_id)
            connection.execute(_BY_ID.values(task_id=task_id), moves)
            choose_winner(connection, former_id)
            is_empty = ~exists().where(trials.c.task_id == former_id)
            connection.execute(delete(tasks).where(tasks.c.id == former_id, is_empty))


def _new_run(connection: Connection, kernel: str) -> int:
    run = {"kernel": kernel, "strategy": "import", "seed": 0, "options": {}, "host": socket.gethostname()}
    statement = insert(runs).values(**run, started_at=(now := datetime.now(UTC)), ended_at=now, outcome="done")
    return int(connection.execute(statement.returning(runs.c.id)).scalar_one())


def _insert(connection: Connection, table: Table, new: Sequence[Trial], run_id: int) -> None:
    task_id = _open_task(connection, table, run_id)
    statement = insert_or(connection, trials).on_conflict_do_nothing(index_elements=["uid"])
    for start in range(0, len(new), _BATCH):
        connection.execute(statement, [trial_row(run_id, task_id, trial) for trial in new[start : start + _BATCH]])


def _revise(connection: Connection, task_id: int, held: Mapping[str, Trial]) -> set[int]:
    """Make the rows that a table holds those that count. Returns the runs whose failures still overrule some."""
    history: dict[str, list[_Stored]] = defaultdict(list)
    own: dict[str, list[_Stored]] = defaultdict(list)
    for row in _rows_of(connection, task_id):
        history[identity := _identity(row.config, row.transforms)].append(stored := _stored(row))
        if row.uid in held:
            own[identity].append(stored)
    changes, overruling = [], set[int]()
    for identity, rows in own.items():
        if _latest(history[identity]) != rows:
            revision = 1 + max(row.revision for row in history[identity])
            changes += [{"trial_id": row.id, "conditions": {"revision": revision}} for row in rows]
        if rows[representative(rows)].status == "ok":
            overruling.update(row.run_id for row in history[identity] if row.status in UNSOUND)
    if changes:
        connection.execute(_BY_ID, changes)
    return overruling


def _store(
    connection: Connection, table: Table, held: Mapping[str, Trial], run: Callable[[], int]
) -> tuple[int, set[int]]:
    key = _task_key(table)
    _locked_task(connection, key)
    stored = set(connection.scalars(select(trials.c.uid).join(tasks).where(tasks.c.key == key)))
    missing = {uid: trial for uid, trial in held.items() if uid not in stored}
    _adopt(connection, table, held, missing)
    if missing:
        _insert(connection, table, list(missing.values()), run())
    if (task_id := _locked_task(connection, key)) is None:
        return 0, set()
    overruling = _revise(connection, task_id, held) if stored or len(missing) < len(held) else set()
    choose_winner(connection, task_id)
    return len(missing), overruling


def _store_all(
    connection: Connection, prepared: Sequence[tuple[Table | ConfigTable, Mapping[str, Trial]]]
) -> list[tuple[int, set[int]]]:
    """A table is a run of its own, but that the shapes of one file share theirs."""
    outcomes, shared = [], dict[object, Callable[[], int]]()
    for table, held in prepared:
        run = functools.cache(functools.partial(_new_run, connection, table.kernel))
        if isinstance(table, ConfigTable):
            if rows := starting_points.rows_to_add(connection, table):
                starting_points.add(connection, rows, run())
            outcomes.append((len(rows), set[int]()))
        else:
            outcomes.append(_store(connection, table, held, shared.setdefault(table.part_of or object(), run)))
    return outcomes


def store_tables(
    database: Database, tables: Sequence[Table | ConfigTable], warn: Callable[[str], None] = lambda _: None
) -> list[int]:
    """All of them, or none; a later one corrects an earlier one. Returns how many of each one's rows were new."""
    prepared = [(table, _trials(table) if isinstance(table, Table) else {}) for table in tables]
    outcomes = database.transact(lambda connection: _store_all(connection, prepared))
    for table, (_, overruling) in zip(tables, outcomes, strict=True):
        if overruling:
            warn(
                f"{table.kernel} on {table.device}: a config that is ok here crashed or gave a wrong result in run "
                f"{', '.join(map(str, sorted(overruling)))}, so it never wins; `farm forget` removes a mistaken import"
            )
    return [count for count, _ in outcomes]
