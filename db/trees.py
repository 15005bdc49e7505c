"""The tree that serves a range of shapes, with its binaries. It hangs on one of the tasks that were measured for it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from farm.db.database import Database
from farm.db.queries import Row, among
from farm.db.tables import tasks, tree_files, trees, trials
from farm.records.candidate import Candidate, Shape
from farm.records.decision_tree import Sizes
from farm.records.table import UNSOUND
from farm.records.task import Task


def remove(connection: Connection, task_ids: Collection[int]) -> None:
    for table in (tree_files, trees):
        connection.execute(delete(table).where(table.c.task_id.in_(task_ids)))


def store(
    connection: Connection, run_id: int, task_ids: Sequence[int], tree: Mapping[str, Any], files: Mapping[str, bytes]
) -> None:
    """It takes the place of any tree of these tasks."""
    connection.execute(select(tasks.c.id).where(tasks.c.id == min(task_ids)).with_for_update(key_share=True))
    remove(connection, task_ids)
    connection.execute(insert(trees), {"task_id": min(task_ids), "run_id": run_id, "tree": tree})
    rows = [{"task_id": min(task_ids), "name": name, "content": content} for name, content in files.items()]
    connection.execute(insert(tree_files), rows)


def note_failure(connection: Connection, task: Task, fixed: Shape, candidate: Candidate, sizes: Sizes) -> None:
    """A tree that trusts the candidate at untested shapes, or at this one, is `withdrawn`. Later ones check there."""
    device, failed = task.device_type.device.name, [candidate.config, list(candidate.transforms)]
    alike = (tasks.c.kernel == task.kernel) & (tasks.c.version == task.version) & (tasks.c.device == device)
    query = select(trees).where(trees.c.task_id.in_(select(tasks.c.id).where(alike))).with_for_update()
    for row in (row for row in connection.execute(query).all() if row.tree["shape"] == fixed):
        tree = row.tree
        tree["traps"] += [sizes] * (sizes not in tree["traps"])
        tree["unsound"] += [failed] * (failed not in tree["unsound"])
        its = (each for each in tree["binaries"] if [each["row"]["config"], each["row"]["transforms"]] == failed)
        if any(each["only"] is None or sizes in each["only"] for each in its):
            tree["withdrawn"] = {"config": candidate.config, "shape": {**sizes, **fixed}}
        connection.execute(update(trees).where(trees.c.task_id == row.task_id).values(tree=tree))


def of_tasks(database: Database, task_ids: Collection[int]) -> list[tuple[Row, dict[str, bytes]]]:
    """Each with its files, the oldest first."""
    with database.reading() as connection:
        query = select(trees).where(trees.c.task_id.in_(task_ids)).order_by(trees.c.run_id, trees.c.task_id)
        files = select(tree_files.c.name, tree_files.c.content)
        return [
            (dict(row), dict(connection.execute(files.where(tree_files.c.task_id == row["task_id"])).all()))
            for row in connection.execute(query).mappings().all()
        ]


def unsound(database: Database, task_ids: Collection[int]) -> list[Candidate]:
    """The candidates that have failed a check for any tree of these tasks."""
    query = select(trees.c.tree).where(among(trees.c.task_id, task_ids))
    found = database.read(lambda connection: connection.scalars(query).all())
    return [Candidate.of(config, tuple(transforms)) for tree in found for config, transforms in tree["unsound"]]


def wrong_since(database: Database, task: Row, run_id: int) -> list[Row]:
    """The trials of later runs that showed a candidate to be wrong, at any shape of the task's version and device."""
    query = select(trials.c.config, trials.c.transforms, tasks.c.shape).join_from(trials, tasks)
    query = query.where(*(tasks.c[name] == task[name] for name in ("kernel", "version", "device")))
    query = query.where(trials.c.run_id > run_id, trials.c.status.in_(UNSOUND))
    return database.read(lambda connection: [dict(row) for row in connection.execute(query).mappings()])
