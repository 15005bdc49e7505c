"""Sweeps on spot nodes that Ray's autoscaler starts and ends, with Postgres, while things fail. It needs root."""

import random
import sys
import time
from collections import Counter

from benchmarks.report import benchmark, targets
from tests.support.cluster import hosts
from tests.support.cluster.chaos import SHAPES, Outcome, brief, prepare, run
from tests.support.cluster.spot import NODES, SpotCluster

# Of each thousand faults. Scaling to zero and back takes half a minute, and a new sandbox a millisecond.
_MIX = {
    "scaled_to_zero": 10,
    "preempted_node": 20,
    "killed_node": 20,
    "killed_coordinator": 5,
    "restarted_database": 10,
    "killed_worker": 120,
    "frozen_worker": 10,
    "frozen_sandbox": 15,
    "killed_sandbox": 790,
}


@benchmark
def main(faults: int = 1000, configs: int = 750, seed: int = 0) -> None:
    """Sweeps of --configs candidates at four shapes follow each other until all the faults have happened."""
    if reason := hosts.lacking("psql"):
        raise SystemExit(reason)
    if configs <= max(SHAPES):
        raise SystemExit(f"--configs must be over {max(SHAPES)}, to include each shape's planted winner")
    left = Counter({kind: -(-share * faults // 1000) for kind, share in _MIX.items()})
    generator, outcomes = random.Random(seed), list[Outcome]()
    with SpotCluster() as cluster:
        prepare(cluster, configs, devices=NODES)
        while left:
            number = len(outcomes)
            began, kinds = time.monotonic(), generator.sample(list(left.elements()), left.total())
            outcomes.append(outcome := run(cluster, f"spot{number}", configs, brief(kinds), seed + number))
            print(f"sweep {number + 1}, {time.monotonic() - began:.0f} s: {outcome}", flush=True)
            left -= outcome.faults
            if outcome.status or not outcome.faults:
                print(cluster.log(), file=sys.stderr)
                break
    happened = sum((each.faults for each in outcomes), Counter[str]())
    print(f"{sum(each.trials for each in outcomes)} trials; {dict(happened)}")
    targets.at_least("faults", happened.total(), 1000)
    for name in ("status", "missing", "lost", "doubled", "misjudged", "processes"):
        targets.at_most(name, sum(abs(getattr(each, name)) for each in outcomes), 0)
    targets.at_most("wrong winners", sum(each.winners.get(size) != size for each in outcomes for size in SHAPES), 0)
