"""Calls a function that puts work on an NVIDIA GPU, and times that work without the function's own time."""

import contextlib
import functools
import gc
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from farm.records.device import Device
from farm.records.job import Build
from farm.records.kernel import Arg, Workload
from farm.records.measurement import CandidateError
from farm.targets.cuda.context import GpuContext, failing_as
from farm.targets.cuda.runner import CudaRunner
from farm.targets.cuda.timing import Enqueue, Launches
from farm.targets.python import importing
from farm.targets.python.candidate import FunctionCandidate
from farm.workers.arrays import Bytes, whole_fill
from farm.workers.buffers import GUARD_BYTES
from farm.workers.runner import Loaded

# Of the host's time, for one batch. No launch takes the host under 2 µs, so the driver's queue cannot fill up.
_BATCH_NS = 1_500_000
_PROBES_NS = (2_000_000, 30_000_000)  # the second is for a host that was interrupted


@contextlib.contextmanager
def _on_stream(context: GpuContext) -> Iterator[None]:
    """Make the farm's GPU and stream the current ones. Other libraries use the default stream, which waits for it."""
    with contextlib.ExitStack() as stack:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
            torch.cuda.set_device(context.device.index)
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(context.stream)))
        if cupy := sys.modules.get("cupy"):
            cupy.cuda.Device(context.device.index).use()
            stack.enter_context(cupy.cuda.ExternalStream(context.stream))
        yield


class _Queued(Launches):
    """A call is however many launches the function makes."""

    compiles_at_first = True

    def __init__(
        self,
        context: GpuContext,
        candidate: FunctionCandidate,
        resets: Sequence[Enqueue],
        fills: Sequence[Enqueue],
        as_graph: bool,
    ) -> None:
        super().__init__(context, [candidate.call], resets, fills, as_graph)
        self._candidate = candidate
        self._synchronizes: bool | None = None
        self._captured: dict[tuple[int, bool], tuple[Enqueue, Any]] = {}  # with what its last call returned
        self._pools: list[Any] = []

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with self._candidate.running(), _on_stream(self._context):
            yield
            self._candidate.deliver()
            self._driver.synchronize(self._context.stream)

    def call(self) -> float:
        with self._running():
            return super().call()

    def time(self, calls: int) -> float:
        with self._running():
            self._probe()
            return super().time(calls)

    def run(self, calls: int) -> tuple[int, float]:
        with self._running():
            self._probe()
            return super().run(calls)

    def close(self) -> None:
        super().close()
        self._captured.clear()
        self._pools.clear()

    def _probe(self) -> None:
        """Learn for how long a call keeps the host, and whether it waits for the GPU: no delay outlasts such a call."""
        if self._synchronizes is not None:
            return
        host_ns = self._host_ns(0)
        for spare_ns in _PROBES_NS:
            delayed_ns = self._host_ns(2 * host_ns + spare_ns)
            self._synchronizes = self._driver.has_happened(self._context.start)
            self._driver.synchronize(self._context.stream)
            if not self._synchronizes:
                self._launch_ns = 2 * (host_ns := min(host_ns, delayed_ns))
                self._most_calls = max(1, min(self._most_calls, _BATCH_NS // max(host_ns, 1)))
                return
        self.conditions = {"synchronizes": True}

    def _host_ns(self, delay_ns: int) -> int:
        for reset in self.resets:
            reset()
        self._driver.synchronize(self._context.stream)
        self._context.delay(delay_ns)
        began = time.perf_counter_ns()
        self._between_events(self.enqueue)
        return time.perf_counter_ns() - began

    def _batch(self, calls: int) -> float:
        if self._as_graph or not self._synchronizes:
            return super()._batch(calls)
        for reset in self.resets:
            reset()
        self._between_events(functools.partial(self.enqueue, calls))
        return self._elapsed_ms()

    def _enqueuer(self, calls: int, as_graph: bool, with_fills: bool = False) -> Enqueue:
        if not as_graph:
            return super()._enqueuer(calls, as_graph, with_fills)
        if self._synchronizes:
            raise CandidateError("launch_error", "it waits for the GPU, so no graph can hold it; time it by events")
        if (calls, with_fills) not in self._captured:
            self._captured[calls, with_fills] = self._capture(calls, with_fills), self._candidate.returned
        launch, self._candidate.returned = self._captured[calls, with_fills]
        return launch

    def _capture(self, calls: int, with_fills: bool) -> Enqueue:
        """By the library whose arrays it takes, which must keep what the function allocates for the graph alone."""
        if self._candidate.kind == "torch":
            graph = sys.modules["torch"].cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.enqueue(calls, with_fills)
            finally:
                graph.capture_end()
            graph.replay()  # its first launch includes its upload
            return graph.replay  # type: ignore[no-any-return]
        if self._candidate.kind == "cupy":
            cuda = sys.modules["cupy"].cuda
            self._pools.append(pool := cuda.MemoryPool())
            (stream := cuda.get_current_stream()).begin_capture()
            try:
                with cuda.using_allocator(pool.malloc):
                    self.enqueue(calls, with_fills)
            finally:
                graph = stream.end_capture()
            graph.upload(stream)
            return functools.partial(graph.launch, stream)
        return super()._enqueuer(calls, True, with_fills)


class GpuFunctionRunner(CudaRunner):
    """Has the buffers, the checks and the timers of a CUDA kernel."""

    def __init__(self, device: Device, workload: Workload, data: Mapping[str, Bytes], folder: Path) -> None:
        super().__init__(device, workload, data, folder)
        self._method = workload.method

    @failing_as("launch_error")
    def load(self, build: Build) -> Loaded:
        with _on_stream(context := self._context):
            candidate = FunctionCandidate(build, self._method, self._address_of, context.device.index, context.stream)
        fills = [self._filler(whole_fill(arg)) for arg in build.workspaces if arg.fill is not None]
        queued = _Queued(context, candidate, self._resets, fills, as_graph=self._timer == "graph")
        self._held.callback(queued.close)
        return queued

    def close(self) -> None:
        super().close()
        importing.forget_all()
        gc.collect()  # the next job's buffers need the memory that this one's functions hold
        with contextlib.suppress(Exception):  # after a fault
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()
            if cupy := sys.modules.get("cupy"):
                cupy.get_default_memory_pool().free_all_blocks()

    def _address_of(self, arg: Arg) -> int:
        return self._addresses[arg.name] + GUARD_BYTES


RUNNER = GpuFunctionRunner
