"""What follows from a sustained run: its power, and its throughput."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

ACTIVE_PERCENT, BUSY_PERCENT, ENOUGH_SAMPLES = 50, 90, 20
Run = Mapping[str, Any]


def _mean(samples: Sequence[Mapping[str, float | None]], key: str) -> float | None:
    known = [value for sample in samples if (value := sample[key]) is not None]
    return statistics.fmean(known) if known else None


def power(run: Run | None) -> dict[str, Any]:
    """The means are over the active samples: those that have a power, at half utilisation or more."""
    samples = run["samples"] if run else None
    active = [each for each in samples or () if each["watts"] and (each["utilisation"] or 0) >= ACTIVE_PERCENT]
    means = {key: _mean(active, key) for key in ("watts", "celsius", "sm_mhz", "utilisation")}
    is_known = any(each["watts"] and each["utilisation"] is not None for each in samples or ())
    return {
        "active_samples": len(active) if is_known else None,
        **means,
        "representative": len(active) >= ENOUGH_SAMPLES and (means["utilisation"] or 0) >= BUSY_PERCENT,
    }


def time_ms(run: Run | None) -> float | None:
    """The median pass's."""
    return statistics.median(each["time_ms"] for each in run["passes"]) if run else None


def throughput(run: Run | None, amounts: Mapping[str, float | None]) -> dict[str, float | None]:
    """`amounts` are those of one call, in the unit that each name has for a second."""
    each_ms, watts = time_ms(run), power(run)["watts"]
    rates = {name: amount * 1000 / each_ms if amount and each_ms else None for name, amount in amounts.items()}
    return {
        "time_ms": each_ms,
        **rates,
        **{f"{name}_per_watt": rate / watts if rate and watts else None for name, rate in rates.items()},
    }
