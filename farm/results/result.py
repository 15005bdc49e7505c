"""A winner, as users get it."""

from collections.abc import Mapping
from typing import Any

from farm.records import timing
from farm.records.data_sets import USUAL
from farm.records.task import revision_of, version_label


class Result(dict[str, Any]):
    """The object that `--json` prints for one winner. Its keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _joules(conditions: Mapping[str, Any] | None) -> float | None:
    return timing.typical(conditions["joules"]) if conditions and conditions.get("joules") else None


def version_of(standing: Mapping[str, Any]) -> str:
    return version_label(standing["version"], revision_of(standing["key"]))


def result_of(standing: Mapping[str, Any]) -> Result:
    """From a row of `farm.db.queries.tasks_with_winners` that has a winner."""
    time_ms, default_ms = standing["time_ms"], standing["default_time_ms"]
    order = [name for name in standing["spec"].get("params", ()) if name in standing["config"]]
    energy, default_energy = (_joules(standing[key]) for key in ("conditions", "default_conditions"))
    coverage = standing["coverage"] or {"passed": [USUAL] * (standing["evidence"] != "imported"), "set_aside": {}}
    return Result(
        kernel=standing["kernel"],
        shape=standing["shape"],
        device=standing["device"],
        config={**dict.fromkeys(order), **standing["config"]},
        transforms=standing["transforms"],
        time_ms=time_ms,
        default_time_ms=default_ms,
        speedup=default_ms and default_ms / time_ms,
        evidence=standing["evidence"],
        spread_ms=standing["spread_ms"],
        confirmed=standing["purpose"] == "confirm",
        gflops=standing["flops"] and standing["flops"] / time_ms / 1e6,
        gbytes_per_s=standing["bytes"] and standing["bytes"] / time_ms / 1e6,
        energy_j=energy,
        default_energy_j=default_energy,
        version=version_of(standing),
        checked_on=coverage["passed"],
        set_aside=coverage["set_aside"],
        sampled=bool((standing["conditions"] or {}).get("sampled")),
    )


def weak_checks(result: Result) -> str | None:
    """What a winner was checked on, if that is less than usual."""
    if result.evidence == "imported":
        return None
    data = "one data set" if result.checked_on == [USUAL] else f"{len(result.checked_on)} data sets"
    if result.sampled:
        return f"sampled blocks alone, with {data}"
    return f"{data} alone" if result.checked_on == [USUAL] else None
