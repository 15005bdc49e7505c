"""Keeps the winners that later runs replace, and brings one back."""

from sqlalchemy import Connection, delete, insert, select

from farm.db.database import insert_or
from farm.db.tables import past_files, past_winners, trials, winner_files, winners
from farm.records.digest import digest
from farm.records.table import UNSOUND


def keep(connection: Connection, task_id: int, run_id: int) -> None:
    """The task's winner, if another run than this one timed it."""
    query = select(winners).join(trials, trials.c.id == winners.c.trial_id)
    if not (row := connection.execute(query.where(winners.c.task_id == task_id, trials.c.run_id != run_id)).first()):
        return
    its = select(winner_files.c.name, winner_files.c.content).where(winner_files.c.task_id == task_id)
    key = digest(files := dict(connection.execute(its).all()))
    rows = [{"files": key, "name": name, "content": content} for name, content in files.items()]
    connection.execute(insert_or(connection, past_files).on_conflict_do_nothing(), rows)
    connection.execute(insert_or(connection, past_winners).on_conflict_do_nothing(), {**row._mapping, "files": key})


def bring_back(connection: Connection, task_id: int) -> None:
    """For a task with no winner: the latest past one whose machine code no trial shows to be wrong."""
    wrong = select(trials.c.code).where(
        trials.c.task_id == task_id, trials.c.status.in_(UNSOUND), trials.c.code.is_not(None)
    )
    query = select(past_winners).join(trials, trials.c.id == past_winners.c.trial_id)
    query = query.where(past_winners.c.task_id == task_id, trials.c.code.not_in(wrong)).order_by(trials.c.id.desc())
    if not (row := connection.execute(query.limit(1)).first()):
        return
    connection.execute(insert(winners), {column.name: getattr(row, column.name) for column in winners.c})
    files = connection.execute(select(past_files).where(past_files.c.files == row.files)).all()
    connection.execute(
        insert(winner_files), [{"task_id": task_id, "name": each.name, "content": each.content} for each in files]
    )
    connection.execute(delete(past_winners).where(past_winners.c.trial_id == row.trial_id))
