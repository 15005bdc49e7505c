"""`--nearest`: the config of the nearest tuned shape that the constraints allow at the shape asked for."""

from collections.abc import Callable, Sequence

from farm.db import queries
from farm.db.database import Database
from farm.db.queries import Row
from farm.records.candidate import Config, Shape, shape_distance
from farm.results.constraints import stored_constraints
from farm.search.expression import Expression, ExpressionError
from farm.search.solver import holds
from farm.targets import TARGETS


def _fixed(task: Row) -> Config:
    defaults = TARGETS[task["target"]].default_limits if task["target"] in TARGETS else {}
    limits = {f"device_{name}": value for name, value in {**defaults, **task["limits"]}.items()}
    return {**task["shape"], **limits}


def _allows(task: Row, constraints: Sequence[Expression], shape: Shape, config: Config) -> bool:
    names = {**_fixed(task), **shape, **config}
    try:
        return all(each.names <= names.keys() and holds(each, names) for each in constraints)
    except ExpressionError:
        return False


def nearest(database: Database, rows: Sequence[Row], shape: Shape, note: Callable[[str], None]) -> list[Row]:
    """`rows` are the winners of one kernel on one device. Only if none is allowed does another trial answer."""
    # The spec may have gained a constraint since some of the shapes were tuned.
    latest = max(rows, key=lambda row: row["last_run_id"])
    constraints = stored_constraints(latest["spec"], {*_fixed(latest), *latest["config"]}, note)
    by_distance = sorted(rows, key=lambda row: shape_distance(shape, row["shape"]))
    if allowed := [row for row in by_distance if _allows(row, constraints, shape, row["config"])]:
        least = shape_distance(shape, allowed[0]["shape"])
        return [row for row in allowed if shape_distance(shape, row["shape"]) == least]
    for row in by_distance:
        for trial in queries.sound_trials(database, row["id"]):
            if _allows(row, constraints, shape, trial["config"]):
                return [row | trial | {"purpose": "search", "coverage": None}]
    return []
