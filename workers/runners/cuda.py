"""Launches kernels with pycuda, and times them: between events, as a graph, or by their own clock."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ptxopt.cycles import COUNTER
from records.device import Device
from records.job import Build
from records.kernel import Launch, Workload
from records.measurement import CandidateError, Status, WorkerError
from workers.arrays import Array, Bytes, as_bytes, packed, scalar
from workers.runners import GUARD_BYTES, Loaded, cuda_device, launch_limits, nvml
from workers.runners.cuda_graph import Graph
from workers.toolchains.ptxas import CUBIN

# More dynamic shared memory than this, with the static counted in, must be asked for.
USUAL_SHARED_BYTES = 48 << 10
_MAX_QUEUED = 512  # launches; the driver blocks at about twice that
_DELAY_NS = (50_000, 15_000)  # to begin with: in all, and for each launch
_LONGEST_DELAY_NS = 200_000_000


@functools.cache
def _context(index: int) -> tuple[Any, Any]:
    """A stream and the delay kernel, in a context that lasts as long as the process."""
    cuda = cuda_device.driver()
    cuda.Device(index).retain_primary_context().push()
    module = cuda.module_from_buffer(Path(__file__).with_name("delay.ptx").read_bytes())
    return cuda.Stream(), module.get_function("kernelfarm_delay").prepare("Q")


@contextlib.contextmanager
def _failing_as(status: Status | None) -> Iterator[None]:
    """Turn the driver's errors into the candidate's failure or, for None, the worker's."""
    try:
        yield
    except cuda_device.driver().Error as error:
        if status is None:
            raise WorkerError(f"the GPU failed: {error}") from None
        raise CandidateError(status, str(error)) from None


