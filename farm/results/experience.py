"""All that a store knows of one kernel's configs, in the form that its predictor learns from."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from farm.db import logs as stored_logs
from farm.db import predictors
from farm.db.database import Database
from farm.db.queries import Row
from farm.records.candidate import Candidate
from farm.records.log import Log
from farm.results import versions
from farm.search.predictor.model import Predictor, Settings

_MOST_TASKS = 4000


@dataclass(frozen=True)
class Experience:
    """A kernel's logs, and the candidates that have given a wrong result or crashed at any shape."""

    logs: Sequence[Log]
    unsound: frozenset[Candidate]
    settings: Settings | None  # of the last training

    @property
    def evidence(self) -> str:
        """The weakest that it rests on."""
        kinds = {log.evidence for log in self.logs}
        return next((kind for kind in ("estimated", "imported") if kind in kinds), "measured")

    @property
    def trials(self) -> int:
        return sum(len(log.observations) for log in self.logs)

    def predictor(self) -> Predictor:
        return Predictor(self.logs, settings=self.settings)


def experience(database: Database, every: Sequence[Row], answering: Sequence[Row], estimates: bool) -> Experience:
    """`every` are one kernel's tasks, and `answering` those of the version that is asked about.

    Estimates count if `estimates` says so, or if there is nothing else. An earlier version counts where the later has
    no winner, and as a device of its own, so that the predictor learns how far to trust it. The logs are in the
    objective of the version that is asked about.
    """
    own = [row for row in answering if row["time_ms"]]
    earlier = [row for row in versions.only_earlier(every, answering) if row not in own]
    rows = [*sorted(own, key=lambda row: -row["last_run_id"]), *earlier]
    objective = next((row["objective"] for row in rows if row["evidence"] != "imported"), "time")
    rows = [row for row in rows if stored_logs.tells_of(row["objective"], objective)]
    real = [row for row in rows if row["evidence"] != "estimated"]
    rows = (rows if estimates else real or rows)[:_MOST_TASKS]
    is_earlier = {row["id"] for row in earlier}
    found = [
        dataclasses.replace(log, subject=dataclasses.replace(log.subject, device=f"{row['device']}, earlier"))
        if row["id"] in is_earlier
        else log
        for row, log in zip(rows, stored_logs.of_tasks(database, [row["id"] for row in rows], objective), strict=True)
    ]
    trained = predictors.latest(database, every[0]["kernel"])
    unsound = stored_logs.unsound(database, [row["id"] for row in answering])
    return Experience(found, unsound, Settings.from_json(trained["settings"]) if trained else None)
