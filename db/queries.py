"""What readers ask of a store. Rows come back as plain dicts."""

from collections.abc import Collection, Generator, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Table, bindparam, func, or_, select

from farm.db.database import Database
from farm.db.tables import past_winners, runs, tasks, trials, winner_files, winners
from farm.records.digest import digest

Row = dict[str, Any]


def utc(stored: datetime) -> datetime:
    """SQLite forgets the zone."""
    return stored.astimezone(UTC) if stored.tzinfo else stored.replace(tzinfo=UTC)


def threads_of(row: Row) -> int:
    """Of a task's winner. Where its stored build does not say, its spec has a number."""
    return int(row["build"].get("threads") or row["spec"]["measure"]["threads"])


def kernels(database: Database) -> list[str]:
    if database.empty:
        return []
    with database.reading() as connection:
        return list(connection.scalars(select(tasks.c.kernel).distinct().order_by(tasks.c.kernel)))


def devices(database: Database) -> list[Row]:
    """The `device`, `device_kind`, `arch` and `limits` of the last task on each device."""
    last = select(func.max(tasks.c.id)).group_by(tasks.c.device, tasks.c.device_kind).correlate(None)
    query = select(*(tasks.c[name] for name in ("device", "device_kind", "arch", "limits"))).where(tasks.c.id.in_(last))
    return database.read(lambda connection: [dict(row) for row in connection.execute(query).mappings()])


def configs_that_won(database: Database, kernel: str) -> list[Row]:
    """The `shape` and `config` of a kernel's winners, past ones too. Each imported trial may once have been one."""
    has_won = [trials.c.id.in_(select(table.c.trial_id)) for table in (winners, past_winners)]
    query = select(tasks.c.shape, trials.c.config).join_from(trials, tasks).where(tasks.c.kernel == kernel)
    query = query.where(or_(*has_won, trials.c.evidence == "imported"))
    return database.read(lambda connection: [dict(row) for row in connection.execute(query).mappings()])


def with_winners(chosen: Table) -> Any:
    """A query of the tasks with the trials that `chosen` names as each one's winner and default."""
    won, default = trials.alias("won"), trials.alias("usual")
    return (
        select(
            tasks,
            *(won.c[name] for name in ("config", "transforms", "purpose", "evidence", "time_ms", "spread_ms")),
            won.c.resources,
            won.c.conditions,
            default.c.conditions.label("default_conditions"),
            default.c.time_ms.label("default_time_ms"),
        )
        .outerjoin(chosen, chosen.c.task_id == tasks.c.id)
        .outerjoin(won, won.c.id == chosen.c.trial_id)
        .outerjoin(default, default.c.id == chosen.c.default_trial_id)
        .order_by(tasks.c.kernel, tasks.c.id)
    )


def _tasks_with_winners(connection: Connection, kernel: str | None) -> list[Row]:
    query = with_winners(winners).add_columns(winners.c.build, winners.c.coverage, winners.c.origin)
    if kernel is not None:
        query = query.where(tasks.c.kernel == kernel)
    return [dict(row) for row in connection.execute(query).mappings()]


def tasks_with_winners(database: Database, kernel: str | None = None) -> list[Row]:
    """Every task with its winner. The winner's columns are None for a task that has none."""
    if database.empty:
        return []
    with database.reading() as connection:
        return _tasks_with_winners(connection, kernel)


def winner_with_files(database: Database, kernel: str, task_id: int) -> tuple[Row, dict[str, bytes]]:
    """A task's row of `tasks_with_winners` and its winner's files, from one state of the store."""
    with database.reading() as connection:
        (row,) = (row for row in _tasks_with_winners(connection, kernel) if row["id"] == task_id)
        query = select(winner_files.c.name, winner_files.c.content).where(winner_files.c.task_id == task_id)
        return row, dict(connection.execute(query).all())


def among(column: Any, ids: Collection[int]) -> Any:
    """The numbers are written into the statement, since a database takes only so many parameters."""
    return column.in_(bindparam(None, list(ids), expanding=True, literal_execute=True))


