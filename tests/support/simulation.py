"""The real tuner, sampling rules and store, with a formula in place of the workers."""

import asyncio
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, cast

import farm
from farm.db.database import Database
from farm.db.location import Location
from farm.db.run_storage import RunStorage
from farm.records.candidate import Candidate, Config, assignments
from farm.records.device import DeviceType
from farm.records.job import Build, Plan
from farm.records.measurement import Measurement
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.targets.c.runner import CpuRunner
from farm.text.options import Request
from farm.tuning.measurer import Measurer
from farm.tuning.progress import Progress, TaskProgress
from farm.tuning.tuner import Tuner
from farm.workers import host_cpu, sampling


def write_spec(folder: Path, params: Mapping[str, Sequence[int]], constraints: Sequence[str] = ()) -> Path:
    """A spec of a trivial kernel whose code depends on every parameter."""
    terms = " + ".join(f"{name} * {3 + 2 * index}.0f" for index, name in enumerate(params))
    (folder / "trivial.c").write_text(f"volatile float sink;\nvoid f(float *y) {{ sink = {terms}; *y = 1; }}\n")
    lines = ['name = "trivial"', 'target = "c"', 'source = "trivial.c"', 'entry = "f"']
    lines += [f"constraints = {list(constraints)}", "[params]", *(f"{k} = {list(v)}" for k, v in params.items())]
    lines += ["[[args]]", 'name = "y"', 'dtype = "float32"', "shape = [1]", 'role = "out"']
    (folder / "trivial.toml").write_text("\n".join(lines))
    return folder / "trivial.toml"


class SimulatedBench:
    """`clock(config)` is the milliseconds of one timed run."""

    devices, width = 1, 4
    data_sets = ()  # a formula has no data
    reads: ClassVar[dict[str, str]] = {}
    device_s = core_s = checking_s = 0.0

    def __init__(self, clock: Callable[[Config], float]) -> None:
        self._clock = clock
        self._configs: dict[str, Config] = {}
        self._conditions: dict[str, str] = {}
        self.timed_runs = 0

    def judge_by(self, default: Candidate, build: Build) -> None:
        self._conditions = {"reference_config": assignments(default.config)}

    async def make_data_sets(self) -> None:
        """There are none."""

    async def build(self, candidate: Candidate) -> Build:
        self._configs[code := assignments(candidate.config)] = candidate.config
        return Build("c", {"kernel.so": bytes(16_000)}, "", (), (), code)

    async def measure(self, builds: Sequence[Build], plan: Plan) -> list[Measurement]:
        await asyncio.sleep(0)
        timers = [functools.partial(self._time, self._configs[build.code]) for build in builds]
        results = sampling.take_samples(timers, plan, CpuRunner.MIN_SAMPLE_MS)
        return [Measurement("ok", tuple(samples), conditions=self._conditions) for _, samples in results]

    def _time(self, config: Config, calls: int) -> float:
        self.timed_runs += calls
        return sum(self._clock(config) for _ in range(calls)) / calls


def simulate(spec: Path, bench: SimulatedBench, trials: int, seed: int, db: Path) -> farm.Result:
    request = Request.of(spec, None, trials, None, "auto", seed, None, None, db)
    problem, model = Problem(load_kernel(spec), {}), DeviceType(host_cpu.describe(), "simulated")

    async def run() -> None:
        with Database(Location.parse(db), writable=True) as database:
            journal = RunStorage(database, "trivial", request.strategy, seed, {})
            progress = TaskProgress(Progress(shown=False), request, str(problem), model.device)
            task, space = problem.task(model), problem.space(model)
            await Tuner(request, problem, task, space, cast(Measurer, bench), journal, progress).run()

    asyncio.run(run())
    return farm.best(db=db)[0]