class _Kernel(Loaded):
    def __init__(self, runner: "CudaRunner", launches: list[Callable[[], None]]) -> None:
        self._runner, self._launches = runner, launches

    def call(self) -> float:
        runner = self._runner
        runner.start.record(runner.stream)
        for launch in self._launches:
            with _failing_as("launch_error"):
                launch()
        with _failing_as("crash"):
            runner.end.record(runner.stream)
            return runner.elapsed_ms()

    def time(self, calls: int) -> float:
        with _failing_as("crash"):
            if self._runner.resets:
                return sum(self._batch(1) for _ in range(calls)) / calls
            calls = min(calls, max(1, _MAX_QUEUED // len(self._launches)))
            return self._batch(calls) / calls

    def run(self, calls: int) -> tuple[int, float]:
        """As graphs, back to back, so that the GPU never waits for the host. Nothing is restored between calls."""
        runner, each = self._runner, min(1 << (calls.bit_length() - 1), max(1, _MAX_QUEUED // len(self._launches)))
        with _failing_as("crash"):
            enqueue = self._enqueuer(each, as_graph=True)
            runner.start.record(runner.stream)
            for _ in range(calls // each):
                enqueue()
            runner.end.record(runner.stream)
            return calls // each * each, runner.elapsed_ms()

    def _batch(self, calls: int) -> float:
        """Python launches more slowly than a short kernel runs. So the launches queue up behind a delay, and
        the events then see the GPU's time alone."""
        runner = self._runner
        delay_ns = _DELAY_NS[0] + _DELAY_NS[1] * calls * len(self._launches)
        enqueue = self._enqueuer(calls, runner.timer == "graph")
        while True:
            for reset in runner.resets:
                reset()
            runner.delay.prepared_async_call((1, 1, 1), (1, 1, 1), runner.stream, delay_ns)
            runner.start.record(runner.stream)
            enqueue()
            runner.end.record(runner.stream)
            ran_dry = runner.start.query()
            elapsed_ms = runner.elapsed_ms()
            # A gap cannot be longer than the queueing took, which is nothing beside a long kernel.
            if not ran_dry or elapsed_ms * 1e6 > 1000 * delay_ns or delay_ns >= _LONGEST_DELAY_NS:
                return elapsed_ms
            delay_ns *= 4

    def _enqueuer(self, calls: int, as_graph: bool) -> Callable[[], None]:
        def enqueue() -> None:
            for launch in self._launches * calls:
                launch()

        if not as_graph:
            return enqueue
        if (self, calls) not in self._runner.graphs:
            self._runner.graphs[self, calls] = Graph(self._runner.stream.handle, enqueue)
        return self._runner.graphs[self, calls].launch


class _SelfTimed(Loaded):
    """Checked as it will be exported, and timed as a copy that reads its multiprocessor's clock."""

    def __init__(self, runner: "CudaRunner", plain: _Kernel, timed: _Kernel, counter: int, kilohertz: int) -> None:
        self._runner, self._plain, self._timed, self._counter, self._kilohertz = (
            runner,
            plain,
            timed,
            counter,
            kilohertz,
        )

    def call(self) -> float:
        return self._plain.call()

    def run(self, calls: int) -> tuple[int, float]:
        return self._plain.run(calls)

    def time(self, calls: int) -> float:
        cuda, cycles = cuda_device.driver(), np.zeros((calls, 1), np.uint64)
        with _failing_as("crash"):
            for count in cycles:
                cuda.memcpy_htod(self._counter, count)
                for reset in self._runner.resets:
                    reset()
                self._timed.call()
                cuda.memcpy_dtoh(count, self._counter)
        return max(float(np.median(cycles)), 1) / self._kilohertz


class CudaRunner:
    MIN_SAMPLE_MS: ClassVar[float] = 0.2  # events tick in about half a microsecond
    RUNS_ON_THIS_THREAD: ClassVar[bool] = False

    @staticmethod
    def devices(arch: str | None) -> list[Device]:
        return cuda_device.describe_all()

    def __init__(self, device: Device, workload: Workload, data: Mapping[str, Bytes], folder: Path) -> None:
        self._cuda, self._device, self._data = cuda_device.driver(), device, data
        self._allocations: list[Any] = []
        self._modules: list[Any] = []
        self._buffers: dict[str, tuple[int, Bytes]] = {}  # the address, and room on the host to read it into
        self.timer = workload.method.timer
        self.graphs: dict[tuple[_Kernel, int], Graph] = {}
        self.resets: list[Callable[[], None]] = []  # queued before each timed call
        with _failing_as(None):
            self.stream, self.delay = _context(device.index)
            self.start, self.end = self._cuda.Event(), self._cuda.Event()
            for arg in filter(lambda arg: arg.is_buffer, workload.args):
                address = self._allocate(size := arg.nbytes + 2 * GUARD_BYTES)
                self._buffers[arg.name] = (address, np.empty(size, np.uint8))
                if arg.is_output and arg.has_data:
                    self._cuda.memcpy_htod(original := self._allocate(arg.nbytes), data[arg.name])
                    restore = (address + GUARD_BYTES, original, arg.nbytes, self.stream)
                    self.resets.append(functools.partial(self._cuda.memcpy_dtod_async, *restore))
            if workload.method.cache == "cold":
                # Twice its size, since the cache does not simply drop what is oldest.
                size = 2 * device.limits["l2_bytes"]
                self.resets.append(
                    functools.partial(self._cuda.memset_d8_async, self._allocate(size), 0, size, self.stream)
                )

    def write(self, name: str, offset: int, content: Bytes) -> None:
        # The stream is a blocking one, so what is launched on it next waits for this copy.
        with _failing_as(None):
            self._cuda.memcpy_htod(self._buffers[name][0] + offset, content)

    def read(self, name: str) -> Bytes:
        address, copy = self._buffers[name]
        with _failing_as(None):
            self._cuda.memcpy_dtoh(copy, address)
        return copy

    def load(self, build: Build) -> Loaded:
        plain = self._load(build, build.files)
        if self.timer != "cycles":
            return plain
        # Each multiprocessor has a clock of its own, so blocks that run one after another cannot be added up.
        blocks = sum(math.prod(launch.geometry.grid) for launch in build.launches if launch.geometry)
        if blocks > (most := self._device.limits["multiprocessors"]):
            raise CandidateError("launch_error", f'the timer "cycles" takes at most {most} blocks, not {blocks}')
        timed = self._load(build, {CUBIN: build.support[CUBIN]})
        kilohertz = self._cuda.Device(self._device.index).get_attribute(self._cuda.device_attribute.CLOCK_RATE)
        return _SelfTimed(self, plain, timed, self._modules[-1].get_global(COUNTER)[0], kilohertz)

    def _load(self, build: Build, files: Mapping[str, bytes]) -> _Kernel:
        values: dict[str, Array] = {arg.name: scalar(arg) for arg in build.args if arg.shape is None}
        values |= {name: np.array(address + GUARD_BYTES, np.uint64) for name, (address, _) in self._buffers.items()}
        with _failing_as("launch_error"):
            values |= {name: np.array(self._allocate(size), np.uint64) for name, size in build.scratch.items()}
            names = dict.fromkeys(launch.module for launch in build.launches)
            modules = {name: self._cuda.module_from_buffer(files[name]) for name in names}
            self._modules += modules.values()
            for name, symbol in build.symbols.items():
                content = self._data[name] if name in self._data else as_bytes(values[name])
                for module in modules.values():
                    self._set_symbol(module, symbol, name, content)
            return _Kernel(self, [self._launcher(modules[launch.module], launch, values) for launch in build.launches])

    def timing(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return nvml.watching(self._device.uid)

    def close(self) -> None:
        # After a fault nothing can be freed, and the process is about to be replaced.
        with contextlib.suppress(self._cuda.Error, CandidateError):
            self._cuda.Context.synchronize()
            while self.graphs:
                self.graphs.popitem()[1].destroy()
            for allocation in self._allocations:
                allocation.free()
            self._modules.clear()

    def elapsed_ms(self) -> float:
        self.end.synchronize()
        return max(float(self.start.time_till(self.end)), 1e-6)

    def _allocate(self, nbytes: int) -> int:
        self._allocations.append(self._cuda.mem_alloc(nbytes))
        return int(self._allocations[-1])

    def _set_symbol(self, module: Any, symbol: str, name: str, content: Bytes) -> None:
        address, size = module.get_global(symbol)
        launch_limits.require_room(name, content.size, size)
        self._cuda.memcpy_htod(address, content)

    def _launcher(self, module: Any, launch: Launch, values: Mapping[str, Array]) -> Callable[[], None]:
        function, geometry = module.get_function(launch.function), launch.geometry
        assert geometry is not None
        attribute = self._cuda.function_attribute
        static_bytes = function.get_attribute(attribute.SHARED_SIZE_BYTES)
        most_threads = function.get_attribute(attribute.MAX_THREADS_PER_BLOCK)
        launch_limits.require_fit(launch, self._device, static_bytes, most_threads)
        if static_bytes + geometry.shared_bytes > USUAL_SHARED_BYTES:
            function.set_attribute(attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, geometry.shared_bytes)
        arguments = packed([values[name] for name in launch.arguments])
        function.prepare([f"{len(arguments)}s"])
        return functools.partial(
            function.prepared_async_call,
            geometry.grid,
            geometry.block,
            self.stream,
            arguments,
            shared_size=geometry.shared_bytes,
        )


RUNNER = CudaRunner
