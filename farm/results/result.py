"""A winner, as users get it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from farm.records import timing
from farm.records.candidate import Candidate
from farm.records.data_sets import USUAL
from farm.records.log import Subject
from farm.records.task import revision_of, version_label

if TYPE_CHECKING:
    from farm.db.location import Location


class Result(dict[str, Any]):
    """The object that `--json` prints for one winner. Its keys can also be read as attributes."""

    location: "Location | None" = None  # of its store, for `farm.load`

    def __getstate__(self) -> dict[str, Any] | None:
        """A server's address may have a password in it, which must not get into a pickle."""
        return vars(self) if self.location and self.location.path else None

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _joules(conditions: Mapping[str, Any] | None) -> float | None:
    return timing.typical(conditions["joules"]) if conditions and conditions.get("joules") else None


def version_of(row: Mapping[str, Any]) -> str:
    return version_label(row["version"], revision_of(row["key"]))


def result_of(row: Mapping[str, Any]) -> Result:
    """From a row of `farm.db.queries.tasks_with_winners` that has a winner."""
    time_ms, default_ms = row["time_ms"], row["default_time_ms"]
    order = [name for name in row["spec"].get("params", ()) if name in row["config"]]
    energy, default_energy = (_joules(row[key]) for key in ("conditions", "default_conditions"))
    coverage = row["coverage"] or {"passed": [USUAL] * (row["evidence"] != "imported"), "set_aside": {}}
    return Result(
        kernel=row["kernel"],
        shape=row["shape"],
        device=row["device"],
        config={**dict.fromkeys(order), **row["config"]},
        transforms=row["transforms"],
        time_ms=time_ms,
        default_time_ms=default_ms,
        speedup=default_ms and default_ms / time_ms,
        evidence=row["evidence"],
        spread_ms=row["spread_ms"],
        confirmed=row["purpose"] == "confirm",
        gflops=row["flops"] and row["flops"] / time_ms / 1e6,
        gbytes_per_s=row["bytes"] and row["bytes"] / time_ms / 1e6,
        energy_j=energy,
        default_energy_j=default_energy,
        version=version_of(row),
        checked_on=coverage["passed"],
        set_aside=coverage["set_aside"],
        sampled=bool((row["conditions"] or {}).get("sampled")),
    )


def predicted_result(
    subject: Subject, ranked: Sequence[Candidate], order: Sequence[str], version: str, basis: Mapping[str, Any]
) -> Result:
    """With the keys of a winner, and None for each figure, since nothing was measured."""

    def described(candidate: Candidate) -> dict[str, Any]:
        config = candidate.config
        ordered = {name: config[name] for name in order if name in config} | config
        return {"config": ordered, "transforms": list(candidate.transforms)}

    return Result(
        kernel=subject.kernel,
        shape=dict(subject.shape),
        device=subject.device,
        **described(ranked[0]),
        **dict.fromkeys(("time_ms", "default_time_ms", "speedup")),
        evidence="predicted",
        spread_ms=None,
        confirmed=False,
        **dict.fromkeys(("gflops", "gbytes_per_s", "energy_j", "default_energy_j")),
        version=version,
        checked_on=[],
        set_aside={},
        sampled=False,
        predicted_from=dict(basis),
        ranking=list(map(described, ranked)),
    )


def weak_checks(result: Result) -> str | None:
    """What a winner was checked on, if that is less than usual."""
    if result.evidence == "imported":
        return None
    data = "one data set" if len(result.checked_on) == 1 else f"{len(result.checked_on)} data sets"
    if result.sampled:
        return f"sampled blocks alone, with {data}"
    return f"{data} alone" if result.checked_on == [USUAL] else None
