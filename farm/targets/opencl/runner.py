"""Launches kernels with pyopencl, and times them by the device's own events."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from farm.records.device import Device
from farm.records.job import Build
from farm.records.kernel import Launch, Workload
from farm.records.measurement import MisfitError
from farm.targets.c import runner as c_runner
from farm.targets.opencl import platforms
from farm.targets.opencl.platforms import failing_as
from farm.workers.arrays import Bytes, as_bytes, filled, scalar
from farm.workers.buffers import GUARD_BYTES
from farm.workers.runner import HostCheckedRunner, Loaded
from farm.workers.sandbox import child

_MAX_CALLS = 256  # in one sample; each has an event

Reset = Callable[[], object]  # is queued before each timed call


def _milliseconds(events: list[Any]) -> float:
    """Without the gaps between them, which are Python's."""
    with failing_as("crash"):
        platforms.api().wait_for_events(events)
        return max(1, int(sum(event.profile.end - event.profile.start for event in events))) / 1e6


class _Program(Loaded):
    def __init__(
        self, runner: "OpenClRunner", kernels: list[tuple[Any, Launch]], scratch: list[Any], fills: list[Reset]
    ) -> None:
        self._runner, self._kernels, self._scratch, self._resets = runner, kernels, scratch, [*fills, *runner.resets]

    def call(self) -> float:
        runner, total_ms = self._runner, 0.0
        running = platforms.api().command_execution_status.RUNNING
        for buffer in self._scratch:
            runner.fill(buffer)
        for kernel, launch in self._kernels:
            # A driver may compile at the first launch, which is not the kernel's time.
            with failing_as("launch_error"), child.paused():
                event = platforms.enqueue(runner.queue, kernel, launch)
                runner.queue.flush()
                while runner.is_cpu and event.command_execution_status > running:
                    time.sleep(0.0005)
            total_ms += _milliseconds([event])
        return total_ms

    def time(self, calls: int) -> float:
        calls, events = min(calls, _MAX_CALLS), []
        with failing_as("crash"):
            for _ in range(calls):
                for reset in self._resets:
                    reset()
                events += [platforms.enqueue(self._runner.queue, *each) for each in self._kernels]
        return _milliseconds(events) / calls

    def run(self, calls: int) -> tuple[int, float]:
        return super().run(min(calls, _MAX_CALLS))


class OpenClRunner(HostCheckedRunner):
    """Launches kernels on an OpenCL device."""

    RUNS_ON_THIS_THREAD: ClassVar[bool] = False

    @staticmethod
    def devices(arch: str | None) -> list[Device]:
        return [platforms.describe(index) for index in range(len(platforms.handles()))]

    def __init__(self, device: Device, workload: Workload, data: Mapping[str, Bytes], folder: Path) -> None:
        self._cl = cl = platforms.api()
        os.environ["POCL_CACHE_DIR"] = str(folder)  # which goes with the job, however that ends
        self._handle, self.is_cpu = platforms.handles()[device.index], device.uid == "cpu"
        self._whole: dict[str, Any] = {}  # with the guard zones
        self._inner: dict[str, Any] = {}
        self.resets: list[Reset] = []
        with failing_as(None):
            self._context = cl.Context([self._handle])
            self.queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            for arg in filter(lambda arg: arg.is_buffer, workload.args):
                self._whole[arg.name] = whole = self._allocate(arg.nbytes + 2 * GUARD_BYTES)
                self._inner[arg.name] = inner = whole.get_sub_region(GUARD_BYTES, arg.nbytes)
                if arg.is_output and arg.has_data:
                    cl.enqueue_copy(self.queue, original := self._allocate(arg.nbytes), data[arg.name])
                    self.resets.append(functools.partial(cl.enqueue_copy, self.queue, inner, original))
            if workload.method.cache == "cold":
                # Twice its size, since the cache does not simply drop what is oldest.
                sweep = self._allocate(max(2 * device.limits["l2_bytes"], 8 << 20))
                self.resets.append(functools.partial(self.fill, sweep))

    def write(self, name: str, offset: int, content: Bytes) -> None:
        with failing_as(None):
            self._cl.enqueue_copy(self.queue, self._whole[name], content, dst_offset=offset)

    def read(self, name: str) -> Bytes:
        content = np.empty(self._whole[name].size, np.uint8)
        with failing_as(None):
            self._cl.enqueue_copy(self.queue, content, self._whole[name])
        return content

    def fill(self, buffer: Any) -> None:
        """With NaNs."""
        with failing_as(None):
            self._cl.enqueue_fill_buffer(self.queue, buffer, np.uint8(0xFF), 0, buffer.size)

    def load(self, build: Build) -> _Program:
        with failing_as("launch_error"), child.paused():
            if binary := build.support.get(platforms.BINARY):
                program = platforms.program_from_binary(self._context, binary)
            else:  # the store keeps only what is exported
                program = platforms.program_from_source(self._context, build.files)
            scratch = {name: self._allocate(size) for name, size in build.scratch.items()}
            values = {arg.name: as_bytes(scalar(arg)) for arg in build.args if arg.shape is None}
            values |= self._inner | scratch
            kernels = [(self._cl.Kernel(program, launch.function), launch) for launch in build.launches]
            for kernel, launch in kernels:
                platforms.bind(kernel, launch, values)
                self._require_fit(kernel, launch)
        fills: list[Reset] = [
            functools.partial(self._cl.enqueue_copy, self.queue, self._inner[arg.name], filled(arg))
            for arg in build.workspaces
            if arg.fill is not None
        ]
        return _Program(self, kernels, list(scratch.values()), fills)

    def timing(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return c_runner.quietly(sorted(os.sched_getaffinity(0))) if self.is_cpu else contextlib.nullcontext({})

    def _allocate(self, nbytes: int) -> Any:
        return self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, nbytes)

    def _require_fit(self, kernel: Any, launch: Launch) -> None:
        """The driver would give only a code, and PoCL aborts."""
        assert launch.geometry is not None
        info = self._cl.kernel_work_group_info
        most, local_bytes = (
            kernel.get_work_group_info(key, self._handle) for key in (info.WORK_GROUP_SIZE, info.LOCAL_MEM_SIZE)
        )
        for what, needed, limit in (
            ("work-items in a group", math.prod(launch.geometry.block), most),
            ("bytes of local memory", max(local_bytes, launch.geometry.shared_bytes), self._handle.local_mem_size),
        ):
            if needed > limit:
                raise MisfitError("launch_error", f"needs {needed} {what}; the limit on this device is {limit}")


RUNNER = OpenClRunner
