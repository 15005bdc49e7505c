"""Splits a sweep's time among tasks: an equal share first, then more to the task with the largest expected gain."""

import time
from collections.abc import Collection, Sequence
from typing import cast

from farm.records.device import DeviceType
from farm.sweep.context import SweepContext
from farm.sweep.task import SweepTask
from farm.tuning.budget import Budget
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.task import TuningTask

_UPDATE_S = 0.25
_FINISH_SHARE, _MOST_FINISH_SHARE = 0.08, 0.5  # of the queue's time: as a rule, and if the tasks need more
_OPENING_SHARE = 0.1
_STICKINESS = 2.0  # a task whose data is at hand goes before one that promises up to this many times more


class SharedBudget(Budget):
    """One deadline for all tasks. The search stops early enough to confirm and compare every winner."""

    def __init__(
        self, context: SweepContext, client: ExecutorClient, device_type: DeviceType, tasks: Sequence[TuningTask]
    ) -> None:
        super().__init__(client, device_type, tasks)
        self._context, self._time_s, self._is_over = context, context.left_s, False
        self._search_left_s, self._drained_at = self._time_s / 2, 0.0
        self._updated = time.monotonic()
        self._set_limits()

    @property
    def _even_split_s(self) -> float:
        return self._time_s * self._pool.devices / max(len(self._tasks), 1)

    def opening_order(self, task: TuningTask) -> int:
        """If there is not time for all, those that the last sweep left out go first."""
        return 0 if self._context.config.weights else self._context.storage.last_run(task.record)

    def update(self, unfinished: Collection[TuningTask], running: Sequence[TuningTask]) -> None:
        if time.monotonic() - self._updated < _UPDATE_S:
            return
        self._updated = time.monotonic()
        self._search_left_s = self._context.left_s - self._reserve_s(unfinished)
        if not self._is_over and self._search_left_s < 0:
            self._is_over, self._drained_at = True, time.monotonic() + self._context.left_s / 4
        self.is_drained = self._is_over and time.monotonic() >= self._drained_at
        self._set_limits()

    def is_spent(self, task: TuningTask) -> bool:
        return self._is_over

    def choose(self, searching: Collection[TuningTask]) -> TuningTask | None:
        def priority(task: TuningTask) -> tuple[bool, float]:
            weight = self._context.config.weights.get(task.problem.kernel)
            is_due, promise = task.statistics.priority(even_split_s)
            promise *= weight * task.statistics.best_ms if weight else 1
            return is_due, promise * (_STICKINESS if task.measurer.has_data else 1)

        even_split_s = self._even_split_s
        return None if self._is_over else max(searching, key=priority, default=None)

    def finish_s(self, task: TuningTask, unfinished: int, others_search: bool) -> float:
        fair_s = 0.8 * self._context.left_s * min(self._pool.devices, unfinished) / unfinished
        if others_search and not self._is_over:  # it takes no more than it would have got at the end
            fair_s = min(fair_s, _FINISH_SHARE * self._even_split_s)
        return max(fair_s, cast(SweepTask, task).finish_needs_s()[0] / 2)

    def _set_limits(self) -> None:
        self.opening_s = _OPENING_SHARE * self._even_split_s
        # Even if all that is in flight hangs, the devices are free again when the search ends.
        self.trial_limit_s = self._search_left_s * self._pool.devices / self._pool.width

    def _reserve_s(self, unfinished: Collection[TuningTask]) -> float:
        """How long before the deadline the search must stop."""
        if not (needs := [cast(SweepTask, task).finish_needs_s() for task in unfinished]):
            return 0
        at_once = min(self._pool.devices, len(needs))
        share_s = _FINISH_SHARE * self._time_s * at_once / len(needs)
        each_s = [max(least_s, min(share_s, most_s)) for least_s, most_s in needs]
        draining_s = max(task.statistics.spent_s / max(task.statistics.ended, 1) for task in unfinished)
        return min(max(sum(each_s) / at_once, *each_s) + draining_s, _MOST_FINISH_SHARE * self._time_s)
