"""What the report says, as plain values. Each part has a limit, so that the file's size has one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from farm.db import predictors, queries, sweeps
from farm.db.database import Database
from farm.db.queries import Row, utc
from farm.records.candidate import assignments
from farm.records.errors import NoResultError
from farm.report.analysis import Analysis, analyse
from farm.results import versions
from farm.results.result import result_of
from farm.sweep.summary import open_regression, result_of_sweep

SWEEPS_SHOWN = 60
_DRAWN, _TRAININGS = 400, 2000  # tasks, and trainings of predictors


def _place(row: Row) -> tuple[str, str, str]:
    """What stays the same over versions, toolchains and drivers."""
    return row["kernel"], assignments(dict(sorted(row["shape"].items()))), row["device"]


def _round(number: float) -> float:
    return float(f"{number:.5g}")


def _charts(analysis: Analysis, recent: Sequence[Any], dates: Mapping[int, str]) -> dict[str, Any]:
    steps = [*analysis.steps, *((analysis.trials, time_ms) for _, time_ms in analysis.steps[-1:])]
    return {
        "steps": [(trial, _round(time_ms)) for trial, time_ms in steps],
        "importance": [(name[:60], _round(share)) for name, share in analysis.importance.items()],
        "parameters": [
            (name[:60], [(text[:40], *map(_round, times)) for text, times in values])
            for name, values in analysis.by_value.items()
        ],
        "effects": [(name, _round(factor - 1)) for name, factor in analysis.effects.items()],
        "history": [
            (sweep.sweep_id, _round(sweep.time_ms), sweep.verdict) for sweep in recent if sweep.sweep_id in dates
        ],
    }


def _prediction(database: Database) -> dict[str, Any]:
    trainings, losses = predictors.trainings(database, _TRAININGS), defaultdict(list)
    for each in reversed(trainings):
        each["date"] = f"{utc(each['created_at']):%Y-%m-%d %H:%M:%S}"
        losses[each["kernel"][:60]].append((each["date"], _round(each["loss"])))
    return {"trainings": trainings, "losses": list(losses.items())}


def gather(database: Database) -> dict[str, Any]:
    if not (every := queries.tasks_with_winners(database)):
        raise NoResultError(f"the store {database.location} has no results; run `farm tune`, or check --db")
    recent = sweeps.latest(database, SWEEPS_SHOWN)
    for sweep in recent:
        sweep["date"] = f"{utc(sweep['started_at']):%Y-%m-%d %H:%M:%S}"
    # Several files may be swept into one store. The latest sweep of each speaks for it, unless that is long past.
    newest = {(sweep["name"], sweep["host"]): sweep for sweep in reversed(recent)}.values()
    latest = [sweep for sweep in newest if recent[0]["started_at"] - sweep["seen_at"] < sweeps.CARRIES_ON_WITHIN]
    results: list[dict[str, Any]] = [
        result_of_sweep(row) | {"place": _place(row)} for row in sweeps.results(database, [n["id"] for n in latest])
    ]
    changes: dict[str, list[dict[str, Any]]] = {
        "regression": [open_regression(row) | {"place": _place(row)} for row in sweeps.open_regressions(database)],
        "gain": [each for each in results if each["verdict"] == "gain"],
    }
    for found in changes.values():
        found.sort(key=lambda each: -max(each["ratio"], 1 / each["ratio"]))
    verdicts = {each["place"]: each["verdict"] for each in (*results, *changes["regression"])}

    places, history, counts = {row["id"]: _place(row) for row in every}, defaultdict(list), defaultdict(list)
    for row in sweeps.times(database, recent[-1]["id"]) if recent else ():
        history[places.get(row.task_id)].append(row)
        counts[row.sweep_id].append(row.verdict)
    for sweep in recent:
        sweep["verdicts"] = counts[sweep["id"]]

    dates, tasks = {sweep["id"]: sweep["date"] for sweep in recent}, []
    # If there are too many to draw, those that need a look come first, and then the latest.
    urgency = {each["place"]: at for at, each in enumerate([*changes["regression"], *changes["gain"]])}
    current = sorted(
        versions.current(every), key=lambda row: (urgency.get(_place(row), len(urgency)), -row["last_run_id"])
    )
    for number, row in enumerate(current):
        analysis = analyse(queries.outcomes(database, row["id"]))
        task = {"id": row["id"], "kernel": row["kernel"], "shape": row["shape"], "device": row["device"]}
        task |= {"result": result_of(row) if row["time_ms"] else None, "verdict": verdicts.get(_place(row), "")}
        task |= {"trials": analysis.trials, "failed": analysis.failed, "failures": analysis.failures}
        task["charts"] = _charts(analysis, history[_place(row)], dates) if number < _DRAWN and analysis.steps else None
        tasks.append(task)
    return {**_prediction(database), "latest": latest, "sweeps": recent, "dates": dates, "tasks": tasks, **changes}
