"""What learners read: each task's trials as a log, cut to a size that does not grow with the store."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, func, select

from farm.db import trees
from farm.db.database import Database
from farm.db.queries import among
from farm.db.tables import tasks, trials
from farm.records.candidate import Candidate, Observation, shape_distance
from farm.records.log import Log, Subject
from farm.records.table import UNSOUND

HISTORY_TASKS, TRIALS_OF_A_TASK = 8, 4000
_FEWEST_OK = 3
_TRIALS_OF_A_KERNEL, _FEWEST_OF_A_TASK = 40_000, 32
_TASK = select(
    *(tasks.c[name] for name in "id kernel shape device device_kind arch limits objective last_run_id".split())
)


def tells_of(its_objective: str, wanted: str) -> bool:
    """Every trial has a time, but only one that was tuned for energy has joules."""
    return wanted in ("time", its_objective)


def _log(connection: Connection, task: Any, objective: str, limit: int = TRIALS_OF_A_TASK) -> Log:
    """All of its trials or, of a large task, the best quarter of the limit and a random draw."""
    cost = trials.c.energy_j if objective == "energy" else trials.c.time_ms
    columns = (trials.c[name] for name in ("id", "config", "transforms", "features", "evidence"))
    query = select(*columns, cost.label("cost")).where(trials.c.task_id == task.id)
    # A uid is random, or a digest.
    rows = list(connection.execute(query.order_by(trials.c.uid).limit(limit)))
    if len(rows) == limit:
        best = query.where(cost.is_not(None)).order_by(cost, trials.c.id)
        rows[: limit // 4] = connection.execute(best.limit(limit // 4))
    latest = {}
    for row in sorted(rows, key=lambda row: row.id):
        candidate = Candidate.of(row.config, tuple(row.transforms))
        latest[candidate] = Observation(candidate, row.cost, row.features)
    subject = Subject(task.kernel, task.shape, task.device, task.arch, task.limits, objective)
    return Log(subject, list(latest.values()), rows[0].evidence if rows else "")


def _tasks(connection: Connection, kernels: Collection[str], estimates: bool) -> list[Any]:
    evidence = select(trials.c.evidence).where(trials.c.task_id == tasks.c.id).limit(1).scalar_subquery()
    query = _TASK.add_columns(evidence.label("evidence")).order_by(tasks.c.id)
    query = query.where(tasks.c.kernel.in_(kernels)) if kernels else query
    return [task for task in connection.execute(query) if estimates or task.evidence != "estimated"]


def logs(database: Database, kernels: Collection[str], estimates: bool) -> list[Log]:
    """Of every task of these kernels, or of all if none is named, each in the objective that it was tuned for."""
    if database.empty:
        return []
    with database.reading() as connection:
        return [_log(connection, task, task.objective) for task in _tasks(connection, kernels, estimates)]


def of_tasks(database: Database, task_ids: Sequence[int], objective: str) -> list[Log]:
    """In that order. The more tasks there are, the fewer trials are read of each."""
    limit = min(TRIALS_OF_A_TASK, max(_FEWEST_OF_A_TASK, _TRIALS_OF_A_KERNEL // max(len(task_ids), 1)))
    with database.reading() as connection:
        found = {task.id: task for task in connection.execute(_TASK.where(among(tasks.c.id, task_ids)))}
        return [_log(connection, found[task_id], objective, limit) for task_id in task_ids]


def unsound(database: Database, task_ids: Collection[int]) -> frozenset[Candidate]:
    """The candidates that gave a wrong result or crashed in any of these tasks, or whose machine code did.

    So are those that failed at an untuned shape of a range.
    """
    ours, failed = among(trials.c.task_id, task_ids), trials.c.status.in_(UNSOUND)
    codes = select(trials.c.code).where(ours, failed, trials.c.code.is_not(None)).correlate(None)
    query = select(trials.c.config, trials.c.transforms).where(ours, failed | trials.c.code.in_(codes))
    with database.reading() as connection:
        found = frozenset(Candidate.of(row.config, tuple(row.transforms)) for row in connection.execute(query))
    return found.union(trees.unsound(database, task_ids))


def state(database: Database, task_ids: Collection[int]) -> tuple[object, ...]:
    """Differs whenever their trials do, also between two stores."""
    query = select(func.count(), func.sum(trials.c.id), func.sum(trials.c.time_ms), func.max(trials.c.uid))
    with database.reading() as connection:
        return (*task_ids, *connection.execute(query.where(among(trials.c.task_id, task_ids))).one())


def _nearest_first(others: Sequence[Any], subject: Subject) -> list[Any]:
    """By shape and device. The older versions at one shape and device come late: the latest says most of it."""
    seen = Counter[tuple[frozenset[Any], str]]()

    def distance(task: Any) -> float:
        newer = seen[place := (frozenset(task.shape.items()), task.device)]
        seen[place] += 1
        shared = {name: size for name, size in subject.shape.items() if name in task.shape}
        device = 0 if task.device == subject.device else 1 if task.arch and task.arch == subject.arch else 2
        return shape_distance(shared, task.shape) + device + 2 * newer + (4 if task.evidence == "estimated" else 0)

    return sorted(sorted(others, key=lambda task: -task.last_run_id), key=distance)


def history(database: Database, subject: Subject, own_task: int | None = None, estimates: bool = False) -> list[Log]:
    """The logs of the kernel's other tasks that are likeliest to resemble `subject`, in its objective."""

    def work(connection: Connection) -> list[Log]:
        found: list[Log] = []
        others = _tasks(connection, [subject.kernel], estimates)
        for task in _nearest_first([each for each in others if tells_of(each.objective, subject.objective)], subject):
            some = select(trials.c.id).where(trials.c.task_id == task.id, trials.c.status == "ok").limit(_FEWEST_OK)
            if task.id != own_task and len(connection.execute(some).all()) == _FEWEST_OK:
                found.append(_log(connection, task, subject.objective))
            if len(found) == HISTORY_TASKS:
                break
        return found

    return [] if database.empty else database.read(work)
