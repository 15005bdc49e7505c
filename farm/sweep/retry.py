"""Retries a job after a temporary fault, such as a full disk, until the sweep's deadline."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, TypeVar

from farm.records.digest import FileDigests
from farm.records.errors import PassingError
from farm.records.job import Build, BuildJob, SamplingPlan
from farm.records.measurement import Measurement
from farm.tuning.executor_client import LostJobError
from farm.tuning.measurer import Measurer

T = TypeVar("T")

_PAUSES_S = (1, 2, 4, 8, 15, 30, 60, 120, 300)  # before a job that the workers keep losing is sent again
_LEAST_LIMIT_S, _LEAST_LIMIT = 0.5, 10  # the second in multiples of the leader's time


class NoTimeError(Exception):
    """A candidate was cut off before its own deadline, so nothing is known of it."""


async def _retry(job: Callable[[], Awaitable[T]]) -> T:
    for pause_s in _PAUSES_S:
        try:
            return await job()
        except (LostJobError, PassingError):
            await asyncio.sleep(pause_s)
    return await job()


class RetryingMeasurer(Measurer):
    """A measurer that retries, and cuts a new candidate short when the sweep's time is nearly up."""

    limit_s = math.inf  # for one call of a new candidate, if that is less than the spec allows

    async def run(self, job: BuildJob) -> Build | Measurement:
        return await _retry(lambda: Measurer.run(self, job))

    async def digests(self, paths: Collection[str]) -> FileDigests:
        return await _retry(lambda: Measurer.digests(self, paths))

    async def opened(self) -> FileDigests:
        return await _retry(lambda: Measurer.opened(self))

    async def verify(self, *arguments: Any, **options: Any) -> dict[str, Measurement]:
        return await _retry(lambda: Measurer.verify(self, *arguments, **options))

    async def measure(
        self, builds: Sequence[Build], plan: SamplingPlan, limit_s: float = math.inf
    ) -> list[Measurement]:
        if plan.best_ms is not None:
            limit_s = max(self.limit_s, _LEAST_LIMIT_S, _LEAST_LIMIT * plan.best_ms / 1000)
        measurements = await _retry(lambda: Measurer.measure(self, builds, plan, limit_s))
        if measurements[0].status == "timeout" and limit_s < self.problem.kernel.method.timeout_s:
            raise NoTimeError
        return measurements
