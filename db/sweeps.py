"""What a sweep writes to the store, and what it and the report read of sweeps."""

import dataclasses
import socket
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, Text, cast, delete, func, insert, select, union, update

from farm.db.database import Database, insert_or
from farm.db.queries import Row, utc, with_winners
from farm.db.run_storage import TRIAL_ID, storable, storable_json, stored_build, stored_trial
from farm.db.tables import past_winners, runs, sweep_results, sweeps, tasks, trials, winners
from farm.records.candidate import Candidate
from farm.records.digest import digest
from farm.records.job import Build
from farm.records.measurement import Trial
from farm.records.sweep_result import Finding, SweepResult
from farm.records.task import Task, revision_of, version_label

# After so long it is a new sweep, which should have its whole time.
CARRIES_ON_WITHIN = timedelta(hours=12)
_EARLIER_SWEEPS = 10
_FINDING = [sweep_results.c[field.name] for field in dataclasses.fields(Finding)]


def _has_either(keys: tuple[str, str]) -> ColumnElement[bool]:
    return sweeps.c.key.startswith(f"{keys[0]} ") | sweeps.c.key.endswith(f" {keys[1]}")


def _of_any_revision(task: Task) -> ColumnElement[bool]:
    """The revision is known only once the task's data is made."""
    return (tasks.c.kernel == task.kernel) & tasks.c.key.startswith(task.key.partition(".")[0])


