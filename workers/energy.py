"""The energy of one call: the GPU is kept busy, and its sensors say what that took."""

import statistics
import time
from collections.abc import Callable, Sequence

from farm.records.measurement import WorkerError
from farm.workers.runner import Sensors

Run = Callable[[int], tuple[int, float]]  # as `Loaded.run`

_SLICE_MS = 5.0
_WINDOW_S = 0.3
# The counter moves in steps. The reading of power is a mean over as much as a second, so it must first settle.
_SETTLING_S = {"counter": 0.05, "power": 1.0}
_TIMEOUT_S = 3.0


class Pace:
    """Runs a kernel in slices of about the same length."""

    def __init__(self, run: Run, slice_ms: float) -> None:
        self._run, self._slice_ms, self._next = run, slice_ms, 1
        self.calls, self.busy_ms = 0, 0.0

    def step(self) -> None:
        calls, took_ms = self._run(self._next)
        self.calls, self.busy_ms = self.calls + calls, self.busy_ms + took_ms
        self._next = max(1, min(8 * calls, int(self._slice_ms * calls / took_ms)))

    def until(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.step()
        while time.monotonic() < deadline:
            self.step()


def _at_next_step(pace: Pace, sensors: Sensors) -> tuple[float, int]:
    """The counter as it next moves, and the calls by then."""
    before, deadline = sensors.joules(), time.monotonic() + _TIMEOUT_S
    while True:
        pace.step()
        if (joules := sensors.joules()) is not None and joules != before:
            return joules, pace.calls
        if time.monotonic() > deadline:
            raise WorkerError("the GPU's energy counter does not move")


def _by_counter(pace: Pace, sensors: Sensors) -> float:
    joules, calls = _at_next_step(pace, sensors)
    pace.until(_WINDOW_S)
    more_joules, more_calls = _at_next_step(pace, sensors)
    return (more_joules - joules) / (more_calls - calls)


def _by_power(pace: Pace, sensors: Sensors) -> float:
    calls, busy_ms, readings = pace.calls, pace.busy_ms, []
    for _ in range(10):
        pace.until(_WINDOW_S / 10)
        readings.append(sensors.watts())
    if not (known := [watts for watts in readings if watts]):
        raise WorkerError("the GPU no longer reports its power")
    return statistics.fmean(known) * (pace.busy_ms - busy_ms) / 1000 / (pace.calls - calls)


def joules_per_call(runs: Sequence[Run], sensors: Sensors, samples: int) -> list[list[float]]:
    """For each kernel. They take turns, so that the GPU's warming favours none."""
    means, measure = ("power", _by_power) if sensors.joules() is None else ("counter", _by_counter)
    paces, found = [Pace(run, _SLICE_MS) for run in runs], [list[float]() for _ in runs]
    for turn in range(samples):
        for pace, its in zip(paces, found, strict=True):
            if not turn or runs[1:]:
                pace.until(_SETTLING_S[means])
            its.append(measure(pace, sensors))
    return found
