"""Notices when other processes, or the hypervisor, take the CPU from a kernel that is being timed."""

import resource
import time
from collections.abc import Callable, Sequence

from farm.records import timing
from farm.records.job import SamplingPlan

_TOLERATED = 0.05  # of a sample's time
_RETAKEN_BUDGET, _RETAKES_PER_SAMPLE = 0.5, 2


def _waits() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _watched(timer: Callable[[int], float], calls: int) -> tuple[float, float]:
    """A sample, and the share of its time for which this thread was ready to run and did not."""
    # Some sandboxes count a thread's time in ticks, which are longer than most samples.
    is_coarse = time.thread_time_ns() == time.thread_time_ns()
    waits, ran, began = _waits(), time.thread_time_ns(), time.perf_counter_ns()
    sample = timer(calls)
    passed_ns, ran_ns = time.perf_counter_ns() - began, time.thread_time_ns() - ran
    # A kernel that sleeps, or waits for its other threads, is that slow.
    return sample, 0.0 if is_coarse or _waits() > waits else max(0.0, 1 - ran_ns / passed_ns)


class RetakingTimer:
    """Takes an interrupted sample again, as long as the plan can afford it, and then keeps the least interrupted."""

    def __init__(self, timer: Callable[[int], float], plan: SamplingPlan) -> None:
        self._timer = timer
        self._spare_ms, self._retakes = _RETAKEN_BUDGET * plan.budget_ms, _RETAKES_PER_SAMPLE * plan.max_samples
        self._lost: list[float] = []

    def __call__(self, calls: int) -> float:
        sample, lost = _watched(self._timer, calls)
        while lost > _TOLERATED and self._retakes > 0 and self._spare_ms > 0:
            self._retakes -= 1
            self._spare_ms -= calls * sample * (1 - lost)
            sample, lost = min((sample, lost), _watched(self._timer, calls), key=lambda each: each[1])
        self._lost.append(lost)
        return sample

    def conditions(self, samples: Sequence[float]) -> dict[str, float]:
        """For the latest samples: the share of their typical time that was not the kernel's, if that matters."""
        own = [sample * (1 - lost) for sample, lost in zip(samples, self._lost[-len(samples) :], strict=True)]
        share = 1 - timing.typical(own) / timing.typical(samples)
        return {"interrupted": round(share, 3)} if share > _TOLERATED else {}
