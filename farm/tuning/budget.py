"""Budgets: which task of a device queue gets the next trial, and when a task's search ends."""

import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection

from farm.records.device import DeviceType
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.task import TuningTask
from farm.workers.executors.messages import Pool


class Budget(ABC):
    """Shares the time of one device type among its tasks."""

    opening_s = math.inf  # for timing a task's earlier winner again
    trial_limit_s = math.inf  # for one call of the next candidate
    is_drained = False  # whether even an attempt that is on a device must end now

    def __init__(self, client: ExecutorClient, device_type: DeviceType) -> None:
        self._client, self._device_type = client, device_type

    @property
    def _pool(self) -> Pool:
        return self._client.pools[self._device_type.key]

    @abstractmethod
    def admit(self, task: TuningTask, active: Collection[TuningTask], open_tasks: int, waiting: int) -> bool:
        """Whether it may start now. Of the open tasks, the `active` have candidates left. Others are `waiting`."""

    @abstractmethod
    def update(self, open_tasks: Collection[TuningTask], steps: Counter[TuningTask]) -> None:
        """Count the time since the last call, in which each task had so many `steps` running."""

    @abstractmethod
    def is_spent(self, task: TuningTask) -> bool:
        """Whether it gets no more trials."""

    def is_late(self, task: TuningTask) -> bool:
        """Whether its attempts that are under way should end too."""
        return self.is_spent(task)

    @abstractmethod
    def choose(self, searching: Collection[TuningTask]) -> TuningTask | None:
        """The task that gets the next trial."""

    def finish_s(self, task: TuningTask, unfinished: int, others_search: bool) -> float:
        """The time for confirming the task's winner."""
        return math.inf


class PerTaskBudget(Budget):
    """Gives each task the time of its own options. Tasks that share the devices share the clock too.

    One task searches for each device, and the next starts as one runs out, so later shapes learn from earlier ones.
    """

    def __init__(self, client: ExecutorClient, device_type: DeviceType) -> None:
        super().__init__(client, device_type)
        self._updated = time.monotonic()

    def update(self, open_tasks: Collection[TuningTask], steps: Counter[TuningTask]) -> None:
        then, self._updated, total = self._updated, time.monotonic(), steps.total()
        for task, its in steps.items() if self._client.devices(self._device_type.key) else ():
            task.progress.spent_s += (self._updated - then) * its / total

    def is_spent(self, task: TuningTask) -> bool:
        return task.progress.spent_s >= (task.options.time_s or math.inf)

    def choose(self, searching: Collection[TuningTask]) -> TuningTask | None:
        able = (task for task in searching if not self.is_spent(task))
        return min(able, key=lambda task: (task.statistics.in_flight, task.progress.spent_s), default=None)

    def admit(self, task: TuningTask, active: Collection[TuningTask], open_tasks: int, waiting: int) -> bool:
        return sum(not self.is_spent(each) for each in active) < max(self._pool.devices, 1)
