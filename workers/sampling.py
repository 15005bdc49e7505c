"""How many samples each build gets, and in which order."""

import math
import random
import time
from collections.abc import Callable, Sequence

from farm.records import timing
from farm.records.job import SamplingPlan

MAX_CALLS = 100_000
_UNTIMED_PER_TIMED = 10
# A core that has just woken runs a short kernel 20% to 50% slower for about a millisecond.
_WARM_UP_MS = 1.5
# A kernel this long is warm within its first call, so that call is a sample and not a warm-up.
_SELF_WARMING_MS = 10.0
# (samples, factor): a build is a clear loser if its fastest of so many is this many times the best time.
_LOSING = ((1, 3.0), (2, 1.5), (3, 1.15))
_LOSING_QUICKLY = ((3, 2.0), (5, 1.25))


def is_loser(samples: Sequence[float], best_ms: float | None) -> bool:
    if best_ms is None or not samples:
        return False
    # One interruption can spoil several short samples, and more of them cost little.
    rules = _LOSING if samples[0] >= 2 * _SELF_WARMING_MS else _LOSING[1:] if samples[0] >= 1 else _LOSING_QUICKLY
    return any(len(samples) >= count and min(samples) > factor * best_ms for count, factor in rules)


def _calibrate(timer: Callable[[int], float], min_sample_ms: float, first_ms: float) -> tuple[int, list[float]]:
    """Warm a build up. Returns the calls in one sample, and any sample that this has yielded."""
    calls, warmed_ms = 1, 0.0
    while True:
        start = time.perf_counter()
        each_ms = timer(calls)
        # One sample can condemn a long kernel, so a short one must not pass for long by one interruption.
        if not warmed_ms and min(each_ms, first_ms) >= _SELF_WARMING_MS:
            return 1, [each_ms]
        # Restoring and flushing are not timed, but they do take time: they bound the batch too.
        cost_ms = max(each_ms, (time.perf_counter() - start) * 1000 / calls / _UNTIMED_PER_TIMED)
        is_doubtful = not warmed_ms and cost_ms > each_ms
        warmed_ms += cost_ms * calls
        tried, calls = calls, min(math.ceil(min_sample_ms / cost_ms), MAX_CALLS)
        # A first call may be slow for once, so the batch must also have stopped growing.
        if warmed_ms >= _WARM_UP_MS and calls <= 1.5 * tried and not is_doubtful:
            return calls, []


def take_samples(
    timers: Sequence[Callable[[int], float]], plan: SamplingPlan, min_sample_ms: float, first_ms: Sequence[float] = ()
) -> list[tuple[int, list[float]]]:
    """For each timer, the calls in a sample and the samples. `timer(calls)` is the mean time of that many.

    `first_ms` has the time of an earlier call of each, if there was one.
    Builds take turns, in a new order each round, so that drift and leftover cache contents favour none.
    """
    earlier = first_ms or [math.inf] * len(timers)
    results = [_calibrate(timer, min_sample_ms, its) for timer, its in zip(timers, earlier, strict=True)]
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
