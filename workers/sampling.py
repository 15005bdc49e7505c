"""How many samples each build gets, and in which order."""

import math
import random
import time
from collections.abc import Callable, Sequence

from records import timing
from records.job import Plan

MAX_CALLS = 10_000
# A kernel this long is warm within its first call, so that call is a sample and not a warm-up.
_SELF_WARMING_MS = 2.0
# (samples, factor): a build is a clear loser if its fastest of so many is this many times the best time.
_LOSING = ((1, 3.0), (2, 1.5), (3, 1.15))


def is_loser(samples: Sequence[float], best_ms: float | None) -> bool:
    if best_ms is None or not samples:
        return False
    # One short sample may be one interruption.
    rules = _LOSING if samples[0] >= 10 * _SELF_WARMING_MS else _LOSING[1:]
    return any(len(samples) >= count and min(samples) > factor * best_ms for count, factor in rules)


def _calibrate(timer: Callable[[int], float], min_sample_ms: float) -> tuple[int, list[float]]:
    """The calls in one sample, and the samples that finding this out has yielded."""
    calls = 1
    while True:
        start = time.perf_counter()
        each_ms = timer(calls)
        wall_ms = (time.perf_counter() - start) * 1000
        if calls == 1 and each_ms >= _SELF_WARMING_MS:
            return 1, [each_ms]
        # Restoring and flushing are not timed, but they do take time: they bound the batch too.
        wanted = min(math.ceil(min_sample_ms / max(each_ms, 1e-9)), int(20 * min_sample_ms * calls / wall_ms))
        wanted = max(1, min(wanted, MAX_CALLS))
        if wanted <= calls * 1.5:
            return wanted, []
        calls = wanted


def take_samples(
    timers: Sequence[Callable[[int], float]], plan: Plan, min_sample_ms: float
) -> list[tuple[int, list[float]]]:
    """For each timer, the calls in a sample and the samples. `timer(calls)` is the mean time of that many.

    Builds take turns, in a new order each round, so that drift and leftover cache contents favour none.
    """
    results = [_calibrate(timer, min_sample_ms) for timer in timers]
    order = random.Random(0)

    def has_enough(calls: int, samples: list[float]) -> bool:
        spent = len(samples) >= plan.min_samples and sum(samples) * calls >= plan.budget_ms
        return spent or len(samples) >= plan.max_samples or is_loser(samples, plan.best_ms)

    def is_precise(samples: list[float]) -> bool:
        return timing.standard_error(samples) <= plan.precision * timing.typical(samples)

    # Each look is a chance to stop on a lucky streak, so the looks are few.
    next_look = max(plan.min_samples, plan.max_samples // 12, 5)
    while active := [index for index, result in enumerate(results) if not has_enough(*result)]:
        if min(len(results[index][1]) for index in active) >= next_look:
            if all(is_precise(results[index][1]) for index in active):
                break
            next_look *= 2
        order.shuffle(active)
        for index in active:
            calls, samples = results[index]
            samples.append(timers[index](calls))
    return results