class SweepStorage:
    """A sweep's rows in the store. Resumes the last sweep with one of `keys` if it was cut off, or begins a new one.

    The caller must hold the `Claim` on `keys`.
    """

    def __init__(self, database: Database, keys: tuple[str, str], name: str) -> None:
        self._database, now, key = database, datetime.now(UTC), " ".join(keys)

        def work(connection: Connection) -> Any:
            alike = select(sweeps).where(_has_either(keys))
            last = connection.execute(alike.order_by(sweeps.c.id.desc()).limit(1)).first()
            fresh = {"host": socket.gethostname(), "seen_at": func.now(), "outcome": "running", "exit_status": None}
            if last is not None and last.outcome in ("running", "interrupted", "error"):
                is_recent = now - utc(last.seen_at) < CARRIES_ON_WITHIN
                values = fresh if is_recent else {"outcome": last.outcome.replace("running", "killed")}
                connection.execute(update(sweeps).where(sweeps.c.id == last.id).values(values))
                if is_recent:
                    return last
            row: dict[str, Any] = {
                "key": key,
                "name": storable(name),
                "started_at": now,
                "spent_s": 0,
                "devices": {},
                "problems": [],
            }
            return connection.execute(insert(sweeps).values(row | fresh).returning(sweeps)).one()

        row = database.transact(work)
        self.id: int = row.id
        self.started_at = utc(row.started_at)
        self.spent_before_s: float = row.spent_s
        self.devices_before: dict[str, dict[str, Any]] = row.devices

    def note(self, **columns: Any) -> None:
        statement = update(sweeps).where(sweeps.c.id == self.id).values(seen_at=func.now(), **storable_json(columns))
        self._database.transact(lambda connection: connection.execute(statement))

    def forget_stale(self, versions: Mapping[str, Collection[str]]) -> None:
        """What it has found for kernels that were edited before it was carried on."""

        def work(connection: Connection) -> None:
            ours = sweep_results.c.sweep_id == self.id
            found = connection.execute(
                select(tasks.c.id, tasks.c.kernel, tasks.c.version).join(sweep_results).where(ours)
            )
            stale = [row.id for row in found if row.version not in versions.get(row.kernel, [row.version])]
            connection.execute(delete(sweep_results).where(ours, sweep_results.c.task_id.in_(stale)))

        self._database.transact(work)

    def last_runs(self, device: str) -> dict[str, int]:
        """For the tasks on devices of that name, the id of the last run that opened each. Keys have no revision."""
        query = select(tasks.c.key, tasks.c.last_run_id).where(tasks.c.device == device).order_by(tasks.c.last_run_id)
        rows = self._database.read(lambda connection: connection.execute(query).all())
        return {key.partition(".")[0]: run_id for key, run_id in rows}

    def done(self) -> set[str]:
        """The keys of the tasks that it has finished, with no revision."""
        query = select(tasks.c.key).join(sweep_results)
        query = query.where(sweep_results.c.sweep_id == self.id, sweep_results.c.verdict != "unchecked")
        return {
            key.partition(".")[0] for key in self._database.read(lambda connection: connection.scalars(query).all())
        }

    def tried(self, task: Task) -> int:
        """How many new candidates of the task this sweep has stored."""
        query = select(func.count()).select_from(trials).join(tasks).join(runs, runs.c.id == trials.c.run_id)
        query = query.where(_of_any_revision(task), runs.c.sweep_id == self.id, trials.c.purpose == "search")
        return int(self._database.read(lambda connection: connection.execute(query).scalar_one()))

    def trials_by_kernel(self) -> dict[str, int]:
        """Of new candidates."""
        query = select(runs.c.kernel, func.count()).join_from(trials, runs).group_by(runs.c.kernel)
        query = query.where(runs.c.sweep_id == self.id, trials.c.purpose == "search")
        return dict(self._database.read(lambda connection: connection.execute(query).all()))

    def winner_before(self, task_id: int) -> Candidate | None:
        """The task's last winner that this sweep did not choose."""
        won = union(*(select(table.c.trial_id).where(table.c.task_id == task_id) for table in (winners, past_winners)))
        query = select(trials.c.config, trials.c.transforms).join_from(trials, runs).order_by(trials.c.id.desc())
        query = query.where(trials.c.id.in_(won), runs.c.sweep_id.is_distinct_from(self.id)).limit(1)
        row = self._database.read(lambda connection: connection.execute(query).first())
        return Candidate.of(row.config, tuple(row.transforms)) if row else None

    def earlier_results(self, task: Task) -> list[SweepResult]:
        """Other sweeps' results for the task's kernel, shape and device name: one of each sweep, the latest first."""

        def work(connection: Connection) -> list[SweepResult]:
            query = select(tasks).where(tasks.c.kernel == task.kernel, tasks.c.device == task.device_type.device.name)
            query = query.where(tasks.c.objective == task.objective)  # joules do not compare with milliseconds
            for name, size in task.shape.items():  # which spares reading the specs of thousands of other shapes
                if name.isascii() and name.isidentifier() and type(size) is int:
                    query = query.where(cast(tasks.c.shape[name].as_string(), Text) == str(size))
            alike = {row.id: row for row in connection.execute(query) if row.shape == task.shape}
            reported = select(sweeps.c.id).where(sweeps.c.outcome == "done")
            results = (
                select(trials, sweep_results.c.sweep_id, *_FINDING)
                .join(sweep_results, sweep_results.c.trial_id == trials.c.id)
                .where(sweep_results.c.task_id.in_(alike), sweep_results.c.sweep_id != self.id)
                .where(sweep_results.c.verdict != "unchecked")
                # A regression that no exit status has told of must be found again.
                .where((sweep_results.c.verdict != "regression") | sweep_results.c.sweep_id.in_(reported))
                .order_by(sweep_results.c.sweep_id.desc())
            )

            def likeness(row: Any) -> int:
                """One sweep may have had nodes with several drivers or compilers."""
                its, device_type = alike[row.task_id], task.device_type
                return int(
                    (its.version == task.version)
                    + (its.toolchain == device_type.toolchain)
                    + (its.driver == device_type.device.driver)
                )

            rows = connection.execute(results.limit(4 * _EARLIER_SWEEPS)).all()
            likest = {row.sweep_id: row for row in sorted(rows, key=likeness)}
            return [_sweep_result(likest[sweep], alike) for sweep in sorted(likest, reverse=True)[:_EARLIER_SWEEPS]]

        return self._database.read(work)

    def unresolved(self, result: SweepResult | None) -> Mapping[str, Any] | None:
        """As it is now: the regression may have been accepted while this sweep ran."""
        if result is None or result.finding.unresolved is None:
            return None
        query = select(sweep_results.c.unresolved).join(trials, trials.c.id == sweep_results.c.trial_id)
        query = query.where(trials.c.uid == result.trial.uid).order_by(sweep_results.c.sweep_id.desc())
        found: Mapping[str, Any] | None = self._database.read(lambda connection: connection.scalar(query))
        return found

    def build_of(self, result: SweepResult) -> Build | None:
        return self._database.read(lambda connection: stored_build(connection, result.task_id))

    def had_timed(self, result: SweepResult, candidate: Candidate) -> bool:
        query = select(trials.c.config, trials.c.transforms).where(
            trials.c.task_id == result.task_id, trials.c.status == "ok"
        )
        rows = self._database.read(lambda connection: connection.execute(query).all())
        return any(Candidate.of(row.config, tuple(row.transforms)) == candidate for row in rows)

    def record(self, task_id: int, winner: Trial, default: Trial | None, finding: Finding) -> None:
        def work(connection: Connection) -> None:
            trial_id, default_id = (
                each and connection.scalar(TRIAL_ID, {"uid": each.uid}) for each in (winner, default)
            )
            row = {"trial_id": trial_id, "default_trial_id": default_id, **dataclasses.asdict(finding)}
            statement = insert_or(connection, sweep_results).values(task_id=task_id, sweep_id=self.id, **row)
            connection.execute(statement.on_conflict_do_update(index_elements=["task_id", "sweep_id"], set_=row))

        self._database.transact(work)


