"""Counts the planted mistakes that win, and names the data set that finds out each of the others."""

from benchmarks.report import benchmark, targets
from tests.mutants.mutations import MUTATIONS
from tests.mutants.tuning import verdict


@benchmark
def main() -> None:
    verdicts = []
    for mutation in MUTATIONS:
        verdicts.append(verdict(mutation))
        print(f"{verdicts[-1]:<15} {mutation}", flush=True)
    print(
        f"the search's one data set finds {verdicts.count('search')} of {len(verdicts)}; {verdicts.count('wins')} win"
    )
    targets.at_least("mistakes", len(verdicts), 40)
    targets.at_least("share that never wins", 1 - verdicts.count("wins") / len(verdicts), 0.95)
