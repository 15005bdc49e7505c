"""Fits each kernel's predictor again, and stores it with its loss on held-out shapes."""

import time
from collections.abc import Collection
from typing import Any

from farm.db import predictors, queries
from farm.db.database import Database
from farm.results import versions
from farm.results.experience import experience
from farm.search.predictor.model import Predictor
from farm.search.predictor.validation import held_out


def train_predictors(
    database: Database,
    kernels: Collection[str],
    deadline: float,
    estimates: bool = False,
    sweep_id: int | None = None,
) -> list[dict[str, Any]]:
    """Of those kernels that have two tasks to compare, as far as the time goes: the longest untrained first."""
    last, trained = predictors.last_trained(database), list[dict[str, Any]]()
    for kernel in sorted(kernels, key=lambda kernel: last.get(kernel, 0)):
        if trained and time.monotonic() > deadline:
            break
        every = queries.tasks_with_winners(database, kernel)
        if sum(bool(row["time_ms"]) and (estimates or row["evidence"] != "estimated") for row in every) < 2:
            continue
        known = experience(database, every, versions.current(every), estimates)
        if (tested := held_out(known.logs, deadline=deadline)) is None:
            continue
        figures = {"kernel": kernel, "evidence": known.evidence, "tasks": len(known.logs), "trials": known.trials}
        figures |= {"held_out": tested.tasks, "held_out_by": tested.by}
        figures |= {"loss": tested.loss, "nearest_loss": tested.nearest_loss}
        predictors.add(database, figures, Predictor(known.logs).settings.to_json(), sweep_id)
        trained.append(figures)
    return trained
