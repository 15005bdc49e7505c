"""One range on one device type: the problems at its shapes, and the workers that run them."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from farm.records.candidate import assignments
from farm.records.decision_tree import Sizes
from farm.records.device import DeviceType
from farm.records.errors import FarmError
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem, checked_problems
from farm.spec.ranges import ShapeRange
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.progress import Progress
from farm.tuning.workloads import Workloads

T = TypeVar("T")


async def together(steps: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """As `asyncio.gather`, but after an error in one, none of the others goes on."""
    tasks = list(map(asyncio.create_task, steps))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Site:
    """Where a range is tuned. `known` are problems of it that exist already, and may have their data."""

    def __init__(
        self,
        known: Sequence[Problem],
        client: ExecutorClient,
        workloads: Workloads,
        device_type: DeviceType,
        progress: Progress,
        is_local: bool,
    ) -> None:
        self.client, self.workloads, self.device_type, self.progress = client, workloads, device_type, progress
        self.kernel: Kernel = known[0].kernel
        self.shapes: ShapeRange = self.kernel.range_at(known[0].shape)
        self._problems: dict[str, Problem | None] = {assignments(self.shapes.sizes(its.shape)): its for its in known}
        self._is_local, self._has_skipped = is_local, False

    def __str__(self) -> str:
        return f"{self.kernel.spec.name} {self.shapes} on {self.device_type.device.name}"

    @property
    def devices(self) -> int:
        return self.client.pools[self.device_type.key].devices

    def warn(self, text: str) -> None:
        self.progress.warn(f"{self}: {text}")

    def define(self, wanted: Sequence[Sizes]) -> None:
        """Ahead of `problem`, since a user's operator is defined in a process of its own."""
        if self.kernel.generator:
            with self.kernel.blamed():
                self.kernel.generator.define(list(map(self.shapes.shape, wanted)))

    def problem(self, sizes: Sizes) -> Problem | None:
        """None for a shape that there is no room for, or at which the device can launch no config."""
        if (key := assignments(sizes)) not in self._problems:
            try:
                (problem,) = checked_problems(self.kernel, [self.shapes.shape(sizes)], self._is_local)
                problem.space(self.device_type)
                self._problems[key] = problem
            except FarmError as error:
                self._problems[key] = None
                if not self._has_skipped:
                    self.warn(f"nothing can be measured or checked at {key}, or at any like it: {error}")
                self._has_skipped = True
        return self._problems[key]
