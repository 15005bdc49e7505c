"""Seeded pairs of a kernel and a transform sequence: ptxas must take each, and its output must not change by a bit.

A pair is run under just what its transforms were allowed to assume. Without --no-alias the output may also be an
input, and without --aligned every pointer is 4 bytes off.
"""

import argparse
import collections
import concurrent.futures
import functools
import random
import sys
from dataclasses import dataclass

from benchmarks import corpus
from benchmarks.report import Targets
from ptxopt import transforms
from ptxopt.actions import MAX_STEPS, TRANSFORMS, allowed_after
from ptxopt.analysis.assumptions import Assumptions
from ptxopt.emulator.errors import KernelFaultError
from ptxopt.parser import parse

EVERYTHING = Assumptions(aligned=16, no_alias=True, threads=corpus.answers.BLOCK)


@dataclass(frozen=True)
class Pair:
    case: corpus.Case
    sequence: tuple[str, ...]
    assumptions: Assumptions


def draw(cases: list[corpus.Case], seed: int) -> Pair:
    generator, sequence = random.Random(seed), list[str]()
    for _ in range(generator.randint(1, MAX_STEPS)):
        options = allowed_after(sequence)
        # The transforms that move accesses have the most to get wrong.
        weights = [6 if name.startswith(("vec", "split")) else 2 if "reorder" in name else 1 for name in options]
        sequence.append(generator.choices(options, weights)[0])
    assumptions = Assumptions(generator.choice([1, 16, 16, 16]), generator.random() < 0.6, threads=EVERYTHING.threads)
    return Pair(cases[seed % len(cases)], tuple(sequence), assumptions)


_untransformed: dict[tuple[str, bool, int], tuple[int, bytes]] = {}


def _before(case: corpus.Case, aliased: bool, skew: int) -> tuple[int, bytes]:
    """The skew that the kernel itself can run with, and its output."""
    if (key := (case.name, aliased, skew)) not in _untransformed:
        try:
            _untransformed[key] = skew, case.emulate(None, aliased, skew).tobytes()
        except KernelFaultError:
            if not skew:
                raise
            _untransformed[key] = _before(case, aliased, 0)  # it has vector accesses of its own
    return _untransformed[key]


def objection(pair: Pair) -> str | None:
    case, assumptions = pair.case, pair.assumptions
    text = str(transforms.apply(case.module, pair.sequence, assumptions)[0])
    aliased = not assumptions.no_alias and case.name in corpus.answers.IN_PLACE
    skew, before = _before(case, aliased, 4 if assumptions.aligned == 1 else 0)
    try:
        corpus.assemble(text)
        cause = None if case.emulate(parse(text), aliased, skew).tobytes() == before else "the output differs"
    except (ValueError, KernelFaultError) as error:
        cause = str(error)
    return cause and f"{case.name} {' '.join(pair.sequence)} {assumptions}: {cause}"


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=2000)
    count = parser.parse_args().pairs
    try:
        cases = _cases()
    except ImportError:
        raise SystemExit("this needs Triton: pip install triton==3.9.0") from None
    wrong = [case.name for case in cases if not case.agrees(case.emulate())]
    print(f"{len(cases)} kernels, {len(corpus.nvcc_cases())} from nvcc; disagreeing with NumPy: {wrong or 'none'}")
    with concurrent.futures.ProcessPoolExecutor() as pool:
        objections = list(filter(None, pool.map(_objection, range(count), chunksize=20)))
        found = [effect for effects in pool.map(_effects, range(len(cases))) for effect in effects]
    print(*objections[:20], f"{count} pairs", "transform    kernels whose PTX changes    whose SASS changes", sep="\n")
    in_ptx, in_sass = (
        collections.Counter(name for name, _ in found),
        collections.Counter(n for n, sass in found if sass),
    )
    for name in TRANSFORMS:
        print(f"{name:<13}{in_ptx[name]:>12}{in_sass[name]:>26}")
    targets = Targets()
    targets.at_most("kernels on which the emulator disagrees with NumPy", len(wrong), 0)
    targets.at_most("pairs that ptxas refuses or whose output changes", len(objections), 0)
    targets.at_least("kernels changed by the transform that changes fewest", min(in_ptx[n] for n in TRANSFORMS), 5)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
