"""A simulated contest under noise between the tuner and the usual rule, the least mean, given as many runs."""

import random
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from farm.records.candidate import Config
from tests.support.simulation import SimulatedNode, simulate, write_spec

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
        spec, node = write_spec(Path(folder), {"X": range(CONFIGS)}), SimulatedNode(clock)
        result = simulate(spec, node, CONFIGS, seed, Path(folder, "farm.db"))
    means = [statistics.fmean(clock({"X": x}) for _ in range(RUNS // CONFIGS)) for x in range(CONFIGS)]
    return (
        verdict(result.config["X"], result.time_ms, node.timed_runs),
        verdict(means.index(min(means)), min(means), RUNS // CONFIGS * CONFIGS),
    )
