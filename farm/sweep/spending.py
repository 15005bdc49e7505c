"""The device hours that a sweep has spent, and what each kernel gained for them."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from farm.records.candidate import Candidate
from farm.records.measurement import Trial
from farm.tuning.history import TrialHistory

Use = Mapping[str, Mapping[str, Any]]  # by a device's name, as `DeviceUse.by_name` gives it, and with `trials`


def gain_of(winner: Trial, default: Trial | None, history: TrialHistory, earlier: Candidate | None) -> dict[str, Any]:
    """For a `Finding`: the cost of the config that the sweep began with over the winner's, as this sweep timed both."""
    before = history.by_candidate.get(earlier) if earlier else None
    start, over = (before, "previous winner") if history.is_sound(before) else (default, "default")
    if start is None or not (start.measurement.cost and winner.measurement.cost):
        return {}
    gain = 1.0 if start.code == winner.code else start.measurement.cost / winner.measurement.cost
    return {"gain": gain, "gain_over": over}


def added(before: Use, since: Use, trials: Mapping[str, int]) -> dict[str, dict[str, Any]]:
    """The use of a sweep that was resumed is that of all its parts."""
    found = {}
    for name in dict.fromkeys([*before, *since, *trials]):
        parts = [each[name] for each in (before, since) if name in each]
        kernels = Counter[str]()
        for part in parts:
            kernels.update(part.get("kernels", {}))
        found[name] = {
            "devices": max((part["devices"] for part in parts), default=0),
            **{key: sum(part[key] for part in parts) for key in ("offered_s", "busy_s")},
            "trials": before.get(name, {}).get("trials", 0) + trials.get(name, 0),
            "kernels": dict(kernels),
        }
    return found


def spending(use: Use, results: Sequence[Mapping[str, Any]], trials: Mapping[str, int]) -> dict[str, Any]:
    """For the summary. `results` are rows of `farm.db.sweeps.results`, and `trials` are by kernel.

    The time for which devices stood idle is shared among the kernels in proportion to their use.
    """
    held, busy, rows = defaultdict[str, float](float), defaultdict[str, float](float), defaultdict(list)
    for its in use.values():
        for kernel, busy_s in its["kernels"].items():
            hours = busy_s / (its["busy_s"] or 1) * its["offered_s"] / 3600
            held[kernel] += hours
            busy[kernel] += min(busy_s / 3600, hours)
    for row in results:
        rows[row["kernel"]].append(row)
    kernels = [
        {"kernel": name, "device_hours": held[name], "busy_hours": busy[name], "trials": trials.get(name, 0)}
        | _gains(rows[name])
        for name in sorted({*held, *rows, *trials}, key=lambda name: (-held[name], name))
    ]
    return {
        "device_hours": sum(its["offered_s"] for its in use.values()) / 3600,
        "busy_hours": sum(min(its["busy_s"], its["offered_s"]) for its in use.values()) / 3600,
        "kernels": kernels,
        "devices": {name: {key: its[key] for key in its if key != "kernels"} for name, its in use.items()},
    }


def _gains(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Estimates count only where nothing was measured."""
    known = [row for row in rows if row["gain"]]
    known = [row for row in known if row["evidence"] != "estimated"] or known
    gains = [row["gain"] for row in known]
    return {
        "tasks": len(rows),
        "gain": statistics.geometric_mean(gains) if gains else None,
        "best_gain": max(gains, default=None),
        "gain_over": sorted({row["gain_over"] for row in known}),
        "objective": known[0]["objective"] if known else None,
        "evidence": known[0]["evidence"] if known else None,
    }
