"""Compares seeded random pairs of an operator and a schedule with the evaluator."""

import collections
import multiprocessing
import traceback

from benchmarks.report import benchmark, targets
from tests.fuzz.cases import ATTENTION, SCANS, Case, case_of, sized_case_of
from tests.fuzz.loading import LOADED


def _outcome(job: tuple[str, int, bool]) -> tuple[set[str], str | None]:
    """The kinds of step that it used, and its fault."""
    try:
        (case := (sized_case_of if job[2] else case_of)(*job[:2])).check()
    except Exception:
        return set(), f"{job[0]} {job[1]}: {traceback.format_exc(limit=-2)[-900:]}"
    return {step.action for step in case.schedule} if isinstance(case, Case) else {"(INT6)"}, None


def agreements(jobs: list[tuple[str, int, bool]], processes: int | None) -> collections.Counter[str]:
    """How many of each target's seeds agree. It prints the faults of the others."""
    used: collections.Counter[str] = collections.Counter()
    agreed: collections.Counter[str] = collections.Counter()
    with multiprocessing.Pool(processes, maxtasksperchild=200) as pool:
        for (target, *_), (steps, fault) in zip(jobs, pool.imap(_outcome, jobs), strict=True):
            used.update(steps)
            agreed[target] += not fault
            if fault:
                print(fault, flush=True)
    print("cases with each step:", ", ".join(f"{step} {count}" for step, count in used.most_common()))
    return agreed


@benchmark
def main(
    c: int = 1400,
    cuda: int = 700,
    tensor: int = 500,
    opencl: int = 200,
    wasm: int = 200,
    metal: int = 200,
    scans: int = 100,
    attention: int = 20,
    first: int = 0,
    sized: bool = False,
    processes: int | None = None,
) -> None:
    """Each target's option counts its cases, and --tensor the configs for tensor cores. --first is the first seed.

    --scans and --attention count cases of those kinds, for each target. With --sized the operators have run-time sizes.
    """
    counts = {"tensor": tensor, "cuda": cuda, "c": c, "opencl": opencl, "wasm": wasm, "metal": metal}
    for prefix, count in ((SCANS, scans), (ATTENTION, attention)):
        counts |= {prefix + target: count for target in ("c", "cuda", *LOADED)}
    jobs = [(target, first + at, sized) for target, count in counts.items() for at in range(count)]
    agreed = agreements(jobs, processes)
    targets.at_least("pairs that agree", agreed["c"] + agreed["cuda"], 2000)
    targets.at_least("configs for tensor cores that agree", agreed["tensor"], 500)
    targets.at_least("pairs for opencl, wasm and metal that agree", sum(agreed[each] for each in LOADED), 600)
    targets.at_most("cases that do not", len(jobs) - agreed.total(), 0)
