"""What the store keeps of each training of a kernel's predictor."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import func, insert, select

from farm.db.database import Database
from farm.db.queries import Row
from farm.db.tables import predictors

_FIGURES = [column for column in predictors.c if column.name != "settings"]


def add(database: Database, training: Mapping[str, Any], settings: Mapping[str, Any], sweep_id: int | None) -> None:
    statement = insert(predictors).values(**training, settings=settings, sweep_id=sweep_id)
    database.transact(lambda connection: connection.execute(statement.values(created_at=datetime.now(UTC))))


def latest(database: Database, kernel: str) -> Row | None:
    query = select(predictors).where(predictors.c.kernel == kernel).order_by(predictors.c.id.desc()).limit(1)
    row = database.read(lambda connection: connection.execute(query).mappings().first())
    return dict(row) if row else None


def last_trained(database: Database) -> dict[str, int]:
    """For each kernel, a number that is higher the later that was."""
    query = select(predictors.c.kernel, func.max(predictors.c.id)).group_by(predictors.c.kernel)
    return dict(database.read(lambda connection: connection.execute(query).all()))


def trainings(database: Database, most: int) -> list[Row]:
    """The newest first, without their settings."""
    query = select(*_FIGURES).order_by(predictors.c.id.desc()).limit(most)
    return database.read(lambda connection: [dict(row) for row in connection.execute(query).mappings()])
