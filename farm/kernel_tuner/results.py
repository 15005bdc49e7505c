"""Stored trials as Kernel Tuner's results."""

import statistics
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from farm.db import queries
from farm.db.database import Database
from farm.db.location import Location
from farm.kernel_tuner.errors import ArgumentError
from farm.kernel_tuner.parameters import Params, evaluated
from farm.records.candidate import Candidate
from farm.records.device import DeviceType
from farm.search.space import Space
from farm.spec.kernel import Kernel

Row = dict[str, Any]

TIMINGS = ("compile_time", "verification_time", "benchmark_time", "strategy_time", "framework_time")
_HIGHER_IS_BETTER = {
    **dict.fromkeys(("time", "energy", "cost", "loss"), False),
    **dict.fromkeys("fitness GFLOP/s TFLOP/s GB/s TB/s GFLOPS/W TFLOPS/W GFLOP/J TFLOP/J".split(), True),
}


def stored_trials(kernel: Kernel, device_type: DeviceType, space: Space, samples: int) -> dict[Candidate, Row]:
    """The trial that stands for each config of the space, in the order in which they were first tried."""
    location, device = Location.parse(None), device_type.device
    if location.path and not location.path.exists():
        return {}
    wanted = {"version": kernel.version, "device": device.name, "driver": device.driver}
    wanted["toolchain"] = device_type.toolchain
    with Database(location, writable=False) as database:
        tasks = [row for row in queries.tasks_with_winners(database, kernel.spec.name) if wanted.items() <= row.items()]
        task_id = max(tasks, key=lambda row: row["last_run_id"])["id"] if tasks else None
        log = queries.trial_log(database, kernel.spec.name, more=("task_id", "samples_ms", "code", "created_at"))
        rows = [row for row in log if row["task_id"] == task_id and not row["transforms"]]
    found: dict[Candidate, Row] = {}
    for row in (row for row in rows if row["config"] in space):
        earlier = found.get(candidate := Candidate.of(row["config"]))
        is_fewer = len(row["samples_ms"]) < samples and row["evidence"] == "measured"
        if not (earlier and earlier["status"] == row["status"] == "ok" and is_fewer):
            found[candidate] = row
    # A config fails with any other that has its machine code.
    by_code = {row["code"]: row for row in rows if row["code"]}
    for row in found.values():
        if (twin := by_code.get(row["code"], row))["status"] != "ok":
            row.update(status=twin["status"], error=twin["error"])
    return found


def _error(status: str) -> str:
    """Of Kernel Tuner's own class if the script has loaded that, since its functions tell failures by their class."""
    name = "CompilationFailedConfig" if status == "compile_error" else "RuntimeFailedConfig"
    error: str = getattr(sys.modules.get("kernel_tuner.util"), name, str)(name)
    return error


def result_of(trial: Row, params: Params, iterations: int, metrics: Mapping[str, Any]) -> Row:
    result = dict(params)
    if trial["status"] != "ok":
        result |= {"__error__": _error(trial["status"]), "error": f"{trial['status']}: {trial['error']}"}
    else:
        # A finalist has many more samples, and an estimate has one.
        samples = np.resize(trial["samples_ms"], max(iterations, len(trial["samples_ms"])))
        times = [float(statistics.median(part)) for part in np.array_split(samples, iterations)]
        result |= {"time": trial["time_ms"], "times": times}
    result |= dict.fromkeys(TIMINGS, 0.0) | {"benchmark_time": 1000.0 * trial["conditions"].get("held_s", 0)}
    for name, metric in metrics.items() if "time" in result else ():
        value = evaluated(f"metrics[{name!r}]", metric, result)
        result[name] = value.item() if isinstance(value, np.generic) else value
    return result | {"timestamp": str(trial["created_at"]), "evidence": trial["evidence"]}


def objective_of(given: Mapping[str, Any]) -> tuple[str, bool]:
    """Its name, and whether higher is better."""
    name, is_higher, metrics = given["objective"] or "time", given["objective_higher_is_better"], given["metrics"] or {}
    if not isinstance(metrics, Mapping):
        raise ArgumentError("metrics: it must be a dict of functions or expressions")
    if (several := given["objectives"]) and isinstance(several, Mapping) and len(several) == 1:
        ((name, is_higher),) = several.items()
    elif several or not isinstance(name, str):
        raise ArgumentError(f"{'objectives' if several else 'objective'}: the farm has one; combine them in a metric")
    if name not in ("time", *metrics, *given["tune_params"]):
        raise ArgumentError(f"objective: {name!r} is neither time nor one of `metrics`")
    if is_higher is None and name not in _HIGHER_IS_BETTER:
        raise ArgumentError(f"objective_higher_is_better: it is needed for the objective {name!r}")
    return name, bool(_HIGHER_IS_BETTER[name] if is_higher is None else is_higher)


def line_of(result: Row, keys: list[str]) -> str:
    shown = [
        f"{key}={value:.3f}{'ms' * (key == 'time')}" if isinstance(value := result[key], float) else f"{key}={value}"
        for key in dict.fromkeys(keys)
        if key in result
    ]
    if "error" in result and "__error__" in result:
        return f"skipping config {', '.join(shown)}, reason: {result['error'].splitlines()[0]}"
    return ", ".join(shown) + (" (estimated)" if result["evidence"] == "estimated" else "")
