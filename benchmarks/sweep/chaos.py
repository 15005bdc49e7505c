"""A sweep on three Ray nodes and Postgres while things keep failing, beside a calm one. It needs root."""

import random
import sys
import time

from benchmarks.report import benchmark, targets
from tests.support.cluster import hosts
from tests.support.cluster.chaos import LONG_S, SHAPES, brief, prepare, run
from tests.support.cluster.faults import KINDS, Cluster

_CONFIGS = 750


@benchmark
def main(seed: int = 0) -> None:
    if reason := hosts.lacking("psql"):
        raise SystemExit(reason)
    plan = brief(KINDS) * 4 + [
        (kind, LONG_S) for kind in ("frozen_worker", "frozen_node", "cut_link", "full_disk_of_a_node")
    ]
    random.Random(seed).shuffle(plan)
    with Cluster() as cluster:
        prepare(cluster, _CONFIGS)
        outcomes = []
        for database, its_plan in (("chaos", plan), ("calm", [])):
            began = time.monotonic()
            outcomes.append(run(cluster, database, _CONFIGS, its_plan, seed))
            print(f"{database}, {time.monotonic() - began:.0f} s: {outcomes[-1]}")
        print(cluster.log(), file=sys.stderr)
    chaos, calm = outcomes
    targets.at_least("trials", chaos.trials, 2000)
    targets.at_least("faults", chaos.faults.total(), 50)
    for name in ("status", "missing", "lost", "doubled", "misjudged", "processes"):
        targets.at_most(name, getattr(chaos, name), 0)
    targets.at_least("winners as in the calm run", len(chaos.winners.items() & calm.winners.items()), len(SHAPES))
