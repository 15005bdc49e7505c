"""Seeded pairs of a kernel and a transform sequence: ptxas must take each, and its output must not change by a bit.

A pair is run under just what its transforms were allowed to assume. Without --no-alias the output may also be an
input, and without --aligned every pointer is 4 bytes off.
"""

import random
from dataclasses import dataclass

from ptxopt import transforms
from ptxopt.actions import MAX_STEPS, allowed_after
from ptxopt.analysis.assumptions import Assumptions
from ptxopt.emulator.errors import KernelFaultError
from ptxopt.parser import parse
from tests import corpus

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
