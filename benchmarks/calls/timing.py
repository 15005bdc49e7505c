"""Times calls that take microseconds."""

import time
import timeit
from collections.abc import Callable, Mapping

import numpy as np

from benchmarks.measuring import in_turns

_ROUNDS, _BATCH_S = 41, 0.002


def microseconds(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each one's median of this thread's CPU time, over batches that take turns."""
    timers = {name: timeit.Timer(call, timer=time.thread_time) for name, call in calls.items()}
    for timer in timers.values():
        timer.timeit(3)
    batches = {name: (timer, max(3, int(_BATCH_S / (timer.timeit(5) / 5)))) for name, timer in timers.items()}
    found = in_turns(lambda batch: batch[0].timeit(batch[1]) / batch[1], batches, _ROUNDS)
    return {name: 1e6 * float(np.median(times)) for name, times in found.items()}
