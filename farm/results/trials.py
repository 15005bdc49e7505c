"""Which stored trials answer a question, and their form as the rows of a table."""

import json
import numbers
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from farm.db import queries
from farm.db.database import Database
from farm.db.queries import Row
from farm.records.candidate import Shape, assignments
from farm.records.errors import FarmError
from farm.records.measurement import STATUSES
from farm.records.spelling import option
from farm.results import answers, versions
from farm.results.result import version_of
from farm.text.formatting import first_few
from farm.text.options import check_count

# Scripts read these by their places, so a new one goes at the end.
_FIXED = (
    *("id", "run", "kernel", "shape", "device", "config", "transforms", "purpose", "status", "time_ms", "evidence"),
    *("error", "version", "spread_ms", "registers", "spill_bytes", "shared_bytes"),
)


@dataclass(frozen=True)
class TrialFilter:
    """A query for stored trials. What is None does not narrow it."""

    kernel: str | None = None
    shape: Shape | None = None  # it may give only some of the variables
    device: str | None = None
    version: str | None = None
    run: int | None = None
    status: str | None = None
    top: int | None = None  # only so many of each task's fastest sound candidates

    def __post_init__(self) -> None:
        if self.status is not None and str(self.status).lower() not in STATUSES:
            raise FarmError(f"{option('status', self.status, True)} is unknown; choose from {', '.join(STATUSES)}")
        if self.run is not None and not (isinstance(self.run, numbers.Integral) and 0 <= self.run < 2**31):
            raise FarmError(f"{option('run', self.run)} is not a run's id")
        check_count(option("top"), self.top)
        if self.top and (self.status or "ok").lower() != "ok":
            raise FarmError(
                f"{option('top')} ranks the candidates that work; leave out {option('status', self.status)}"
            )


def _tasks(database: Database, wanted: TrialFilter, note: Callable[[str], None]) -> list[Row]:
    if not (tasks := queries.tasks_with_winners(database, wanted.kernel)):
        of_kernel = f" of {wanted.kernel!r}" * bool(queries.kernels(database))
        note(f"note: the store {database.location} has no trials{of_kernel}")
        return []
    subject = wanted.kernel or "the store"
    tasks = tasks if wanted.version is None else versions.tasks_of(tasks, wanted.version)
    if not (on_device := answers.on_device(tasks, wanted.device)):
        devices = first_few([task["device"] for task in tasks])
        note(f"note: {subject} has no trials for {option('device', wanted.device, True)}, only on {devices}")
        return []
    if not (found := answers.at_shape(on_device, wanted.shape)):
        shapes = first_few([assignments(task["shape"]) or "no shape" for task in on_device])
        note(f"note: {subject} has no trials at {assignments(wanted.shape or {})}, only at {shapes}")
    return found


def usage(resources: Mapping[str, Any]) -> dict[str, int | None]:
    """What a build takes of a GPU, where its compiler says. The spills are the bytes stored and loaded."""
    spills = [resources[key] for key in ("spill_store_bytes", "spill_load_bytes") if resources.get(key) is not None]
    return {
        "registers": resources.get("registers"),
        "spill_bytes": sum(spills) if spills else None,
        "shared_bytes": resources.get("shared_bytes"),
    }


class StoredTrials:
    """The trials that pass a filter. They are streamed, since a store may hold millions."""

    def __init__(self, database: Database, wanted: TrialFilter, note: Callable[[str], None]) -> None:
        self._database, self._wanted = database, wanted
        self._tasks = {task["id"]: task for task in _tasks(database, wanted, note)}
        self._run = None if wanted.run is None else int(wanted.run)

    def rows(self, more: Sequence[str] = ()) -> Generator[Row, None, None]:
        """As `--json` prints them. `more` names further columns of the store."""
        labels = {task_id: version_of(task) for task_id, task in self._tasks.items()}
        for row in self._stored(more):
            row.setdefault("version", labels[row.pop("task_id")])
            yield row

    def _stored(self, more: Sequence[str]) -> Generator[Row, None, None]:
        if not self._wanted.top:
            status = self._wanted.status and self._wanted.status.lower()
            yield from queries.trial_log(self._database, None, self._run, status, more, self._tasks)
            return
        for task_id in self._tasks:
            ids = [each["trial_id"] for each in queries.sound_trials(self._database, task_id, self._run)]
            ranks = {trial_id: rank for rank, trial_id in enumerate(ids[: self._wanted.top])}
            yield from sorted(queries.trial_log(self._database, more=more, ids=ranks), key=lambda row: ranks[row["id"]])

    def table(self) -> tuple[list[str], Generator[Row, None, None]]:
        """The columns' names, and rows of plain values that have them all."""
        parameters = queries.parameter_names(self._database, self._tasks, self._run)
        variables = list(dict.fromkeys(name for task in self._tasks.values() for name in task["shape"]))
        taken = set(_FIXED)
        own = {
            (group, name): column
            for group, names in (("config", parameters), ("shape", variables))
            for name, column in _columns(group, names, taken).items()
        }

        def flat(row: Row) -> Row:
            texts = {key: json.dumps(row[key]) for key in ("shape", "config", "transforms")}
            values = row | texts | usage(row["resources"])
            fixed = {column: values[column] for column in _FIXED}
            return fixed | {column: row[group].get(name) for (group, name), column in own.items()}

        return [*_FIXED, *own.values()], (flat(row) for row in self.rows())


def _columns(group: str, names: Iterable[str], taken: set[str]) -> dict[str, str]:
    """A name that is `taken` gets its group before it, as in `config.status`. The columns are added to `taken`."""
    columns = {}
    for name in names:
        columns[name] = name
        while columns[name] in taken:
            columns[name] = f"{group}.{columns[name]}"
        taken.add(columns[name])
    return columns
