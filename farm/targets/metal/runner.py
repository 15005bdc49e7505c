"""Runs a Metal kernel's check on the CPU. Its times say little about an Apple GPU, and count as estimates."""

import ctypes
import dataclasses
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.records.device import Device
from farm.records.job import Build
from farm.records.kernel import Launch, Workload
from farm.records.measurement import CandidateError, Status
from farm.targets.c import runner as c_runner
from farm.targets.metal import TARGET
from farm.targets.metal.toolchain import CHECK
from farm.workers import host_cpu
from farm.workers.arrays import Array, Bytes, scalar
from farm.workers.buffers import GUARD_BYTES
from farm.workers.runner import HostCheckedRunner, Loaded

# By the number that threadgroups.c returns.
_FAULTS: Mapping[int, tuple[Status, str]] = {
    1: ("launch_error", "needs more than 1024 threads in a threadgroup"),
    2: ("launch_error", "needs more than 32768 bytes of threadgroup memory"),
    3: ("wrong_result", "not all threads of a threadgroup reach the same barrier"),
    4: ("launch_error", "found no memory for its threads' stacks"),
    5: ("crash", "went out of bounds"),
}


def dispatch(check: ctypes.CDLL, launches: Sequence[Launch], values: Mapping[str, Array]) -> None:
    """A scalar is a buffer too, of one element."""
    for launch in launches:
        assert launch.geometry is not None
        buffers = (ctypes.c_void_p * len(launch.names))(*(values[name].ctypes.data for name in launch.names))
        grid, block = ((ctypes.c_uint * 3)(*sizes) for sizes in (launch.geometry.grid, launch.geometry.block))
        if fault := check[f"{launch.function}_check"](buffers, grid, block):
            status, message = _FAULTS[fault]
            raise CandidateError(status, f"{launch.function}: {message}")


class _Check(Loaded):
    def __init__(self, check: ctypes.CDLL, build: Build, buffers: Mapping[str, Bytes]) -> None:
        self._check, self._launches = check, build.launches
        self._scratch = {name: c_runner.allocate_fenced(size, 0) for name, size in build.scratch.items()}
        self._values = {arg.name: scalar(arg) for arg in build.args if arg.shape is None} | {**buffers, **self._scratch}
        self._time_ms = math.nan

    def call(self) -> float:
        for content in self._scratch.values():
            content.fill(0xFF)
        start = time.thread_time_ns()  # which does not count the pauses for others' timings
        dispatch(self._check, self._launches, self._values)
        self._time_ms = max(1, time.thread_time_ns() - start) / 1e6
        return self._time_ms

    def time(self, calls: int) -> float:
        return self._time_ms


class MetalRunner(HostCheckedRunner):
    """Runs a Metal kernel's check on the CPU."""

    @staticmethod
    def devices(arch: str | None) -> list[Device]:
        """One for each core."""
        host, limits = host_cpu.describe(), TARGET.default_limits
        machine = f"check on {host.arch.split()[0]}"
        device = Device("metal", "metal-check", machine, "", host.memory_bytes, limits, is_simulated=True)
        return [
            dataclasses.replace(device, index=index, uid=f"metal-{index}")
            for index in range(len(os.sched_getaffinity(0)))
        ]

    def __init__(self, device: Device, workload: Workload, data: Mapping[str, Bytes], folder: Path) -> None:
        self._folder, self._loaded = folder, 0
        self._memory = {
            arg.name: c_runner.allocate_fenced(arg.nbytes + 2 * GUARD_BYTES, index)
            for index, arg in enumerate(workload.args)
            if arg.is_buffer
        }

    def write(self, name: str, offset: int, content: Bytes) -> None:
        self._memory[name][offset : offset + content.size] = content

    def read(self, name: str) -> Bytes:
        return self._memory[name]

    def load(self, build: Build) -> _Check:
        self._loaded += 1
        check = c_runner.open_library(build.files[CHECK], self._folder / f"{self._loaded}-{CHECK}")
        return _Check(check, build, {name: memory[GUARD_BYTES:] for name, memory in self._memory.items()})


RUNNER = MetalRunner
