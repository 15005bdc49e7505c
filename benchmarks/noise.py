"""Simulated: 100 equal configs and one that is 5% faster, each timed run with 5% Gaussian noise.

The peer is the usual rule, the least mean, given the same 3,000 runs spread evenly.
"""

import argparse
import random
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.report import Targets
from benchmarks.simulation import SimulatedBench, simulate, write_spec
from farm.records.candidate import Config

CONFIGS, RUNS, NOISE, GAIN = 101, 3000, 0.05, 0.05


@dataclass(frozen=True)
class Verdict:
    found: bool
    error: float  # of the reported time, relative to the chosen config's true time
    runs: int


def contest(seed: int) -> tuple[Verdict, Verdict]:
    """The farm's verdict and the peer's."""
    generator = random.Random(seed)
    true_ms = [1.0] * CONFIGS
    true_ms[fast := generator.randrange(1, CONFIGS)] = 1 - GAIN

    def clock(config: Config) -> float:
        return true_ms[int(config["X"])] * generator.gauss(1, NOISE)

    def verdict(chosen: int, reported_ms: float, runs: int) -> Verdict:
        return Verdict(chosen == fast, reported_ms / true_ms[chosen] - 1, runs)

    with tempfile.TemporaryDirectory() as folder:
        spec, bench = write_spec(Path(folder), {"X": range(CONFIGS)}), SimulatedBench(clock)
        result = simulate(spec, bench, CONFIGS, seed, Path(folder, "farm.db"))
    means = [statistics.fmean(clock({"X": x}) for _ in range(RUNS // CONFIGS)) for x in range(CONFIGS)]
    return (
        verdict(result.config["X"], result.time_ms, bench.timed_runs),
        verdict(means.index(min(means)), min(means), RUNS // CONFIGS * CONFIGS),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = parser.parse_args().seeds
    ours, peers = zip(*map(contest, range(seeds)), strict=True)
    for name, verdicts in (("kernelfarm", ours), ("least mean", peers)):
        errors = [verdict.error for verdict in verdicts]
        print(
            f"{name}: finds the faster config in {sum(verdict.found for verdict in verdicts)} of {seeds} seeds; "
            f"reported time off by {statistics.fmean(errors):+.2%} on average and {max(map(abs, errors)):.2%} at most; "
            f"at most {max(verdict.runs for verdict in verdicts)} timed runs"
        )
    targets = Targets()
    targets.at_least("share of seeds won by the faster config", sum(each.found for each in ours) / seeds, 0.8)
    targets.at_most("largest error of the reported time, in %", 100 * max(abs(each.error) for each in ours), 1)
    targets.at_most("timed runs, in thousands", max(each.runs for each in ours) / 1000, RUNS / 1000)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
