"""A sweep's allocation beside an even split, on uneven tasks made from recorded spaces. The clock is simulated."""

import concurrent.futures
import dataclasses
import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.report import benchmark, targets
from benchmarks.search.runs import table_at, table_paths
from farm.search.allocation import TaskStatistics
from farm.search.replay import Replay

_SEARCHES, _TRIALS = 8, 400  # of each table
_TASKS, _NIGHTS = 8, 400
BUDGETS = (25, 50, 100)  # trials for each task, were all to cost the same


@dataclass(frozen=True)
class Search:
    """What `auto` finds, in order. It does not depend on when a task gets its trials, so it is worked out once."""

    times_ms: list[float | None]
    optimum_ms: float


def search(path: Path, seed: int) -> Search:
    """Every other one is of a part of the table, with a few parameters fixed."""
    table, generator = table_at(path), random.Random(f"{path.name} {seed}")
    config = generator.choice([row for row in table.rows if row.time_ms]).candidate.config
    fixed = {name: config[name] for name in generator.sample(table.parameters, 3 * (seed % 2))}
    part = dataclasses.replace(table, rows=tuple(r for r in table.rows if fixed.items() <= r.candidate.config.items()))
    return Search([part.rows[row].time_ms for row in Replay(part).run("auto", _TRIALS, seed)], part.optimum_ms or 0)


def night(searches: Sequence[Search], seed: int, budget: int, is_even: bool) -> float:
    """The tasks' mean regret. An even split passes on the time of a task that runs out of candidates."""
    generator = random.Random(seed)
    tasks = generator.sample(searches, _TASKS)
    # Trials cost from 0.3 to 3 s, and half of the tasks have trials from earlier nights.
    costs_s = [0.3 * 10 ** generator.random() for _ in tasks]
    known = [TaskStatistics() for _ in tasks]
    time_s = budget * _TASKS / statistics.fmean(1 / cost for cost in costs_s)
    for task, its in zip(tasks, known, strict=True):
        for time_ms in task.times_ms[: generator.choice([0, 0, 30, 120])]:
            its.learn(time_ms)
    while sum(each.spent_s for each in known) < time_s:
        if not (open_ones := [at for at, task in enumerate(tasks) if known[at].trials < len(task.times_ms)]):
            break
        at = max(
            open_ones, key=lambda at: (True, -known[at].spent_s) if is_even else known[at].priority(time_s / _TASKS)
        )
        known[at].learn(tasks[at].times_ms[known[at].trials])
        known[at].spent_s += costs_s[at]
        known[at].ended += 1
    found = (
        min(filter(None, task.times_ms[: its.trials]), default=math.inf) for task, its in zip(tasks, known, strict=True)
    )
    return statistics.fmean(1 - task.optimum_ms / time_ms for task, time_ms in zip(tasks, found, strict=True))


@benchmark
def main(spaces: Path) -> None:
    """SPACES is a folder of KERNEL/GPU.csv.gz."""
    with concurrent.futures.ProcessPoolExecutor() as pool:
        jobs = [pool.submit(search, path, seed) for path in table_paths(spaces) for seed in range(_SEARCHES)]
        searches = [job.result() for job in jobs]
    for budget in BUDGETS:
        even, ours = ([night(searches, seed, budget, is_even) for seed in range(_NIGHTS)] for is_even in (True, False))
        wins, losses = (sum(map(compare, ours, even)) for compare in (float.__lt__, float.__gt__))
        means = f"even {statistics.fmean(even):.4f}, allocated {statistics.fmean(ours):.4f}"
        print(f"{budget} trials a task: regret {means}; better on {wins} of {_NIGHTS} nights, worse on {losses}")
        targets.at_most("allocated over even", statistics.fmean(ours) / statistics.fmean(even), 1)
