"""Times causal attention, cumulative sums and top-k beside torch, as their formulas compile with no tuning."""

from benchmarks.operators import openblas  # isort: skip  (it settles OpenBLAS's environment before NumPy loads)

import ctypes
import functools
import math
import operator
import runpy
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import kernelgen as kg
from benchmarks import CONFIGS
from benchmarks.measuring import aligned, c_library, in_turns, new_folder
from benchmarks.report import Names, benchmark, targets
from farm.targets.c import toolchain as c_toolchain
from farm.workers import host_cpu
from farm.workers.building.generated import machine_of
from kernelgen.compiler import programs, source_of
from kernelgen.compute.tracing import trace
from kernelgen.derive.space import derive_schedule
from kernelgen.ir.statements import Allocate
from kernelgen.ir.walk import statements
from kernelgen.schedule.state import State

ROUNDS = 9
CUMSUMS = (((1 << 20,), 0), ((512, 2048), 1), ((20_000, 12), 1), ((1024, 1000), 0), ((50_000, 3), 0))
TOP_KS = (
    ((8, 50_257), 50),
    ((1, 50_257), 1000),
    ((128, 1000), 5),
    ((4096, 8), 2),
    ((64, 1000), 500),
    ((1000, 100), 1),
    ((4, 100_000), 5000),
)
causal_attention = runpy.run_path(str(CONFIGS / "generated" / "operators.py"))["causal_attention"]


def _scheduled(tensors: Sequence[kg.Tensor], threads: int) -> State:
    return derive_schedule(trace(tensors), machine_of("c", host_cpu.describe().limits, threads), {}).state


def _ratio(what: str, tensors: Sequence[kg.Tensor], peer: Callable[..., Any], threads: int) -> float:
    """Our speed over the peer's, which takes the inputs and gives what is to equal our first output."""
    source = source_of(_scheduled(tensors, threads), "kernel")
    (path := new_folder() / "kernel.c").write_text(source.text)
    kernel = c_library(path, *source.flags, c_toolchain.native_flag(), "-fopenmp")[source.entry]
    generator = np.random.default_rng(0)
    arrays = [aligned(generator.uniform(-1, 1, each.shape)) for each in tensors]
    inputs = [torch.from_numpy(array) for array, each in zip(arrays, tensors, strict=True) if not each.formula]
    calls = {
        "ours": functools.partial(kernel, *(ctypes.c_void_p(array.ctypes.data) for array in arrays)),
        "torch": functools.partial(peer, *inputs),
    }
    calls["ours"]()
    wanted = calls["torch"]().numpy().reshape(arrays[len(inputs)].shape)
    np.testing.assert_allclose(arrays[len(inputs)], wanted, 0, 1e-4 * np.abs(wanted).max())
    timers = {name: functools.partial(openblas.turn_s, call) for name, call in calls.items()}
    times = in_turns(operator.call, timers, ROUNDS)
    ratio = statistics.median(times["torch"] / times["ours"])
    print(f"       {what}: {1e6 * np.median(times['ours']):,.0f} us, {ratio:.2f}x torch", flush=True)
    return float(ratio)


def _scratch_bytes(length: int, threads: int) -> int:
    (_, program), *_ = programs(_scheduled(causal_attention(8, length, 64), threads))
    return sum(each.buffer.nbytes for each in statements(program.body) if isinstance(each, Allocate))


def _attention(threads: int) -> None:
    def peer(*given: torch.Tensor) -> torch.Tensor:
        q, k, v = (each[None] for each in given)  # only with four dimensions does torch take its fused kernel
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    ratio = _ratio("8 by 2,048 by 64", causal_attention(8, 2048, 64), peer, threads)
    targets.at_least("causal attention over torch", ratio, 1.2)
    short, long = (_scratch_bytes(length, threads) for length in (2048, 8192))
    print(f"       the kernel allocates {short:,} bytes for each thread, and {long:,} at four times the length")
    targets.at_most("the power of the length by which that grows", math.log(long / short, 4), 1)


def _cumsums(threads: int) -> None:
    ratios = []
    for shape, axis in CUMSUMS:
        x, peer = kg.placeholder(shape), functools.partial(torch.cumsum, dim=axis, out=torch.empty(shape))
        ratios.append(_ratio(f"{shape} along {axis}", [x, kg.cumsum(x, axis)], peer, threads))
    targets.at_least("the worst cumulative sum over torch", min(ratios), 1)


def _top_ks(threads: int) -> None:
    def peer(count: int, x: torch.Tensor) -> torch.Tensor:
        return torch.topk(x, count).values

    ratios = []
    for shape, count in TOP_KS:
        x = kg.placeholder(shape)
        ratios.append(_ratio(f"{count} of {shape}", [x, *kg.top_k(x, count)], functools.partial(peer, count), threads))
    targets.at_least("the worst top-k over torch", min(ratios), 1)


@benchmark
def main(names: Names = None, threads: int = 1) -> None:
    """NAMES are attention, cumsum or top_k."""
    print(f"torch {torch.__version__}")
    torch.set_num_threads(threads)
    cases = {"attention": _attention, "cumsum": _cumsums, "top_k": _top_ks}
    for name in names or cases:
        cases[name](threads)