def _sweep_result(row: Any, tasks_by_id: Mapping[int, Any]) -> SweepResult:
    task, finding = tasks_by_id[row.task_id], Finding(*(getattr(row, column.name) for column in _FINDING))
    version = version_label(task.version, revision_of(task.key))
    return SweepResult(task.id, version, task.toolchain, task.driver, task.spec, stored_trial(row), finding)


def _results(database: Database, condition: ColumnElement[bool]) -> list[Row]:
    # Once a later run has replaced a winner, what it was checked on is with the past ones.
    coverage = func.coalesce(winners.c.coverage, past_winners.c.coverage).label("coverage")
    query = with_winners(sweep_results).add_columns(sweep_results.c.sweep_id, coverage, *_FINDING).where(condition)
    for table in (winners, past_winners):
        query = query.outerjoin(table, table.c.trial_id == sweep_results.c.trial_id)
    return database.read(lambda connection: [dict(row) for row in connection.execute(query).mappings()])


def results(database: Database, sweep_ids: Sequence[int]) -> list[Row]:
    """As `queries.tasks_with_winners`, with the winners as these sweeps left them, and with each one's `Finding`."""
    return _results(database, sweep_results.c.sweep_id.in_(sweep_ids))


def open_regressions(database: Database) -> list[Row]:
    """As `results`: the last one of each kernel, shape and device name, if it has a regression that is unresolved."""
    if database.empty:
        return []
    places = select(tasks.c.kernel, tasks.c.shape, tasks.c.device, sweep_results.c.sweep_id).join(sweep_results)
    is_checked, is_open = sweep_results.c.verdict != "unchecked", sweep_results.c.unresolved.is_not(None)
    affected = select(tasks.c.kernel).join(sweep_results).where(is_open).correlate(None)
    query = places.where(is_checked, tasks.c.kernel.in_(affected)).order_by(sweep_results.c.sweep_id)
    last = {digest(*row[:3]): row.sweep_id for row in database.read(lambda connection: connection.execute(query).all())}
    rows = _results(database, is_open & sweep_results.c.sweep_id.in_(set(last.values())))
    return [row for row in rows if last.get(digest(row["kernel"], row["shape"], row["device"])) == row["sweep_id"]]


def accept(database: Database, rows: Sequence[Row]) -> None:
    """Close some of the `open_regressions`."""

    def work(connection: Connection) -> None:
        for row in rows:
            its = (sweep_results.c.task_id == row["id"]) & (sweep_results.c.sweep_id == row["sweep_id"])
            connection.execute(update(sweep_results).where(its).values(unresolved=None))

    database.transact(work)


def running(database: Database, keys: tuple[str, str]) -> Row | None:
    """The last sweep that has either of the keys, if it has not ended."""
    query = select(sweeps).where(_has_either(keys), sweeps.c.outcome == "running").order_by(sweeps.c.id.desc())
    row = database.read(lambda connection: connection.execute(query).mappings().first())
    return dict(row) if row else None


def latest(database: Database, most: int) -> list[Row]:
    """The newest first."""
    query = select(sweeps).order_by(sweeps.c.id.desc()).limit(most)
    return database.read(lambda connection: [dict(row) for row in connection.execute(query).mappings()])


def times(database: Database, since_sweep: int) -> Sequence[Any]:
    """The `sweep_id`, `task_id`, `verdict` and `time_ms` of each result, the oldest first."""
    columns = (sweep_results.c[name] for name in ("sweep_id", "task_id", "verdict"))
    query = select(*columns, trials.c.time_ms).join(trials, trials.c.id == sweep_results.c.trial_id)
    query = query.where(sweep_results.c.sweep_id >= since_sweep).order_by(sweep_results.c.sweep_id)
    return database.read(lambda connection: connection.execute(query).all())
