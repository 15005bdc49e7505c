"""Turns one task's candidates into trials, by way of the workers."""

import dataclasses
from collections.abc import Sequence

from farm.spec.problem import Problem
from farm.tuning.remote import Remote
from records.candidate import Candidate, assignments
from records.device import Model
from records.errors import FarmError
from records.job import Build, MeasureJob, Plan
from records.kernel import Workload
from records.measurement import Measurement


class Bench:
    def __init__(self, remote: Remote, problem: Problem, model: Model, workload: Workload) -> None:
        self._remote, self._problem, self._model, self._workload = remote, problem, model, workload
        self._baseline: Build | None = None
        self._conditions: dict[str, str] = {}

    @property
    def devices(self) -> int:
        return self._remote.pools[self._model.key].devices

    @property
    def width(self) -> int:
        """How many candidates to keep in flight: enough to keep the devices busy, and no more, since a
        strategy learns nothing from a candidate that is still waiting."""
        pool = self._remote.pools[self._model.key]
        return min(pool.build_slots, 8 * pool.devices) + pool.devices + 1

    def judge_by(self, default: Candidate, build: Build) -> None:
        """Take the default's output as the reference."""
        self._baseline, self._conditions = build, {"reference_config": assignments(default.config)}

    async def build(self, candidate: Candidate) -> Build | Measurement:
        try:
            job = self._problem.build_job(candidate, self._model)
        except FarmError as error:
            return Measurement("launch_error", error=str(error))
        return await self._remote.build(self._model.key, job)

    async def measure(self, builds: Sequence[Build], plan: Plan) -> list[Measurement]:
        job = MeasureJob(self._workload, tuple(builds), plan, self._baseline)
        return [
            dataclasses.replace(measurement, conditions={**measurement.conditions, **self._conditions})
            for measurement in await self._remote.measure(self._model.key, job)
        ]
