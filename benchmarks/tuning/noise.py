"""Simulated: 100 equal configs and one that is 5% faster, each timed run with 5% Gaussian noise.

The peer is the usual rule, the least mean, given the same 3,000 runs spread evenly.
"""

import statistics

from benchmarks.report import benchmark, targets
from tests.support.noise import RUNS, contest


@benchmark
def main(seeds: int = 20) -> None:
    ours, peers = zip(*map(contest, range(seeds)), strict=True)
    for name, verdicts in (("kernelfarm", ours), ("least mean", peers)):
        errors = [verdict.error for verdict in verdicts]
        print(
            f"{name}: finds the faster config in {sum(verdict.found for verdict in verdicts)} of {seeds} seeds; "
            f"reported time off by {statistics.fmean(errors):+.2%} on average and {max(map(abs, errors)):.2%} at most; "
            f"at most {max(verdict.runs for verdict in verdicts)} timed runs"
        )
    targets.at_least("share of seeds won by the faster config", sum(each.found for each in ours) / seeds, 0.8)
    targets.at_most("largest error of the reported time, in %", 100 * max(abs(each.error) for each in ours), 1)
    targets.at_most("timed runs, in thousands", max(each.runs for each in ours) / 1000, RUNS / 1000)
