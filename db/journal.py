"""What one run writes to the store, and reads back in order to carry on."""

import dataclasses
import socket
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Row, Table, bindparam, delete, insert, select, update
from sqlalchemy.dialects import postgresql, sqlite

from db import logs
from db.database import Database
from db.tables import runs, tasks, trials, winner_files, winners
from records.candidate import Candidate
from records.job import Build
from records.kernel import Arg, Geometry, Launch
from records.log import Log, Subject
from records.measurement import Measurement, Trial
from records.task import Task, Winner

TRIAL_ID = select(trials.c.id).where(trials.c.uid == bindparam("uid"))


def insert_or(connection: Connection, table: Table) -> Any:
    """An INSERT that has `ON CONFLICT`, which both databases spell alike."""
    return (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)


def storable(text: str | None) -> str | None:
    """Postgres takes no NUL, and neither database a lone surrogate; a candidate's output may hold anything."""
    return text and text.replace("\0", "\ufffd").encode(errors="replace").decode()


def stored_trial(row: Row[Any]) -> Trial:
    measurement = Measurement(row.status, tuple(row.samples_ms), row.error, row.conditions)
    candidate = Candidate.of(row.config, tuple(row.transforms))
    stored = {name: getattr(row, name) for name in "code resources strategy evidence features uid policy".split()}
    return Trial(candidate, row.purpose, measurement, **stored)


def trial_row(run_id: int, task_id: int, trial: Trial) -> dict[str, Any]:
    measurement = trial.measurement
    return {
        "uid": trial.uid,
        "run_id": run_id,
        "task_id": task_id,
        "config": trial.candidate.config,
        "transforms": trial.candidate.transforms,
        "purpose": trial.purpose,
        "strategy": trial.strategy,
        "policy": storable(trial.policy),
        "status": measurement.status,
        "error": storable(measurement.error),
        "evidence": trial.evidence,
        "time_ms": measurement.time_ms,
        "spread_ms": measurement.spread_ms,
        "samples_ms": measurement.samples_ms,
        "code": trial.code,
        "resources": trial.resources,
        "features": trial.features,
        "conditions": measurement.conditions,
        "created_at": datetime.now(UTC),
    }


def _manifest(build: Build) -> dict[str, Any]:
    """All of a build but its files, as JSON."""
    return {
        "command": build.command,
        "args": [
            {key: value for key, value in vars(arg).items() if value is not None and key != "file"}
            for arg in build.args
        ],
        "launches": [dataclasses.asdict(launch) for launch in build.launches],
        "scratch": build.scratch,
        "symbols": build.symbols,
    }


def stored_build(connection: Connection, task_id: int) -> Build | None:
    """That of the task's winner. It lacks what only the runner needs."""
    query = select(winners.c.build, tasks.c.target, trials.c.code).join_from(winners, tasks)
    query = query.join(trials, trials.c.id == winners.c.trial_id)
    if not (row := connection.execute(query.where(tasks.c.id == task_id)).first()):
        return None

    def frozen(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}

    files = select(winner_files.c.name, winner_files.c.content).where(winner_files.c.task_id == task_id)
    args = tuple(Arg(**frozen(arg)) for arg in row.build["args"])
    launches = tuple(
        Launch(
            each["module"],
            each["function"],
            tuple(each["arguments"]),
            each["geometry"] and Geometry(**frozen(each["geometry"])),
        )
        for each in row.build["launches"]
    )
    rest = {key: row.build[key] for key in ("command", "scratch", "symbols")}
    return Build(row.target, dict(connection.execute(files).all()), args=args, launches=launches, code=row.code, **rest)


class Journal:
    def __init__(
        self,
        database: Database,
        kernel: str,
        strategy: str,
        seed: int,
        options: Mapping[str, Any],
        sweep_id: int | None = None,
    ) -> None:
        self._database = database
        row = {
            "kernel": kernel,
            "strategy": strategy,
            "seed": seed,
            "options": options,
            "host": socket.gethostname(),
            "sweep_id": sweep_id,
        }
        statement = insert(runs).values(**row, started_at=datetime.now(UTC)).returning(runs.c.id)
        self.run_id: int = database.transact(lambda connection: connection.execute(statement).scalar_one())

    def end(self, outcome: str) -> None:
        statement = update(runs).where(runs.c.id == self.run_id).values(ended_at=datetime.now(UTC), outcome=outcome)
        self._database.transact(lambda connection: connection.execute(statement))

    def open_task(self, task: Task) -> int:
        """The task's id. From now on its version is the kernel's most recently tuned one."""
        device = task.model.device
        fresh = {"spec": task.spec, "flops": task.flops, "bytes": task.bytes, "last_run_id": self.run_id}
        fixed = {
            "key": task.key,
            "kernel": task.kernel,
            "version": task.version,
            "target": task.target,
            "shape": task.shape,
            "device": device.name,
            "device_kind": device.kind,
            "arch": device.arch,
            "driver": device.driver,
            "toolchain": task.model.toolchain,
            "limits": device.limits,
        }

        def work(connection: Connection) -> int:
            statement = insert_or(connection, tasks).values(**fixed, **fresh)
            statement = statement.on_conflict_do_update(index_elements=["key"], set_=fresh).returning(tasks.c.id)
            return int(connection.execute(statement).scalar_one())

        return self._database.transact(work)

    def others_trials(self, task_id: int, after: int) -> tuple[list[Trial], int]:
        """The task's trials from other runs with an id above `after`, and the `after` for the next call."""
        query = select(trials).where(trials.c.task_id == task_id, trials.c.id > after).order_by(trials.c.id)
        rows = self._database.transact(lambda connection: connection.execute(query).all())
        return [stored_trial(row) for row in rows if row.run_id != self.run_id], rows[-1].id if rows else after

    def history(self, subject: Subject, task_id: int, estimates: bool) -> list[Log]:
        return logs.history(self._database, subject, task_id, estimates)

    def winning_trial(self, task_id: int) -> Trial | None:
        query = select(trials).join(winners, winners.c.trial_id == trials.c.id).where(winners.c.task_id == task_id)
        row = self._database.transact(lambda connection: connection.execute(query).first())
        return stored_trial(row) if row else None

    def commit(self, task_id: int, new: Sequence[Trial], winner: Winner | None = None, depose: bool = False) -> None:
        """Store trials and, in the same transaction, replace the task's winner or (`depose`) remove it."""
        rows = [trial_row(self.run_id, task_id, trial) for trial in new]

        def work(connection: Connection) -> None:
            if rows:
                connection.execute(insert_or(connection, trials).on_conflict_do_nothing(index_elements=["uid"]), rows)
            if winner is None and not depose:
                return
            # Farms that share the task take turns here, so a winner never has another's files.
            connection.execute(select(tasks.c.id).where(tasks.c.id == task_id).with_for_update(key_share=True))
            for table in (winners, winner_files):
                connection.execute(delete(table).where(table.c.task_id == task_id))
            if winner is not None:
                self._crown(connection, task_id, winner)

        self._database.transact(work)

    @staticmethod
    def _crown(connection: Connection, task_id: int, winner: Winner) -> None:
        trial_id, default_id = (
            trial and connection.scalar(TRIAL_ID, {"uid": trial.uid}) for trial in (winner.trial, winner.default)
        )
        row = {"task_id": task_id, "trial_id": trial_id, "default_trial_id": default_id}
        connection.execute(insert(winners), {**row, "build": _manifest(winner.build)})
        files = [{"task_id": task_id, "name": name, "content": text} for name, text in winner.build.files.items()]
        connection.execute(insert(winner_files), files)
