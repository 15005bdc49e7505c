"""The emulator beside a scalar C loop, and parsing and transforming beside ptxas."""

import ctypes
import functools
import gc
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import CONFIGS, KERNELS
from benchmarks.report import Targets, print_machine
from farm.targets.c import toolchain as c_toolchain
from farm.targets.cuda import toolkit
from farm.workers.arrays import as_bytes, packed
from ptxopt import transforms
from ptxopt.analysis.assumptions import Assumptions
from ptxopt.emulator import native
from ptxopt.emulator.memory import Memory
from ptxopt.emulator.program import Program
from ptxopt.operands import parse_operand
from ptxopt.parser import parse
from tests import corpus

SIZE = 256
# A sequence has one transform of each group at most. These take the six groups that cost most, in two orders.
SEQUENCES = [
    sequence
    for order in ("reorder_cp", "reorder_il")
    for sequence in (
        ("split_ld", "vec_ld", "vec_st", "cache_cs", "prefetch_L2", order),
        ("prefetch_L1", order, "st_cache_wt", "cache_cg", "vec_st", "vec_ld"),
    )
]


def _seconds(call: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        gc.collect()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def emulator(folder: Path, targets: Targets) -> None:
    a, b, ours, theirs = np.random.default_rng(0).uniform(-1, 1, (4, SIZE, SIZE)).astype(np.float32)
    flags = ["-O2", "-fno-tree-vectorize", "-shared", "-fPIC"]
    subprocess.run(
        [*c_toolchain.compiler(), *flags, KERNELS / "scalar_sgemm.c", "-o", folder / "scalar.so"], check=True
    )
    scalar = ctypes.CDLL(str(folder / "scalar.so")).sgemm
    ptx, memory = corpus.nvcc(KERNELS / "tiled_sgemm.cu"), Memory()
    addresses = [np.array(memory.adopt(as_bytes(matrix), "a matrix").address, np.uint64) for matrix in (a, b, ours)]
    arguments, grid = packed([*addresses, np.array(SIZE, np.int32)]), (SIZE // 16, SIZE // 16, 1)
    native.runtime()
    emulated_s = _seconds(
        lambda: Program(parse(ptx), memory).kernel("sgemm").launch(grid, (16, 16, 1), 0, arguments), 5
    )
    scalar_s = _seconds(lambda: scalar(a.ctypes, b.ctypes, theirs.ctypes, SIZE), 20)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    print(f"{SIZE}^3 SGEMM: emulator {emulated_s:.2f} s with translation, scalar C {1000 * scalar_s:.1f} ms")
    targets.at_most("emulator's time over the scalar loop's", emulated_s / scalar_s, 200)


def _transform(ptx: str, sequence: tuple[str, ...]) -> str:
    parse_operand.cache_clear()
    return str(transforms.apply(parse(ptx), sequence, Assumptions(16, no_alias=True))[0])


def _modules(folder: Path) -> dict[str, str]:
    def compiled(text: str) -> str:
        (folder / "one.cu").write_text(text)
        return corpus.nvcc(folder / "one.cu")

    def tile(m: int, n: int, k: int) -> str:
        instance = f"template __global__ void gemm_tile<{m}, {n}, {k}>(const float *, const float *, float *);"
        return compiled(f'#include "{CONFIGS}/tiles/tiles.cu"\n{instance}')

    def unrolled(count: int) -> str:
        """One basic block, full of accesses that may alias: the worst case for every analysis."""
        body = "".join(f"y[{i}] = fmaf(x[{i}], x[{i * 7 % count}], z[{i}]);\n" for i in range(count))
        return compiled(f"__global__ void k(float *y, float *x, float *z) {{ {body} }}")

    macros = "M=4096 N=4096 K=4096 BM=128 BN=128 BK=16 TM=8 TN=8 STAGES=2".split()
    return {
        "gemm_tile(2,2,2)": tile(2, 2, 2),
        "gemm_tile(8,8,8)": tile(8, 8, 8),
        "tiled SGEMM": corpus.nvcc(CONFIGS / "sgemm_cuda.cu", *(f"-D{macro}" for macro in macros)),
        "the corpus": corpus.nvcc(corpus.SOURCE),
        **{f"one block of {count} stores": unrolled(count) for count in (1250, 2500, 5000)},
    }


def transforming(folder: Path, targets: Targets) -> None:
    ratios, rates = [], []
    for name, ptx in _modules(folder).items():
        (folder / "in.ptx").write_text(ptx)
        command = [str(toolkit.tool("ptxas")), "-arch=sm_80", "in.ptx", "-o", "out.cubin"]
        calls: list[Callable[[], object]] = [functools.partial(_transform, ptx, sequence) for sequence in SEQUENCES]
        calls.append(functools.partial(subprocess.run, command, cwd=folder, check=True))
        # In turns, so that a slow spell of the machine cannot fall on one side alone. ptxas is too slow on the
        # large modules for more than one turn.
        turns = [calls] * 9 if len(ptx) < 100_000 else [calls, calls[:-1]]
        times = [[_seconds(call, 1) for call in turn] for turn in turns]
        *ours, ptxas_s = (min(turn[at] for turn in times if at < len(turn)) for at in range(len(calls)))
        ours_s = max(ours)
        print(f"{name}, {len(ptx) / 1000:.0f} kB: {1000 * ours_s:.1f} ms at worst, ptxas {1000 * ptxas_s:.0f} ms")
        ratios.append(ours_s / ptxas_s)
        rates += [ours_s / len(ptx)] * name.startswith("one block")
    targets.at_most("parsing, six transforms and printing, over ptxas, at worst", max(ratios), 1)
    growth = max(later / earlier for earlier, later in itertools.combinations(rates, 2))
    targets.at_most("growth of the time for each byte, up to the largest", growth, 1.3)


def main() -> int:
    print_machine()
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        emulator(Path(folder), targets)
        transforming(Path(folder), targets)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
