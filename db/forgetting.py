"""Removes runs or tasks from a store, and gives each task that is left its next best winner."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, delete, func, select, update

from farm.db import imports, past_winners, trees
from farm.db import tables as t
from farm.db.database import Database
from farm.db.queries import Row


@dataclass(frozen=True)
class Selection:
    """The trials to remove from the store: those of one run, or all those of some tasks."""

    run_id: int | None = None
    task_ids: Collection[int] = ()

    @property
    def trials(self) -> ColumnElement[bool]:
        return t.trials.c.task_id.in_(self.task_ids) if self.run_id is None else t.trials.c.run_id == self.run_id


def run_row(database: Database, run_id: int) -> Row | None:
    query = select(t.runs).where(t.runs.c.id == run_id)
    row = None if database.empty else database.read(lambda connection: connection.execute(query).mappings().first())
    return dict(row) if row else None


def _losses(connection: Connection, selection: Selection) -> dict[int, tuple[int, bool]]:
    counts = select(t.trials.c.task_id, func.count()).where(selection.trials).group_by(t.trials.c.task_id)
    won = select(t.winners.c.task_id).join(t.trials, t.trials.c.id == t.winners.c.trial_id).where(selection.trials)
    opened = select(t.tasks.c.id).where(t.tasks.c.last_run_id == selection.run_id)
    found = dict.fromkeys([*selection.task_ids, *connection.scalars(opened)], 0) | dict(
        connection.execute(counts).all()
    )
    deposed = set(connection.scalars(won))
    return {task_id: (count, task_id in deposed) for task_id, count in found.items()}


def losses(database: Database, selection: Selection) -> dict[int, tuple[int, bool]]:
    """By a task's id: how many trials would go, and whether its winner would."""
    return database.read(lambda connection: _losses(connection, selection))


def _mend(connection: Connection, task_id: int, selection: Selection) -> None:
    task = connection.execute(select(t.tasks).where(t.tasks.c.id == task_id)).one()
    last_run_id = connection.scalar(select(func.max(t.trials.c.run_id)).where(t.trials.c.task_id == task_id))
    if last_run_id is None:
        connection.execute(delete(t.tasks).where(t.tasks.c.id == task_id))
        return
    if task.last_run_id == selection.run_id:
        connection.execute(update(t.tasks).where(t.tasks.c.id == task_id).values(last_run_id=last_run_id))
    if task.version == t.IMPORTED:
        imports.choose_winner(connection, task_id)
    elif connection.scalar(select(t.winners.c.task_id).where(t.winners.c.task_id == task_id)) is None:
        past_winners.bring_back(connection, task_id)


def forget(database: Database, selection: Selection) -> None:
    def work(connection: Connection) -> None:
        lost, going = _losses(connection, selection), select(t.trials.c.id).where(selection.trials)
        runs = {selection.run_id, *connection.scalars(select(t.trials.c.run_id).where(selection.trials).distinct())}
        deposed = [task_id for task_id, (_, is_deposed) in lost.items() if is_deposed]
        connection.execute(delete(t.winner_files).where(t.winner_files.c.task_id.in_(deposed)))
        made = t.trees.c.run_id.in_(runs - {None}) | t.trees.c.task_id.in_(lost)
        trees.remove(connection, list(connection.scalars(select(t.trees.c.task_id).where(made))))
        for table in (t.winners, t.past_winners, t.sweep_results):
            connection.execute(delete(table).where(table.c.trial_id.in_(going)))
            connection.execute(update(table).where(table.c.default_trial_id.in_(going)).values(default_trial_id=None))
        connection.execute(delete(t.trials).where(selection.trials))
        connection.execute(delete(t.starting_points).where(t.starting_points.c.run_id == selection.run_id))
        for task_id in lost:
            _mend(connection, task_id, selection)
        connection.execute(delete(t.past_files).where(t.past_files.c.files.not_in(select(t.past_winners.c.files))))
        is_used = t.runs.c.id.in_(select(t.trials.c.run_id)) | t.runs.c.id.in_(select(t.tasks.c.last_run_id))
        connection.execute(delete(t.runs).where(t.runs.c.id.in_(runs - {None}), ~is_used))

    database.transact(work)
