"""The emulator beside a scalar C loop, and parsing and transforming beside ptxas."""

import functools
import gc
import itertools
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import CONFIGS, KERNELS
from benchmarks.measuring import c_library, new_folder, seconds
from benchmarks.report import benchmark, targets
from farm.targets.cuda import toolkit
from ptxopt import transforms
from ptxopt.analysis.assumptions import Assumptions
from ptxopt.emulator import native
from ptxopt.operands import parse_operand
from ptxopt.parser import parse
from tests import corpus
from tests.support.ptx import launcher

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


def _seconds(call: Callable[[], object]) -> float:
    gc.collect()
    return seconds(call)


def emulator() -> None:
    a, b, ours, theirs = np.random.default_rng(0).uniform(-1, 1, (4, SIZE, SIZE)).astype(np.float32)
    scalar = c_library(KERNELS / "scalar_sgemm.c", "-O2", "-fno-tree-vectorize").sgemm
    arguments = (corpus.nvcc(KERNELS / "tiled_sgemm.cu"), "sgemm", a, b, ours, np.int32(SIZE))
    native.runtime()
    emulated_s = min(_seconds(lambda: launcher(*arguments)((SIZE // 16, SIZE // 16), (16, 16))) for _ in range(5))
    scalar_s = min(_seconds(lambda: scalar(a.ctypes, b.ctypes, theirs.ctypes, SIZE)) for _ in range(20))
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


def transforming(folder: Path) -> None:
    ratios, rates = [], []
    for name, ptx in _modules(folder).items():
        (folder / "in.ptx").write_text(ptx)
        command = [str(toolkit.tool("ptxas")), "-arch=sm_80", "in.ptx", "-o", "out.cubin"]
        calls: list[Callable[[], object]] = [functools.partial(_transform, ptx, sequence) for sequence in SEQUENCES]
        calls.append(functools.partial(subprocess.run, command, cwd=folder, check=True))
        # In turns, so that a slow spell of the machine cannot fall on one side alone. ptxas is too slow on the
        # large modules for more than one turn.
        turns = [calls] * 9 if len(ptx) < 100_000 else [calls, calls[:-1]]
        times = [[_seconds(call) for call in turn] for turn in turns]
        *ours, ptxas_s = (min(turn[at] for turn in times if at < len(turn)) for at in range(len(calls)))
        ours_s = max(ours)
        print(f"{name}, {len(ptx) / 1000:.0f} kB: {1000 * ours_s:.1f} ms at worst, ptxas {1000 * ptxas_s:.0f} ms")
        ratios.append(ours_s / ptxas_s)
        rates += [ours_s / len(ptx)] * name.startswith("one block")
    targets.at_most("parsing, six transforms and printing, over ptxas, at worst", max(ratios), 1)
    growth = max(later / earlier for earlier, later in itertools.combinations(rates, 2))
    targets.at_most("growth of the time for each byte, up to the largest", growth, 1.3)


@benchmark
def main() -> None:
    emulator()
    transforming(new_folder())
