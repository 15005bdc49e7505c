"""Runs a sweep on a cluster while faults are injected, and counts the trials that were lost, doubled or misjudged."""

import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tests.support.cluster import hosts
from tests.support.cluster.faults import Cluster, processes_of
from tests.support.project import Project
from tests.support.specs import write_toml

SHAPES = (11, 23, 34, 38)  # at each, the config of that number wins
_PLANTED = {5: "compile_error", 7: "crash", 9: "wrong_result"}
_TIMEOUT_S, _TRIALS_BETWEEN = 2.0, 3
# Longer than a candidate's deadline; and longer than the farm waits for a worker.
_BRIEF_S, LONG_S = 1.5 * _TIMEOUT_S, 40.0
_TRIALS = "SELECT t.uid, k.shape ->> 'N', t.config ->> 'X', t.purpose, t.status, t.time_ms FROM farm_trials t"
_TRIALS += " JOIN farm_tasks k ON k.id = t.task_id"


@dataclass(frozen=True)
class Outcome:
    status: int
    faults: Counter[str]
    trials: int
    missing: int  # candidates with no trial
    lost: int  # trials that were seen in the store, and are not there at the end
    doubled: int
    misjudged: int  # trials whose status is not the planted one
    processes: int
    winners: dict[int, int]


def prepare(cluster: Cluster, configs: int, **keys: object) -> None:
    home = cluster.head.path(hosts.HOME)
    shapes, params = [{"N": size} for size in SHAPES], {"X": range(configs)}
    Project(home).spec("chaos.c", name="chaos", shapes=shapes, params=params, measure={"timeout_s": _TIMEOUT_S})
    write_toml(home / "sweep.toml", specs=["spec.toml"], time="1h", trials=configs, **keys)


def run(cluster: Cluster, database: str, configs: int, plan: Sequence[tuple[str, float]], seed: int = 0) -> Outcome:
    """`plan` has each fault with its seconds. They are spread over the trials, and a long one overlaps the next."""
    cluster.begin(database)
    faults, done, seen = cluster.faults(random.Random(seed)), Counter[str](), set[str]()
    left, active = list(plan), list[tuple[float, float, Iterator[int]]]()
    hit_at = 0
    while active or (cluster.sweep and cluster.sweep.poll() is None):
        seen.update(rows := cluster.query(_TRIALS))
        is_due = len(rows) > (done.total() + 1) * 0.7 * configs * len(SHAPES) / (len(plan) + 1)
        # The farm takes a job that is killed three times in a row to bring that on itself, so each hits another.
        is_due &= len(rows) >= hit_at + _TRIALS_BETWEEN
        if left and is_due and all(seconds == LONG_S for _, seconds, _ in active) and len(active) < 2:
            kind, seconds = left[0]
            if next(fault := getattr(faults, kind)()):
                done[left.pop(0)[0]] += 1
                hit_at = len(rows)
                print(f"{len(rows):5} trials: {kind.replace('_', ' ')}, {seconds:.0f} s", file=sys.stderr)
            active.append((time.monotonic() + seconds, seconds, fault))
        for entry in [entry for entry in active if time.monotonic() > entry[0]]:
            active.remove(entry)
            next(entry[2], None)
            if not active:
                cluster.revive()
        time.sleep(0.1)
    assert cluster.sweep is not None
    cluster.sweep.communicate()
    final = cluster.query(_TRIALS)
    trials = [line.split("|") for line in final]
    searched = Counter((size, x) for _, size, x, purpose, _, _ in trials if purpose == "search")
    deadline = time.monotonic() + 10
    while (
        left_over := processes_of(cluster.hosts, "workers.", "FarmWorker", "bin/farm", "cc1")
    ) and time.monotonic() < deadline:
        time.sleep(0.2)
    for process in left_over:
        print(f"left over: {process}: {' '.join(process.cmdline())}", file=sys.stderr)
    best = json.loads(cluster.head.run("farm best --json || true", FARM_DB=cluster.url) or "[]")
    return Outcome(
        status=cluster.sweep.returncode,
        faults=done,
        trials=searched.total(),
        missing=configs * len(SHAPES) - len(searched),
        lost=len(seen - set(final)),
        doubled=searched.total() - len(searched),
        misjudged=sum(status != _PLANTED.get(int(x) % 41, "ok") for _, _, x, _, status, _ in trials),
        processes=len(left_over),
        winners={each["shape"]["N"]: each["config"]["X"] for each in best if each["confirmed"]},
    )


def brief(kinds: Sequence[str]) -> list[tuple[str, float]]:
    return [(kind, 0 if kind.startswith(("killed", "restarted", "scaled")) else _BRIEF_S) for kind in kinds]
