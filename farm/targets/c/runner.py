"""Calls a C kernel in this process, pinned to its cores, with the machine's builds paused while it is timed."""

import contextlib
import ctypes
import math
import mmap
import os
import resource
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from farm.records.data_sets import Fence
from farm.records.device import Device
from farm.records.job import Build
from farm.records.kernel import Workload
from farm.records.measurement import CandidateError, WorkerError
from farm.targets.c import TARGET
from farm.targets.c.toolchain import OWN_TIME, TIMER
from farm.workers import host_cpu, locks
from farm.workers.arrays import Array, Bytes, filled, scalar
from farm.workers.buffers import GUARD_BYTES
from farm.workers.runner import HostCheckedRunner, Loaded
from farm.workers.sandbox import child

ALIGNMENT = TARGET.alignment
_HUGE_PAGE = 2 << 20
_FENCE_BYTES = 1 << 30  # address space only: a stray access this far from a buffer is a crash

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.madvise.argtypes = _libc.mprotect.argtypes


class _Buffer(ctypes.Structure):
    """`buffer_t` in timer.c."""

    _fields_ = (("start", ctypes.c_void_p), ("bytes", ctypes.c_size_t), ("original", ctypes.c_void_p))


def allocate_fenced(nbytes: int, index: int, offset: int | None = None) -> Bytes:
    """`nbytes` of memory between fences, for the life of the process. `offset` is where in a page it starts."""
    # Each buffer starts at another place in its page, or loads would wait on unrelated stores (4K aliasing).
    # The offset is an odd number of lines, so that a kernel that needs more than ALIGNMENT fails here.
    offset = ((1 + 10 * index) * ALIGNMENT if offset is None else offset) % mmap.PAGESIZE
    unit = _HUGE_PAGE if nbytes >= _HUGE_PAGE // 2 else mmap.PAGESIZE
    length = -(-(offset + nbytes) // unit) * unit
    fence = _FENCE_BYTES if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY else _HUGE_PAGE * 2
    region = _libc.mmap(None, length + 2 * fence, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    start = (region + fence) // _HUGE_PAGE * _HUGE_PAGE
    if region == -1 or _libc.mprotect(start, length, mmap.PROT_READ | mmap.PROT_WRITE):
        raise WorkerError(f"could not allocate {nbytes} bytes")
    _libc.madvise(start, length, mmap.MADV_HUGEPAGE)  # as NumPy does for the arrays that users will pass
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(start + offset)), np.uint8)


def open_library(content: bytes, path: Path) -> ctypes.CDLL:
    path.write_bytes(content)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        if "failed to map segment" in str(error) and os.statvfs(path).f_flag & os.ST_NOEXEC:
            raise WorkerError(f"{path.parent} is mounted noexec; set TMPDIR to another folder") from None
        raise CandidateError("launch_error", str(error).replace(f"{path}: ", "")) from None


@contextlib.contextmanager
def quietly(cpus: list[int]) -> Iterator[dict[str, Any]]:
    """`Runner.timing` for whatever runs on these CPUs."""
    conditions: dict[str, Any] = {"cpus": cpus}
    with contextlib.ExitStack() as stack:
        with child.waiting():
            stack.enter_context(locks.quiet_machine())
        before = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
        yield conditions
        conditions["preemptions"] = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw - before


class _Function(Loaded):
    def __init__(self, timer: ctypes.CDLL, entry: Any, values: list[Array], buffers: list[_Buffer], cold: bool):
        self._values = values  # the slots point into these
        slots = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        self._timer, self._kernel = timer, (entry, slots)
        restores = any(buffer.original for buffer in buffers)
        self._each = ((_Buffer * len(buffers))(*buffers), len(buffers), cold) if cold or restores else None

    def call(self) -> float:
        return max(int(self._timer.time_batch(*self._kernel, ctypes.c_int64(1))), 1) / 1e6

    def time(self, calls: int) -> float:
        if self._each:
            total_ns = self._timer.time_each(*self._kernel, ctypes.c_int64(calls), *self._each)
        else:
            total_ns = self._timer.time_batch(*self._kernel, ctypes.c_int64(calls))
        return max(int(total_ns), 1) / calls / 1e6


class _SelfTimed(Loaded):
    """A function that adds the time of each call, by a clock of its own, to a variable of its library."""

    def __init__(self, function: Loaded, total_ms: ctypes.c_double) -> None:
        self._function, self._total_ms = function, total_ms

    def call(self) -> float:
        return self._function.call()

    def time(self, calls: int) -> float:
        self._total_ms.value = 0
        outer_ms = self._function.time(calls)
        return self._total_ms.value / calls if 0 < self._total_ms.value < math.inf else outer_ms


