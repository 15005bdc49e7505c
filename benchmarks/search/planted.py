"""A synthetic objective whose best config and best transforms depend on each other. No kernel is run."""

import math
import random
import statistics

from benchmarks.report import benchmark, targets
from farm.records.candidate import Candidate, Observation
from farm.search.expression import Expression
from farm.search.sequences import ActionMask
from farm.search.space import Space
from farm.search.study import Study

OFFERED = ("vec_ld", "vec_st", "cache_cs", "cache_cg", "maxnreg_64", "maxnreg_128")
_SEEDS = 20


class Planted:
    """The planted transforms pay only near the planted config. Further off they cost, and a decoy pays."""

    def __init__(self, seed: int) -> None:
        generator = random.Random(f"planted {seed}")
        values = {"TILE": [8, 16, 24, 32, 48, 64], "UNROLL": [1, 2, 3, 4], "ORDER": ["rows", "columns"]}
        self.space = Space(values, [Expression("TILE * UNROLL <= 192")])  # type: ignore[arg-type]
        config = Candidate.of(self.space.sample(generator))
        hint, budget = generator.choice(OFFERED[2:4]), generator.choice(OFFERED[4:])
        self.best = ActionMask(config, OFFERED).candidate([*generator.sample(OFFERED[:2], 2), hint, budget])
        self._decoy = next(name for name in OFFERED[2:4] if name != hint)

    def time_ms(self, candidate: Candidate) -> float:
        config, parameters, sequence = candidate.config, self.space.parameters, candidate.transforms
        distance = sum(parameters[name].distance(value, config[name]) for name, value in self.best.values)
        nearness = 1 - distance / 2.5
        gain = sum(0.1 * max(nearness, -0.5) for name in sequence if name in self.best.transforms)
        gain += 0.1 * (sequence[:2] == self.best.transforms[:2] and nearness > 0)
        gain += 0.15 * (self._decoy in sequence and nearness < 0)
        return math.exp(0.08 * distance - gain)

    def trials_to_find(self, strategy: str, seed: int) -> int:
        study, trials = Study(self.space, strategy, seed, joint=True), 0
        while wish := study.ask():
            if candidate := study.settle(wish, OFFERED):
                trials += 1
                if candidate == self.best:
                    return trials
                study.tell(Observation(candidate, self.time_ms(candidate)))
        raise AssertionError("the search ran out without trying the planted candidate")


@benchmark
def main() -> None:
    objectives, means = [Planted(seed) for seed in range(_SEEDS)], {}
    every = [candidate for config in objectives[0].space for candidate in ActionMask(Candidate.of(config), OFFERED)]
    assert all(min(every, key=objective.time_ms) == objective.best for objective in objectives)
    print(f"synthetic: {len(every):,} candidates, {_SEEDS} plantings")
    for strategy in ("random", "rl", "auto"):
        counts = [objective.trials_to_find(strategy, seed) for seed, objective in enumerate(objectives)]
        means[strategy] = statistics.fmean(counts)
        print(f"{strategy}: found after {means[strategy]:.0f} trials on average, {max(counts)} at worst")
    # Our random strategy prefers short sequences, and the planted one is long. Uniform draws need half the space.
    targets.at_most("rl over random", means["rl"] / min(means["random"], (len(every) + 1) / 2), 0.5)
