"""Times launches on a GPU: between events, as a graph, or by their own clock."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farm.targets.cuda.context import GpuContext, failing_as
from farm.workers.runner import Loaded

Enqueue = Callable[[], None]  # puts work on the context's stream

_MAX_QUEUED = 512  # launches; the driver blocks at about twice that
_DELAY_NS, _LAUNCH_NS = 50_000, 15_000  # to begin with: in all, and for each launch
_LONGEST_DELAY_NS = 200_000_000


class Launches(Loaded):
    """One call is all of `launches`. The `fills` of scratch arrays and the `resets` come before it, off the clock."""

    def __init__(
        self,
        context: GpuContext,
        launches: Sequence[Enqueue],
        resets: Sequence[Enqueue] = (),
        fills: Sequence[Enqueue] = (),
        as_graph: bool = False,
    ) -> None:
        self._context, self._driver = context, context.driver
        self._launches, self.resets, self._as_graph = list(launches), [*fills, *resets], as_graph
        self._fills = list(fills)
        self._most_calls, self._launch_ns = max(1, _MAX_QUEUED // len(launches)), _LAUNCH_NS
        self._graphs: dict[tuple[int, bool], Any] = {}  # by the arguments of `enqueue`

    def enqueue(self, calls: int = 1, with_fills: bool = False) -> None:
        for launch in (self._fills * with_fills + self._launches) * calls:
            launch()

    def call(self) -> float:
        with failing_as("launch_error"):
            self._between_events(self.enqueue)
        with failing_as("crash"):
            return self._elapsed_ms()

    @failing_as("crash")
    def time(self, calls: int) -> float:
        if self.resets:
            return sum(self._batch(1) for _ in range(calls)) / calls
        calls = min(calls, self._most_calls)
        return self._batch(calls) / calls

    @failing_as("crash")
    def run(self, calls: int) -> tuple[int, float]:
        """As graphs, back to back, so that the GPU never waits for the host. Only scratch arrays are restored."""
        each = min(1 << (calls.bit_length() - 1), self._most_calls)
        self._between_events(*[self._enqueuer(each, as_graph=True, with_fills=True)] * (calls // each))
        return calls // each * each, self._elapsed_ms()

    def close(self) -> None:
        while self._graphs:
            self._driver.destroy_graph(self._graphs.popitem()[1])

    def _batch(self, calls: int) -> float:
        """Python launches more slowly than a short kernel runs. So the launches queue up behind a delay, and
        the events then see the GPU's time alone."""
        delay_ns = _DELAY_NS + self._launch_ns * calls * len(self._launches)
        enqueue = self._enqueuer(calls, self._as_graph)
        while True:
            for reset in self.resets:
                reset()
            self._context.delay(delay_ns)
            self._between_events(enqueue)
            ran_dry = self._driver.has_happened(self._context.start)
            elapsed_ms = self._elapsed_ms()
            # A gap cannot be longer than the queueing took, which is nothing beside a long kernel.
            if not ran_dry or elapsed_ms * 1e6 > 1000 * delay_ns or delay_ns >= _LONGEST_DELAY_NS:
                return elapsed_ms
            delay_ns *= 4

    def _between_events(self, *work: Enqueue) -> None:
        self._driver.record(self._context.start, self._context.stream)
        for enqueue in work:
            enqueue()
        self._driver.record(self._context.end, self._context.stream)

    def _elapsed_ms(self) -> float:
        return max(self._driver.elapsed_ms(self._context.start, self._context.end), 1e-6)

    def _enqueuer(self, calls: int, as_graph: bool, with_fills: bool = False) -> Enqueue:
        enqueue = functools.partial(self.enqueue, *(key := (calls, with_fills and bool(self._fills))))
        if not as_graph:
            return enqueue
        if key not in self._graphs:
            self._graphs[key] = self._driver.capture(self._context.stream, enqueue)
        return lambda: self._driver.launch_graph(self._graphs[key], self._context.stream)


class SelfTimed(Loaded):
    """Checked as it will be exported, and timed as a copy that reads its multiprocessor's clock."""

    def __init__(self, context: GpuContext, plain: Launches, timed: Launches, counter: int, kilohertz: int) -> None:
        self._driver, self._plain, self._timed = context.driver, plain, timed
        self._counter, self._kilohertz = counter, kilohertz

    def call(self) -> float:
        return self._plain.call()

    def run(self, calls: int) -> tuple[int, float]:
        return self._plain.run(calls)

    @failing_as("crash")
    def time(self, calls: int) -> float:
        cycles = np.zeros((calls, 1), np.uint64)
        for count in cycles:
            self._driver.upload(self._counter, count)
            for reset in self._timed.resets:
                reset()
            self._timed.call()
            self._driver.download(count, self._counter)
        return max(float(np.median(cycles)), 1) / self._kilohertz
