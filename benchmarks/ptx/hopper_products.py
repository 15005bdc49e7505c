"""Runs random configs of Triton's matmuls, and CUTLASS 3's GEMM, on the emulator as sm_90. The data is whole numbers."""

import collections
import contextlib
import dataclasses
import itertools
import os
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import new_folder
from benchmarks.ptx.cutlass_gemm import CutlassGemm
from benchmarks.report import benchmark, targets
from ptxopt.emulator.errors import KernelFaultError, UnsupportedError
from tests.corpus.triton_matmuls import Matmul

_INSTRUCTIONS = (
    "wgmma.mma_async",
    "mma.sync",
    "cp.async.bulk.tensor",
    "tensormap.replace",
    "setmaxnreg",
    "barrier.cluster",
)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Triton prints its whole IR when it cannot compile a config."""
    saved = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _runnable(first: int, capability: int, tally: collections.Counter[str]) -> Iterator[tuple[int, Matmul, Any]]:
    for seed in itertools.count(first):
        matmul = dataclasses.replace(Matmul.drawn(random.Random(seed)), capability=capability)
        try:
            with _silenced():
                binary = matmul.compiled()
        except (RuntimeError, ValueError):
            tally["that Triton does not compile"] += 1
            continue
        if matmul.fits(binary):
            yield seed, matmul, binary
        else:
            tally["that do not fit"] += 1


def _objection(agrees: Callable[..., bool], given: Any) -> str | None:
    try:
        return None if agrees(given) else "it differs from NumPy"
    except (KernelFaultError, UnsupportedError) as error:
        return str(error)


@benchmark
def main(
    configs: int = 200, first: int = 0, capability: int = 90, cutlass: Path | None = None, build: Path | None = None
) -> None:
    """FIRST is a seed. CUTLASS is its include folder, and BUILD a folder that keeps its GEMM compiled."""
    skipped, using = collections.Counter[str](), collections.Counter[str]()
    wrong, emulating_s = 0, 0.0
    for seed, matmul, binary in itertools.islice(_runnable(first, capability, skipped), configs):
        began = time.process_time()
        if objection := _objection(matmul.agrees, binary):
            print(f"seed {seed}, {matmul}: {objection}", flush=True)
        wrong, emulating_s = wrong + bool(objection), emulating_s + time.process_time() - began
        using.update(each for each in _INSTRUCTIONS if f"{each}." in binary.asm["ptx"])
    print(f"configs with each instruction: {dict(using)}; configs passed over: {dict(skipped)}")
    print(f"emulating took {emulating_s:.0f} CPU seconds, without compiling the C")
    targets.at_most(f"of {configs} configs of Triton's, those that differ or get a finding", wrong, 0)
    if cutlass:
        gemm = CutlassGemm(cutlass, build or new_folder())
        print(f"CUTLASS's GEMM: {(objection := _objection(gemm.agrees, gemm.ptx)) or 'it agrees'}")
        targets.at_most("GEMMs of CUTLASS's that differ or get a finding", int(bool(objection)), 0)
