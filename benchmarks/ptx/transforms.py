"""Runs seeded pairs of a kernel and a transform sequence, and counts the kernels that each transform changes."""

import collections
import concurrent.futures
import functools

from benchmarks.report import benchmark, targets
from ptxopt import transforms
from ptxopt.actions import TRANSFORMS
from tests import corpus
from tests.fuzz.transforms import EVERYTHING, draw, objection


def effects(case: corpus.Case) -> list[tuple[str, bool]]:
    """The transforms that change its PTX, each with whether it changes the machine code."""
    before = corpus.assemble(str(case.module))
    return [
        (name, corpus.assemble(str(transforms.apply(case.module, [name], EVERYTHING)[0])) != before)
        for name in transforms.applicable(case.module, case.entry, EVERYTHING)
    ]


@functools.cache
def _cases() -> list[corpus.Case]:
    return [*corpus.nvcc_cases(), *corpus.triton_cases()]


def _objection(seed: int) -> str | None:
    return objection(draw(_cases(), seed))


def _effects(index: int) -> list[tuple[str, bool]]:
    return effects(_cases()[index])


@benchmark
def main(pairs: int = 2000) -> None:
    try:
        cases = _cases()
    except ImportError:
        raise SystemExit("this needs Triton: pip install triton==3.9.0") from None
    wrong = [case.name for case in cases if not case.agrees(case.emulate())]
    print(f"{len(cases)} kernels, {len(corpus.nvcc_cases())} from nvcc; disagreeing with NumPy: {wrong or 'none'}")
    with concurrent.futures.ProcessPoolExecutor() as pool:
        objections = list(filter(None, pool.map(_objection, range(pairs), chunksize=20)))
        found = [effect for effects in pool.map(_effects, range(len(cases))) for effect in effects]
    print(*objections[:20], f"{pairs} pairs", "transform    kernels whose PTX changes    whose SASS changes", sep="\n")
    in_ptx = collections.Counter(name for name, _ in found)
    in_sass = collections.Counter(name for name, changes_sass in found if changes_sass)
    for name in TRANSFORMS:
        print(f"{name:<13}{in_ptx[name]:>12}{in_sass[name]:>26}")
    targets.at_most("kernels on which the emulator disagrees with NumPy", len(wrong), 0)
    targets.at_most("pairs that ptxas refuses or whose output changes", len(objections), 0)
    targets.at_least("kernels changed by the transform that changes fewest", min(in_ptx[n] for n in TRANSFORMS), 5)