def trial_log(
    database: Database,
    kernel: str | None = None,
    run: int | None = None,
    status: str | None = None,
    more: Sequence[str] = (),
    task_ids: Collection[int] | None = None,
    ids: Collection[int] | None = None,
) -> Generator[Row, None, None]:
    """Trials in the order stored, streamed. `more` names further columns."""
    if database.empty:
        return
    query = (
        select(
            trials.c.id,
            trials.c.run_id.label("run"),
            *(tasks.c[name] for name in ("kernel", "shape", "device")),
            *(trials.c[name] for name in ("config", "transforms", "purpose", "status", "time_ms", "evidence")),
            *(trials.c[name] for name in ("error", "spread_ms", "resources", "features", "conditions", "strategy")),
            *((trials if name in trials.c else tasks).c[name] for name in ("policy", *more)),
            runs.c.seed,
            trials.c.task_id,
        )
        .join_from(trials, tasks)
        .join(runs, runs.c.id == trials.c.run_id)
        .order_by(trials.c.id)
    )
    for column, wanted in ((tasks.c.kernel, kernel), (trials.c.run_id, run), (trials.c.status, status)):
        if wanted is not None:
            query = query.where(column == wanted)
    # The sum keeps the database from the index of tasks, after which it would sort all rows before it gave the first.
    for key, allowed in ((trials.c.task_id + 0, task_ids), (trials.c.id, ids)):
        if allowed is not None:
            query = query.where(among(key, allowed))
    with database.reading() as connection:
        for row in connection.execution_options(yield_per=1000).execute(query).mappings():
            yield dict(row)


def parameter_names(database: Database, task_ids: Collection[int], run: int | None = None) -> list[str]:
    """Of the tasks' trials. Those of one task in one run all have the same, so only the first is read."""
    if not task_ids:
        return []
    firsts = select(func.min(trials.c.id)).where(among(trials.c.task_id, task_ids))
    firsts = (firsts if run is None else firsts.where(trials.c.run_id == run)).group_by(
        trials.c.task_id, trials.c.run_id
    )
    with database.reading() as connection:
        configs = connection.scalars(select(trials.c.config).where(trials.c.id.in_(firsts)).order_by(trials.c.id))
        return list(dict.fromkeys(name for config in configs for name in config))


def sound_trials(database: Database, task_id: int, run: int | None = None) -> list[Row]:
    """The latest trial of each candidate of a task that has never failed, nor has its machine code. The best first.

    A disturbed timing stands only where the candidate has no other. `run` narrows the timings, but not the failures.
    """
    names = "config transforms evidence time_ms energy_j spread_ms resources conditions code status".split()
    query = select(trials.c.id.label("trial_id"), trials.c.run_id, *(trials.c[name] for name in names))
    query = query.where(trials.c.task_id == task_id).order_by(trials.c.id)
    latest: dict[str, Row] = {}
    failed: set[str] = set()
    with database.reading() as connection:
        for row in connection.execution_options(yield_per=1000).execute(query).mappings():
            key = digest(row["config"], row["transforms"])
            if row["status"] != "ok":
                failed.update(filter(None, (key, row["code"])))
            elif run in (None, row["run_id"]):
                has_clean = key in latest and "disturbed" not in latest[key]["conditions"]
                if not (has_clean and "disturbed" in row["conditions"]):
                    latest[key] = dict(row)
    sound = [row for key, row in latest.items() if failed.isdisjoint((key, row["code"]))]
    return sorted(sound, key=lambda row: row["energy_j"] or row["time_ms"])


def outcomes(database: Database, task_id: int) -> Generator[Any, None, None]:
    """The `config`, `transforms`, `purpose`, `status`, `time_ms` and `error` of a task's trials, in order, streamed."""
    columns = (trials.c[name] for name in ("config", "transforms", "purpose", "status", "time_ms", "error"))
    query = select(*columns).where(trials.c.task_id == task_id).order_by(trials.c.id)
    with database.reading() as connection:
        yield from connection.execution_options(yield_per=2000).execute(query)
