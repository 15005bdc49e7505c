"""Calls a function on this process's cores, and times it by the clock."""

import os
import sys
import time
from collections.abc import Sequence

from farm.records.job import Build
from farm.records.kernel import Arg
from farm.targets.c.runner import CpuRunner
from farm.targets.python.candidate import FunctionCandidate
from farm.workers.arrays import Bytes, filled
from farm.workers.buffers import GUARD_BYTES
from farm.workers.runner import Loaded


def _use_threads(threads: int) -> None:
    """Builds that are timed in turns share the libraries' pools."""
    import threadpoolctl

    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
    if len(os.sched_getaffinity(0)) > 1:
        threadpoolctl.threadpool_limits(threads)


class _Clocked(Loaded):
    compiles_at_first = True

    def __init__(self, candidate: FunctionCandidate, threads: int, resets: Sequence[tuple[Bytes, Bytes]]) -> None:
        self._candidate, self._threads, self._resets = candidate, threads, resets

    def call(self) -> float:
        return self._mean_ms(1, 1, ())

    def time(self, calls: int) -> float:
        return self._mean_ms(calls, 1, self._resets) if self._resets else self._mean_ms(1, calls, ())

    def _mean_ms(self, batches: int, calls: int, resets: Sequence[tuple[Bytes, Bytes]]) -> float:
        _use_threads(self._threads)
        total_ns, call = 0, self._candidate.call
        with self._candidate.running():
            for _ in range(batches):
                for memory, content in resets:
                    memory[:] = content
                began = time.perf_counter_ns()
                for _ in range(calls):
                    call()
                total_ns += time.perf_counter_ns() - began
            self._candidate.deliver()
        return max(total_ns, 1) / batches / calls / 1e6


class CpuFunctionRunner(CpuRunner):
    """Has the buffers, the fences and the cores of a C kernel."""

    def _function(self, build: Build) -> Loaded:
        resets = [(self._memory_of(arg), self._data[arg.name]) for arg in build.args if arg.is_restored]
        resets += [(self._memory_of(arg), filled(arg)) for arg in build.workspaces if arg.fill is not None]
        return _Clocked(FunctionCandidate(build, self._workload.method, self._memory_of), build.threads, resets)

    def _memory_of(self, arg: Arg) -> Bytes:
        return self._memory[arg.name][GUARD_BYTES:][: arg.nbytes]


RUNNER = CpuFunctionRunner
