"""Statistics of timing samples.

Timing noise has a long tail, so a plain mean will not do, and a median wastes a third of the samples.
A mean of the middle 60% resists the tail and wastes about an eighth.
"""

import math
import statistics
from collections.abc import Sequence

TRIM = 0.2


def _trimmed(count: int) -> int:
    """How many samples are left out at each end."""
    return max(int(count * TRIM), 1 if count >= 3 else 0)


def typical(samples: Sequence[float]) -> float:
    """The time that the farm reports for these samples."""
    cut = _trimmed(len(samples))
    return statistics.fmean(sorted(samples)[cut : len(samples) - cut])


def standard_error(samples: Sequence[float]) -> float:
    """The standard error of `typical`, from the winsorized variance. Infinite for under four samples."""
    count = len(samples)
    if count < 4:
        return math.inf
    cut = _trimmed(count)
    middle = sorted(samples)[cut : count - cut]
    winsorized = [middle[0]] * cut + middle + [middle[-1]] * cut
    mean = statistics.fmean(winsorized)
    squares = sum((sample - mean) ** 2 for sample in winsorized)
    return math.sqrt(squares / (len(middle) * (len(middle) - 1)))


def margin(samples: Sequence[float], risk: float) -> float:
    """How far `typical` may be off, either way, except with the probability `risk`. The samples must be independent."""
    from scipy.special import stdtrit

    freedom = len(samples) - 2 * _trimmed(len(samples)) - 1
    return float(stdtrit(freedom, 1 - risk / 2)) * standard_error(samples)


def spread(samples: Sequence[float]) -> float | None:
    """Half the distance between the quartiles, or None for a single sample."""
    if len(samples) < 2:
        return None
    low, _, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / 2
