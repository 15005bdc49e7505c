"""What one run writes to the store, and reads back in order to carry on."""

import dataclasses
import os
import socket
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, exists, func, insert, select, update

from farm.db import logs, past_winners, starting_points, trees
from farm.db.database import Database, insert_or
from farm.db.queries import threads_of
from farm.db.tables import runs, tasks, trials, winner_files, winners
from farm.records import decision_tree
from farm.records.candidate import Candidate, Config, Shape
from farm.records.data_sets import Coverage
from farm.records.decision_tree import Sizes
from farm.records.digest import FileDigests
from farm.records.job import Build
from farm.records.kernel import Arg, Fill, Geometry, Launch, arguments_from_json
from farm.records.log import Log, Subject
from farm.records.measurement import Measurement, Trial
from farm.records.ranges import RangeBinary, RangeResult
from farm.records.starting_points import nearest_first
from farm.records.table import UNSOUND
from farm.records.task import Origin, Task, Winner, revision_of, version_label

TRIAL_ID = select(trials.c.id).where(trials.c.uid == bindparam("uid"))


def storable(text: str | None) -> str | None:
    """Postgres takes no NUL, and neither database a lone surrogate; a candidate's output may hold anything."""
    return text and text.replace("\0", "\ufffd").encode(errors="replace").decode()


def storable_json(value: Any) -> Any:
    """Postgres could store such text within JSON, but no query could then read the value."""
    if isinstance(value, Mapping):
        return {storable(key): storable_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(storable_json, value))
    return storable(value) if isinstance(value, str) else value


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
        "energy_j": measurement.energy_j,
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
            {key: value for key, value in vars(arg).items() if value is not None and key != "is_supplied"}
            for arg in build.args
        ],
        "launches": [launch.as_json() for launch in build.launches],
        "scratch": build.scratch,
        "symbols": build.symbols,
        "threads": build.threads,
    }


def _binary(run_id: int, binary: RangeBinary) -> dict[str, Any]:
    """Under `row` is what `tasks_with_winners` would give, were it the winner at the shape where it was timed."""
    trial, names = (
        trial_row(run_id, 0, binary.trial),
        "config transforms purpose time_ms spread_ms resources conditions",
    )
    row = {name: trial[name] for name in names.split()}
    row |= {"shape": binary.timed_at, "build": _manifest(binary.build), "coverage": vars(binary.coverage)}
    failures = {shape: storable(error) for shape, error in binary.failures.items()}
    return {"row": row, **vars(binary.sizing), "checked_at": binary.checked_at, "failed_at": failures}


def stored_build(connection: Connection, task_id: int) -> Build | None:
    """That of the task's winner. It lacks what only the runner needs."""
    query = select(winners.c.build, tasks.c.target, tasks.c.spec, trials.c.code).join_from(winners, tasks)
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
            arguments_from_json(each["arguments"]),
            each["geometry"] and Geometry.from_json(each["geometry"]),
            tuple(Fill(**fill) for fill in each.get("fills", ())),
        )
        for each in row.build["launches"]
    )
    rest = {key: row.build[key] for key in ("command", "scratch", "symbols")}
    rest["threads"] = threads_of(row._asdict())
    return Build(row.target, dict(connection.execute(files).all()), args=args, launches=launches, code=row.code, **rest)


