"""Compares seeded random pairs of an operator and a schedule with the evaluator."""

import argparse
import collections
import multiprocessing
import traceback

from benchmarks.report import Targets, print_machine
from tests.fuzz.cases import Case, case_of
from tests.fuzz.loading import LOADED


def _outcome(job: tuple[str, int]) -> tuple[set[str], str | None]:
    """The kinds of step that it used, and its fault."""
    try:
        (case := case_of(*job)).check()
    except Exception:
        return set(), f"{job[0]} {job[1]}: {traceback.format_exc(limit=-2)[-900:]}"
    return {step.action for step in case.schedule} if isinstance(case, Case) else {"(INT6)"}, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--c", type=int, default=1400, help="cases")
    parser.add_argument("--cuda", type=int, default=700)
    parser.add_argument("--tensor", type=int, default=500, help="configs for tensor cores")
    for target in LOADED:
        parser.add_argument(f"--{target}", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    print_machine()
    jobs = [
        (target, options.first + at)
        for target in ("tensor", "cuda", "c", *LOADED)
        for at in range(getattr(options, target))
    ]
    used: collections.Counter[str] = collections.Counter()
    agreed: collections.Counter[str] = collections.Counter()
    with multiprocessing.Pool(options.processes, maxtasksperchild=200) as pool:
        for (target, _), (steps, fault) in zip(jobs, pool.imap(_outcome, jobs), strict=True):
            used.update(steps)
            agreed[target] += not fault
            if fault:
                print(fault, flush=True)
    print("cases with each step:", ", ".join(f"{step} {count}" for step, count in used.most_common()))
    targets = Targets()
    targets.at_least("pairs that agree", agreed["c"] + agreed["cuda"], 2000)
    targets.at_least("configs for tensor cores that agree", agreed["tensor"], 500)
    targets.at_least("pairs for opencl, wasm and metal that agree", sum(agreed[each] for each in LOADED), 600)
    targets.at_most("cases that do not", len(jobs) - agreed.total(), 0)
    raise SystemExit(bool(targets.missed))


if __name__ == "__main__":
    main()
