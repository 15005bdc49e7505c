"""Times a store's SGEMM winners beside OpenBLAS (NumPy's) and the FMA peak, interleaved in one process.

`make demo` ends with this.
"""

import os

from benchmarks import KERNELS

# A forced core type would slow the peer down. These must be settled before NumPy loads OpenBLAS, and
# neither side's idle threads may spin while the other is timed.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ.update(OPENBLAS_THREAD_TIMEOUT="20", GOMP_SPINCOUNT="30000")

import argparse
import ctypes
import functools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import threadpoolctl

import farm
from farm.export.exporting import export
from farm.records.candidate import Shape, assignments
from farm.results.answers import Question
from farm.targets.c import toolchain as c_toolchain
from farm.workers.arrays import Array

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


def _matrix(rows: int, columns: int) -> Array:
    """Aligned to 64 bytes, for both sides."""
    memory = np.empty(rows * columns + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    matrix = memory[start : start + rows * columns].reshape(rows, columns)
    matrix[...] = np.random.default_rng(rows).uniform(-1, 1, matrix.shape)
    return matrix


def _peak(folder: Path, threads: int) -> Callable[[], float]:
    source, library = KERNELS / "fma_peak.c", folder / "peak.so"
    flags = ["-O2", c_toolchain.native_flag(), "-ffp-contract=fast", "-shared", "-fPIC", *["-fopenmp"] * (threads > 1)]
    subprocess.run([*c_toolchain.compiler(), *flags, source, "-o", library], check=True)
    chains = ctypes.CDLL(str(library)).fma_chains
    chains.restype = ctypes.c_double
    return functools.partial(chains, ctypes.c_long(_PEAK_STEPS), threads)


def seconds(call: Callable[[], object]) -> float:
    """The median call of one turn, after a call to warm up."""
    time.sleep(0.002)  # the other side's threads go to sleep
    call()
    times: list[float] = []
    while sum(times) < _TURN_S:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(db: str | Path | None, shape: Shape, device: str) -> Comparison:
    m, n, k = shape["M"], shape["N"], shape["K"]
    a, b, ours, theirs = _matrix(m, k), _matrix(k, n), _matrix(m, n), _matrix(m, n)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        threads = export(db, Question("sgemm", shape, device), folder, True, print)["assumes"]["threads"]
        pointers = [ctypes.c_void_p(matrix.ctypes.data) for matrix in (a, b, ours)]
        sgemm = functools.partial(ctypes.CDLL(str(folder / "kernel.so")).sgemm, *pointers)
        peak = _peak(folder, threads)
    flops = {"ours": 2.0 * m * n * k, "openblas": 2.0 * m * n * k, "peak": peak()}
    calls: dict[str, Callable[[], object]] = {
        "ours": sgemm,
        "openblas": lambda: np.matmul(a, b, out=theirs),
        "peak": peak,
    }
    with threadpoolctl.threadpool_limits(threads, user_api="blas"):
        rounds = [
            {name: flops[name] / seconds(calls[name]) / 1e9 for name in sorted(calls, reverse=turn % 2 == 1)}
            for turn in range(ROUNDS)
        ]
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4 * k**0.5)
    return Comparison(
        *(statistics.median(rates[name] for rates in rounds) for name in calls),
        *(statistics.median(rates["ours"] / rates[other] for rates in rounds) for other in ("openblas", "peak")),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db")
    db = parser.parse_args().db
    for result in farm.best("sgemm", db=db):
        figures = compare(db, result.shape, result.device)
        print(f"\nwinner at {assignments(result.shape)}: {assignments(result.config)}")
        print(f"  {result.speedup:.2f}x the default's speed" if result.speedup else "  the default has no time")
        print(
            f"  {figures.ratio:.2f}x {peer()}: {figures.ours_gflops:.1f} against {figures.openblas_gflops:.1f} GFLOP/s"
        )
        print(f"  {figures.share_of_peak:.0%} of the measured FMA peak of {figures.peak_gflops:.1f} GFLOP/s")


if __name__ == "__main__":
    main()