def _insert_trials(connection: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
    connection.execute(insert_or(connection, trials).on_conflict_do_nothing(index_elements=["uid"]), rows)


class RunStorage:
    """Writes one tuning run's tasks, trials and winners to the store, and reads earlier trials back."""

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

    def end(self, outcome: str, progress: Mapping[str, Any] | None = None) -> None:
        statement = update(runs).where(runs.c.id == self.run_id).values(ended_at=datetime.now(UTC), outcome=outcome)
        statement = statement.values(seen_at=func.now(), progress=storable_json(progress))
        self._database.transact(lambda connection: connection.execute(statement))

    def open_task(self, task: Task) -> int:
        """The task's id. From now on its version is the kernel's most recently tuned one."""
        device = task.device_type.device
        fresh = {"spec": task.spec, "flops": task.flops, "bytes": task.bytes, "last_run_id": self.run_id}
        fresh["opened"] = task.opened or None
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
            "toolchain": task.device_type.toolchain,
            "limits": device.limits,
            "objective": task.objective,
        }

        def work(connection: Connection) -> int:
            statement = insert_or(connection, tasks).values(**fixed, **fresh)
            statement = statement.on_conflict_do_update(index_elements=["key"], set_=fresh).returning(tasks.c.id)
            return int(connection.execute(statement).scalar_one())

        return self._database.transact(work)

    def reads_by_revision(self, task: Task) -> dict[str, FileDigests]:
        """Of the stored tasks that differ from this one only in their headers, the last tuned first."""
        query = select(tasks.c.key, tasks.c.reads).where(tasks.c.kernel == task.kernel)
        query = query.where((tasks.c.key == task.key) | tasks.c.key.startswith(f"{task.key}.h"))
        rows = self._database.read(
            lambda connection: connection.execute(query.order_by(tasks.c.last_run_id.desc())).all()
        )
        return {revision_of(row.key): row.reads or {} for row in rows}

    def shapes_like(self, task: Task) -> list[Shape]:
        """Of the tasks with a winner or a wrong result that differ from this one only in shape, the latest first."""
        is_wrong = exists().where(trials.c.task_id == tasks.c.id, trials.c.status.in_(UNSOUND))
        query = select(tasks.c.key, tasks.c.shape).where(tasks.c.id.in_(select(winners.c.task_id)) | is_wrong)
        query = query.where(tasks.c.kernel == task.kernel, tasks.c.version == task.version)
        query = query.order_by(tasks.c.last_run_id.desc())
        rows = self._database.read(lambda connection: connection.execute(query).all())
        return [row.shape for row in rows if row.key.startswith(dataclasses.replace(task, shape=row.shape).key)]

    def traps(self, task_ids: Sequence[int]) -> list[Sizes]:
        """Of the trees that these tasks have."""
        return [sizes for row, _ in trees.of_tasks(self._database, task_ids) for sizes in row["tree"]["traps"]]

    def store_range(self, task_ids: Sequence[int], result: RangeResult) -> None:
        """`task_ids` are those of the shapes that were measured."""
        tree: dict[str, Any] = {"dynamic": result.tree.dynamic, "shape": result.tree.shape}
        tree |= {"expected_loss": result.expected_loss, "held_out": result.held_out, "is_whole": result.is_whole}
        tree |= {"traps": result.traps, "tree": decision_tree.as_json(result.tree.root)}
        unsound = dict.fromkeys([*trees.unsound(self._database, task_ids), *result.unsound])
        tree |= {"constraints": result.constraints, "unsound": [[each.config, each.transforms] for each in unsound]}
        tree |= {"binaries": [_binary(self.run_id, each) for each in result.binaries]}
        builds = enumerate(each.build for each in result.binaries)
        files = {f"{number}/{name}": content for number, build in builds for name, content in build.files.items()}
        self._database.transact(lambda connection: trees.store(connection, self.run_id, task_ids, tree, files))

    def note_failed_check(self, task: Task, fixed: Shape, candidate: Candidate, sizes: Sizes) -> None:
        """In the stored trees of the task's range, which has the `fixed` values of the other variables."""
        self._database.transact(lambda connection: trees.note_failure(connection, task, fixed, candidate, sizes))

    def add_reads(self, task_id: int, reads: FileDigests) -> None:
        def work(connection: Connection) -> None:
            known = connection.scalar(
                select(tasks.c.reads).where(tasks.c.id == task_id).with_for_update(key_share=True)
            )
            connection.execute(update(tasks).where(tasks.c.id == task_id).values(reads={**reads, **(known or {})}))

        self._database.transact(work)

    def namesake(self, task: Task) -> tuple[str, str] | None:
        """The path and the version of another spec that has answered to the kernel's name until now."""
        query = select(tasks.c.key, tasks.c.version, winners.c.origin).join_from(tasks, winners)
        query = query.where(
            tasks.c.kernel == task.kernel, tasks.c.last_run_id != self.run_id, winners.c.origin.is_not(None)
        )
        row = self._database.read(
            lambda connection: connection.execute(query.order_by(tasks.c.last_run_id.desc()).limit(1)).first()
        )
        if not (row and task.origin) or row.version == task.version or row.origin["spec"] == task.origin.spec:
            return None
        return (
            (row.origin["spec"], version_label(row.version, revision_of(row.key)))
            if os.path.exists(row.origin["spec"])
            else None
        )

    def coverage(self, task_id: int) -> Coverage | None:
        """Of the task's winner, unless an earlier release chose it."""
        query = select(winners.c.coverage).where(winners.c.task_id == task_id)
        stored = self._database.read(lambda connection: connection.scalar(query))
        return Coverage(tuple(stored["passed"]), stored["set_aside"]) if stored else None

    def trials_after(self, task_id: int, after: int, with_own: bool = False) -> tuple[list[Trial], int]:
        """The task's trials with an id above `after`, and the last id. This run's own come only `with_own`."""
        newer = (trials.c.task_id == task_id) & (trials.c.id > after)
        query = select(trials).where(newer if with_own else newer & (trials.c.run_id != self.run_id))

        def work(connection: Connection) -> tuple[list[Trial], int]:
            last = connection.scalar(select(func.max(trials.c.id)).where(newer))
            return list(map(stored_trial, connection.execute(query.order_by(trials.c.id)))), last or after

        return self._database.read(work)

    def history(self, subject: Subject, task_id: int, estimates: bool) -> list[Log]:
        return logs.history(self._database, subject, task_id, estimates)

    def starting_points(self, subject: Subject) -> list[Config]:
        return nearest_first(starting_points.tables_of(self._database, subject.kernel), subject)

    def winning_trial(self, task_id: int) -> Trial | None:
        query = select(trials).join(winners, winners.c.trial_id == trials.c.id).where(winners.c.task_id == task_id)
        row = self._database.transact(lambda connection: connection.execute(query).first())
        return stored_trial(row) if row else None

    def commit_together(self, new: Sequence[tuple["RunStorage", int, Trial]]) -> None:
        """Store trials in one transaction. Each comes with its run, which is of this store, and its task's id."""
        rows = [trial_row(storage.run_id, task_id, trial) for storage, task_id, trial in new]
        self._database.transact(lambda connection: _insert_trials(connection, rows))

    def commit(
        self,
        task_id: int,
        new: Sequence[Trial],
        winner: Winner | None = None,
        depose: bool = False,
        origin: Origin | None = None,
    ) -> None:
        """Store trials and, in the same transaction, replace the task's winner or (`depose`) remove it."""
        rows = [trial_row(self.run_id, task_id, trial) for trial in new]

        def work(connection: Connection) -> None:
            if rows:
                _insert_trials(connection, rows)
            if winner is None and not depose:
                return
            # Farms that share the task take turns here, so a winner never has another's files.
            connection.execute(select(tasks.c.id).where(tasks.c.id == task_id).with_for_update(key_share=True))
            if winner is not None:
                past_winners.keep(connection, task_id, self.run_id)
            for table in (winners, winner_files):
                connection.execute(delete(table).where(table.c.task_id == task_id))
            if winner is not None:
                self._store_winner(connection, task_id, winner, origin)

        self._database.transact(work)

    @staticmethod
    def _store_winner(connection: Connection, task_id: int, winner: Winner, origin: Origin | None) -> None:
        trial_id, default_id = (
            trial and connection.scalar(TRIAL_ID, {"uid": trial.uid}) for trial in (winner.trial, winner.default)
        )
        row = {"task_id": task_id, "trial_id": trial_id, "default_trial_id": default_id}
        described = {"coverage": winner.coverage and vars(winner.coverage), "origin": origin and vars(origin)}
        connection.execute(insert(winners), {**row, **described, "build": _manifest(winner.build)})
        files = [{"task_id": task_id, "name": name, "content": text} for name, text in winner.build.files.items()]
        connection.execute(insert(winner_files), files)
