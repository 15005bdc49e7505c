"""Deletes one wait or fence at a time from other people's kernels for sm_90, and counts what the emulator reports."""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.measuring import new_folder
from benchmarks.ptx.cutlass_gemm import CutlassGemm
from benchmarks.report import Names, benchmark, targets
from ptxopt.emulator.errors import KernelFaultError
from tests.corpus.triton_matmuls import Matmul
from tests.mutants.deletions import Deletion, deletions

_HALVES, _SMALL, _WIDE = ("float16", "float32"), ((128, 64, 384), (64, 32, 64)), ((256, 64, 384), (128, 32, 64))
_KERNELS = {
    "pointers": Matmul("pointers", _HALVES, *_SMALL),
    "one stage": Matmul("pointers", ("bfloat16", "float32"), *_SMALL, stages=1, is_turned=False),
    "8-bit floats": Matmul("pointers", ("float8_e4m3fn", "float32"), *_WIDE, warps=8, stages=4),
    "A in registers": Matmul("pointers, through registers", _HALVES, *_SMALL),
    "descriptors": Matmul("host descriptors", _HALVES, *_SMALL, is_turned=False),
    "descriptors, one stage": Matmul("host descriptors", ("int8", "int32"), *_WIDE, warps=8, stages=1),
    "persistent": Matmul("host descriptors, persistent", _HALVES, *_SMALL),
    "device descriptors": Matmul("device descriptors", ("float32", "float32"), *_SMALL, stages=2),
    "specialised": Matmul("device descriptors", _HALVES, *_WIDE, is_specialised=True),
    "specialised, persistent": Matmul("device descriptors, persistent", _HALVES, *_WIDE, is_specialised=True),
}
_EMPTY = "its group is empty: Triton commits and waits after it makes a tensor map, before any bulk store"
_TWICE = "the producer waits twice for this consumer, which frees its A and its B after the same wgmma"
# The safe deletions, from reading the code of Triton 3.9 and CUTLASS 4.2. Each is the kernel, the start of the
# instruction, and its places among those that start so, from 0. One that is neither reported nor here is a miss.
_SAFE = [
    ("A in registers", "fence.proxy", [1], "nothing has written shared memory since the fence before it"),
    ("persistent", "wgmma.wait_group", [2], "the last step of each tile has waited for all products"),
    ("device descriptors", "cp.async.bulk.wait_group.read", range(3), _EMPTY),
    ("specialised", "cp.async.bulk.wait_group.read", range(4), _EMPTY),
    ("specialised, persistent", "cp.async.bulk.wait_group.read", range(4), _EMPTY),
    ("specialised", "mbarrier.try_wait", [2, 3], _TWICE),
    ("specialised, persistent", "mbarrier.try_wait", [2, 3], _TWICE),
    ("CUTLASS", "fence.mbarrier_init", [0, 1], "a third such fence precedes the cluster's barrier, and covers all"),
    ("CUTLASS", "mbarrier.try_wait", [0], "it only puts the epilogue's loads after others, for speed"),
    ("CUTLASS", "mbarrier.try_wait", [2, 3], "the producer's last wait implies it: stages are freed in order"),
    ("CUTLASS", "mbarrier.try_wait", [13, 14, 15], "a producer waits before it exits, but only for its own block"),
    ("CUTLASS", "wgmma.fence", [1], "only wgmma of the same shape has touched the accumulators since the last fence"),
]  # fmt: skip


def _triton_agrees(matmul: Matmul, binary: Any, ptx: str) -> bool:
    """A persistent kernel has a loop of its own for a K of 0."""
    has_two_loops = matmul.style == "host descriptors, persistent"
    return bool(matmul.agrees(binary, ptx) and (not has_two_loops or matmul.agrees(binary, ptx, is_empty=True)))


def _kernels(
    names: Sequence[str], cutlass: Path | None, build: Path
) -> Iterator[tuple[str, str, Callable[[str], bool]]]:
    for name, matmul in _KERNELS.items():
        if name in names:
            binary = matmul.compiled()
            yield name, binary.asm["ptx"], functools.partial(_triton_agrees, matmul, binary)
    if cutlass and "CUTLASS" in names:
        gemm = CutlassGemm(cutlass, build)
        yield "CUTLASS", gemm.ptx, gemm.agrees


def _reason(name: str, deletion: Deletion, earlier: Sequence[Deletion]) -> str | None:
    for kernel, start, places, reason in _SAFE:
        if (
            kernel == name
            and start in deletion.instruction
            and sum(start in each.instruction for each in earlier) in places
        ):
            return reason
    return None


def _finding(agrees: Callable[[str], bool], ptx: str) -> str | None:
    """Copies and products take effect at once, so a wrong result would be a fault of the emulator's."""
    try:
        is_right = agrees(ptx)
    except KernelFaultError as fault:
        return re.sub(r", thread .*?: ", ": ", str(fault), count=1)
    if not is_right:
        raise AssertionError("the result is wrong, with no finding")
    return None


@benchmark
def main(names: Names = None, cutlass: Path | None = None, build: Path | None = None) -> None:
    """NAMES are kernels. CUTLASS is its include folder, and BUILD a folder that keeps its GEMM compiled."""
    tally: collections.Counter[str] = collections.Counter()
    for name, ptx, agrees in _kernels(names or [*_KERNELS, "CUTLASS"], cutlass, build or new_folder()):
        print(f"{name}: {(finding := _finding(agrees, ptx)) or 'no finding'}")
        tally.update(kernels=1, blamed=int(bool(finding)))
        every = list(deletions(ptx))
        for at, deletion in enumerate(every):
            finding, reason = _finding(agrees, deletion.ptx), _reason(name, deletion, every[:at])
            outcome = "reported" if finding else "safe" if reason else "MISSED"
            print(f"  without line {deletion.line}, {deletion.instruction} {outcome}: {finding or reason}", flush=True)
            tally.update(["deletions", outcome])
    print(f"{tally['deletions']} deletions: {tally['reported']} reported, {tally['safe']} safe")
    targets.at_most("deletions that are neither reported nor known to be safe", tally["MISSED"], 0)
    targets.at_most(f"of {tally['kernels']} unedited kernels, those with a finding", tally["blamed"], 0)
