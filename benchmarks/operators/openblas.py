"""Times a store's SGEMM winners beside OpenBLAS (NumPy's) and the FMA peak, interleaved in one process.

`make demo` ends with this.
"""

import os

# A forced core type would slow the peer down. These must be settled before NumPy loads OpenBLAS, and
# neither side's idle threads may spin while the other is timed.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ.update(OPENBLAS_THREAD_TIMEOUT="20", GOMP_SPINCOUNT="30000")

import ctypes
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import threadpoolctl

import farm
from benchmarks import KERNELS
from benchmarks.measuring import aligned, c_library, in_turns, new_folder, seconds
from benchmarks.report import benchmark
from farm.export.exporting import export
from farm.records.candidate import Shape, assignments
from farm.results.answers import Question
from farm.targets.c import toolchain as c_toolchain

ROUNDS = 25
_TURN_S = 0.06
_PEAK_STEPS = 500_000


@dataclass(frozen=True)
class Comparison:
    """Medians over the rounds. The ratios are medians of each round's ratio, so that drift cancels."""

    ours_gflops: float
    openblas_gflops: float
    peak_gflops: float
    ratio: float
    share_of_peak: float


def peer() -> str:
    found = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    if not found or found[0]["internal_api"] != "openblas":
        raise SystemExit("this NumPy does not use OpenBLAS; install NumPy from PyPI")
    return f"OpenBLAS {found[0]['version']} ({found[0]['architecture']} kernels)"


def _peak(threads: int) -> Callable[[], float]:
    flags = ["-O2", c_toolchain.native_flag(), "-ffp-contract=fast", *["-fopenmp"] * (threads > 1)]
    chains = c_library(KERNELS / "fma_peak.c", *flags).fma_chains
    chains.restype = ctypes.c_double
    return functools.partial(chains, ctypes.c_long(_PEAK_STEPS), threads)


def turn_s(call: Callable[[], object]) -> float:
    """The median call of one turn, after a call to warm up."""
    time.sleep(0.002)  # the other side's threads go to sleep
    call()
    times: list[float] = []
    while sum(times) < _TURN_S:
        times.append(seconds(call))
    return statistics.median(times)


def compare(db: str | Path | None, shape: Shape, device: str) -> Comparison:
    m, n, k = (int(shape[name]) for name in "MNK")
    generator, folder = np.random.default_rng(0), new_folder()
    a, b, ours, theirs = (aligned(generator.uniform(-1, 1, sizes)) for sizes in ((m, k), (k, n), (m, n), (m, n)))
    threads = export(db, Question("sgemm", shape, device), folder, True, print)["assumes"]["threads"]
    pointers, peak = [ctypes.c_void_p(matrix.ctypes.data) for matrix in (a, b, ours)], _peak(threads)
    sgemm = functools.partial(ctypes.CDLL(str(folder / "kernel.so")).sgemm, *pointers)
    flops = {"ours": 2.0 * m * n * k, "openblas": 2.0 * m * n * k, "peak": peak()}
    with threadpoolctl.threadpool_limits(threads, user_api="blas"):
        times = in_turns(turn_s, {"ours": sgemm, "openblas": lambda: np.matmul(a, b, out=theirs), "peak": peak}, ROUNDS)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4 * k**0.5)
    rates = [flops[name] / its / 1e9 for name, its in times.items()]
    return Comparison(*map(statistics.median, [*rates, rates[0] / rates[1], rates[0] / rates[2]]))


@benchmark
def main(db: str | None = None) -> None:
    for result in farm.best("sgemm", db=db):
        figures = compare(db, result.shape, result.device)
        print(f"\nwinner at {assignments(result.shape)}: {assignments(result.config)}")
        print(f"  {result.speedup:.2f}x the default's speed" if result.speedup else "  the default has no time")
        print(
            f"  {figures.ratio:.2f}x {peer()}: {figures.ours_gflops:.1f} against {figures.openblas_gflops:.1f} GFLOP/s"
        )
        print(f"  {figures.share_of_peak:.0%} of the measured FMA peak of {figures.peak_gflops:.1f} GFLOP/s")
