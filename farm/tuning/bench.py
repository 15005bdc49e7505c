"""Turns one task's candidates into trials, by way of the workers."""

import asyncio
import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import cast

from farm.spec.problem import Problem
from farm.tuning.remote import Remote
from farm.tuning.workloads import Workloads
from records.candidate import Candidate, assignments
from records.device import Model
from records.errors import FarmError
from records.job import Build, BuildJob, MeasureJob, Plan
from records.measurement import Measurement

_KEPT_BUILDS = 256


class Bench:
    def __init__(self, remote: Remote, problem: Problem, model: Model, workloads: Workloads) -> None:
        self._remote, self._problem, self._model, self._workloads = remote, problem, model, workloads
        self._baseline: Build | None = None
        self._conditions: dict[str, str] = {}
        self._plain: dict[Candidate, Build | Measurement] = {}  # recent builds without transforms, the latest last
        self._compiling = weakref.WeakValueDictionary[Candidate, asyncio.Lock]()
        self.core_s = self.device_s = 0.0  # for which its jobs have held a core, and a device
        self.quickest_s = math.inf  # that checking and timing a build has taken

    @property
    def devices(self) -> int:
        return self._remote.pools[self._model.key].devices

    @property
    def width(self) -> int:
        return self._remote.pools[self._model.key].width

    def judge_by(self, default: Candidate, build: Build) -> None:
        """Take the default's output as the reference."""
        self._baseline, self._conditions = build, {"reference_config": assignments(default.config)}

    async def build(self, candidate: Candidate) -> Build | Measurement:
        """A config is compiled once for all of its transform sequences."""
        if not self._problem.kernel.searches_transforms:
            return await self._build(candidate, None)
        plain = candidate.plain
        async with self._compiling.setdefault(plain, asyncio.Lock()):
            base = self._plain.pop(plain) if plain in self._plain else await self._build(plain, None)
            self._plain[plain] = base
        if len(self._plain) > _KEPT_BUILDS:
            del self._plain[next(iter(self._plain))]
        return await self._build(candidate, base) if candidate.transforms and isinstance(base, Build) else base

    async def _build(self, candidate: Candidate, base: Build | None) -> Build | Measurement:
        try:
            job = self._problem.build_job(candidate, self._model)
        except FarmError as error:
            return Measurement("launch_error", error=str(error))
        return await self.run(dataclasses.replace(job, base=base))

    async def run(self, job: BuildJob) -> Build | Measurement:
        done = await self._remote.run(self._model.key, job)
        self.core_s += done.seconds
        return cast(Build | Measurement, done.result)

    async def measure(self, builds: Sequence[Build], plan: Plan, limit_s: float = math.inf) -> list[Measurement]:
        async with self._workloads.use(self._problem) as workload:
            if limit_s < workload.method.timeout_s:
                workload = dataclasses.replace(workload, method=dataclasses.replace(workload.method, timeout_s=limit_s))
            done = await self._remote.run(self._model.key, MeasureJob(workload, tuple(builds), plan, self._baseline))
        self.device_s += done.seconds
        self.quickest_s = min(self.quickest_s, done.seconds / len(builds))
        return [
            dataclasses.replace(measurement, conditions={**measurement.conditions, **self._conditions})
            for measurement in cast(list[Measurement], done.result)
        ]
