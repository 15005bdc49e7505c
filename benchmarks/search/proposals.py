"""What `auto` spends on a proposal when the store is large, beside what the compiler spends on the SGEMM."""

import dataclasses
import functools
import math
import os
import random
import time

from benchmarks import CONFIGS
from benchmarks.measuring import new_folder
from benchmarks.report import benchmark, targets
from farm.db.database import Database
from farm.db.location import Location
from farm.db.run_storage import RunStorage
from farm.records.candidate import Candidate, Observation
from farm.records.device import DeviceType
from farm.records.measurement import Measurement, Trial
from farm.search.space import Space
from farm.search.strategies import Knowledge
from farm.search.study import Study
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.targets.c import toolchain as c_toolchain
from farm.workers import host_cpu

_STORED, _TRIALS = 100_000, 200


def _made_up_time(space: Space, candidate: Candidate, generator: random.Random) -> float:
    """Smooth, so that the history counts and costs what real history would."""
    steps = (
        space.parameters[name].distance(value, space.parameters[name].values[-1]) for name, value in candidate.values
    )
    return math.exp(sum((step - 1) ** 2 for step in steps) / 20 + generator.gauss(0, 0.03))


def _measure(problem: Problem, model: DeviceType, tasks: int) -> tuple[float, float]:
    """Mean seconds for a proposal, reading and modelling the history included, and for a compilation."""
    space, task, generator = problem.space(model), problem.task(model), random.Random(0)
    with Database(Location.parse(new_folder() / "farm.db"), writable=True) as database:
        storage = RunStorage(database, task.kernel, "random", 0, {})
        for number in range(tasks):
            candidates = [Candidate.of(space.sample(generator)) for _ in range(_STORED // tasks)]
            trials = [
                Trial(each, "search", Measurement("ok", (_made_up_time(space, each, generator),)))
                for each in candidates
            ]
            storage.commit(storage.open_task(dataclasses.replace(task, shape={**task.shape, "M": 8 + number})), trials)
        history = functools.partial(storage.history, task.subject, storage.open_task(task), False)
        proposing, compiling = time.perf_counter(), []
        study = Study(space, "auto", 0, _TRIALS, knowledge=Knowledge(task.subject, history))
        for trial in range(_TRIALS):
            candidate = study.ask()
            assert candidate is not None
            study.tell(Observation(candidate, _made_up_time(space, candidate, generator)))
            if trial % 10 == 0:
                began = time.perf_counter()
                c_toolchain.build(problem.build_job(candidate, model), new_folder())
                compiling.append(time.perf_counter() - began)
        return (time.perf_counter() - proposing - sum(compiling)) / _TRIALS, sum(compiling) / len(compiling)


@benchmark
def main() -> None:
    kernel = load_kernel(CONFIGS / "sgemm.toml")
    problem, model = Problem(kernel, kernel.shapes(None)[0]), DeviceType(host_cpu.describe(), c_toolchain.identify())
    os.environ["FARM_CACHE"] = str(new_folder())
    for tasks in (8, 500):
        proposal_s, compile_s = _measure(problem, model, tasks)
        costs = f"a proposal {1000 * proposal_s:.0f} ms, gcc {1000 * compile_s:.0f} ms"
        print(f"{_STORED:,} trials in {tasks} tasks: {costs}")
        targets.at_most("a proposal over a compilation", proposal_s / compile_s, 1)
