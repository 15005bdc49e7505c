"""Stores tables of configs that have no times. A later import replaces the config of a size."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, delete, insert, select

from farm.db.database import Database
from farm.db.tables import starting_points
from farm.records.digest import digest
from farm.records.starting_points import ConfigTable


def rows_to_add(connection: Connection, table: ConfigTable) -> list[dict[str, object]]:
    """Of the configs that the store does not have at their sizes."""
    place = {"kernel": table.kernel, "device": table.device, "shape": table.shape, "variable": table.variable}
    rows = {digest(place, size): {**place, "size": size, "config": its} for size, its in table.configs.items()}
    query = select(starting_points.c.uid, starting_points.c.config).where(starting_points.c.kernel == table.kernel)
    stored = dict(connection.execute(query).all())
    return [{"uid": uid, **row} for uid, row in rows.items() if stored.get(uid) != row["config"]]


def add(connection: Connection, rows: Sequence[dict[str, object]], run_id: int) -> None:
    connection.execute(delete(starting_points).where(starting_points.c.uid.in_([row["uid"] for row in rows])))
    connection.execute(insert(starting_points).values(run_id=run_id), rows)


def tables_of(database: Database, kernel: str) -> list[ConfigTable]:
    """The one that was last imported is last."""
    if database.empty:
        return []
    query = select(starting_points).where(starting_points.c.kernel == kernel).order_by(starting_points.c.id)
    groups: dict[str, list[Any]] = {}
    for row in database.read(lambda connection: connection.execute(query).all()):
        key = digest(row.device, row.shape, row.variable)
        groups[key] = [*groups.pop(key, []), row]
    return [
        ConfigTable(kernel, rows[0].device, {row.size: row.config for row in rows}, rows[0].variable, rows[0].shape)
        for rows in groups.values()
    ]


def has_run(database: Database, run_id: int) -> bool:
    query = select(starting_points.c.id).where(starting_points.c.run_id == run_id).limit(1)
    return database.read(lambda connection: connection.scalar(query)) is not None