class _Fenced(Loaded):
    """A function whose checked calls cannot touch some pages."""

    def __init__(self, function: Loaded, pages: list[int]) -> None:
        self._function, self._pages = function, pages

    def call(self) -> float:
        self._protect(0)
        time_ms = self._function.call()
        self._protect(mmap.PROT_READ | mmap.PROT_WRITE)
        return time_ms

    def time(self, calls: int) -> float:
        return self._function.time(calls)

    def _protect(self, access: int) -> None:
        if any(_libc.mprotect(page, mmap.PAGESIZE, access) for page in self._pages):
            raise WorkerError("could not protect a guard page")


class CpuRunner(HostCheckedRunner):
    """Calls C kernels in this process."""

    RUNS_ON_THIS_THREAD: ClassVar[bool] = True

    @staticmethod
    def devices(arch: str | None) -> list[Device]:
        return [host_cpu.describe()]

    def __init__(self, device: Device, workload: Workload, data: Mapping[str, Bytes], folder: Path) -> None:
        self._workload, self._data, self._folder = workload, data, folder
        self._cpus = host_cpu.timing_cpus(workload.method.threads)
        os.sched_setaffinity(0, self._cpus)
        # An OpenMP runtime reads these when the first kernel loads it.
        threads = str(len(self._cpus))
        os.environ.update(OMP_NUM_THREADS=threads, OMP_PROC_BIND="true", OMP_DYNAMIC="false")
        os.environ.update(OMP_PLACES=",".join(f"{{{cpu}}}" for cpu in self._cpus), OPENBLAS_NUM_THREADS=threads)
        self._memory = {
            arg.name: allocate_fenced(arg.nbytes + 2 * GUARD_BYTES, index)
            for index, arg in enumerate(workload.args)
            if arg.is_buffer
        }
        self._loaded = 0
        self._fills: list[Bytes] = []  # which the timer copies from
        self._guard_pages: list[int] = []

    def fence(self, side: Fence) -> None:
        for index, arg in enumerate(arg for arg in self._workload.args if arg.is_buffer):
            # The rest of a buffer's last aligned block lies in the same page wherever the buffer is.
            edge = GUARD_BYTES + (-(-arg.nbytes // ALIGNMENT) * ALIGNMENT if side == "after" else 0)
            size = arg.nbytes + 2 * GUARD_BYTES
            memory = allocate_fenced(size + 2 * mmap.PAGESIZE, index, -edge)[mmap.PAGESIZE :][:size]
            self._memory[arg.name] = memory
            self._guard_pages.append(memory.ctypes.data + edge - mmap.PAGESIZE * (side == "before"))

    def write(self, name: str, offset: int, content: Bytes) -> None:
        self._memory[name][offset : offset + content.size] = content

    def read(self, name: str) -> Bytes:
        return self._memory[name]

    def load(self, build: Build) -> Loaded:
        function = self._function(build)
        return _Fenced(function, self._guard_pages) if self._guard_pages else function

    def _function(self, build: Build) -> Loaded:
        (launch,) = build.launches  # in C the entry makes any further calls, and owns its scratch memory
        self._loaded += 1
        timer = open_library(build.support[TIMER], self._folder / f"{self._loaded}-{TIMER}")
        timer.time_batch.restype = timer.time_each.restype = ctypes.c_int64
        library = open_library(build.files[launch.module], self._folder / f"{self._loaded}-{launch.module}")
        values, buffers = [], []
        for arg in build.args:
            if not arg.is_buffer:
                values.append(scalar(arg))
                continue
            start = self._memory[arg.name].ctypes.data + GUARD_BYTES
            values.append(np.array(start, np.uintp))
            original = self._data[arg.name] if arg.is_output and arg.has_data else None
            if arg.role == "scratch" and arg.fill is not None:
                self._fills.append(original := filled(arg))
            buffers.append(_Buffer(start, arg.nbytes, None if original is None else original.ctypes.data))
        is_cold = self._workload.method.cache == "cold"
        function: Loaded = _Function(timer, library[launch.function], values, buffers, is_cold)
        if self._workload.method.timer == "own":
            function = _SelfTimed(function, ctypes.c_double.in_dll(library, OWN_TIME))
        return function

    def timing(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return quietly(self._cpus)


RUNNER = CpuRunner
