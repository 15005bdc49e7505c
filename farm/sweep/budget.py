"""Splits a sweep's time among tasks: an equal share first, then more to the task with the largest expected gain."""

import math
import time
import weakref
from collections import Counter
from collections.abc import Collection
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
_ROOM = 128  # tasks that search at once, or one for each device


class SharedBudget(Budget):
    """One deadline for all tasks. The search stops early enough to confirm and compare every winner.

    A search takes memory, so there is room for only so many at once. Where more wait, each gets a turn: an even part of
    the time that is left, in which it competes with the others as usual.
    """

    def __init__(self, context: SweepContext, client: ExecutorClient, device_type: DeviceType, tasks: int) -> None:
        super().__init__(client, device_type)
        self._tasks, self._reserved_s = max(tasks, 1), 0.0
        self._turn_ends = weakref.WeakKeyDictionary[TuningTask, float]()
        self._retired = weakref.WeakSet[TuningTask]()
        self._context, self._time_s, self._is_over = context, context.left_s, False
        self._search_left_s, self._drained_at = self._time_s / 2, 0.0
        self._updated = time.monotonic()
        self._set_limits()

    @property
    def _even_split_s(self) -> float:
        return self._time_s * self._pool.devices / self._tasks

    @property
    def _room(self) -> int:
        """The parts of one whole differ too much in weight for even turns, and are few."""
        return self._tasks if self._context.config.weights else max(_ROOM, self._pool.devices)

    def admit(self, task: TuningTask, active: Collection[TuningTask], open_tasks: int, waiting: int) -> bool:
        """A task whose turn is over goes on until another is ready to take its place."""
        if self._is_over:  # the races come first
            return open_tasks < self._pool.devices
        if open_tasks >= 2 * self._room:  # the devices are behind with the races
            return False
        now, staying = time.monotonic(), set(active).difference(self._retired)
        if len(staying) >= self._room:
            if not (overdue := [each for each in staying if self._turn_ends[each] <= now]):
                return False
            self._retired.add(min(overdue, key=self._priority))
        later_turns, left_s = waiting // self._room, self._context.left_s - self._reserved_s
        self._turn_ends[task] = now + left_s / (1 + later_turns) if later_turns else math.inf
        return True

    def update(self, open_tasks: Collection[TuningTask], steps: Counter[TuningTask]) -> None:
        if time.monotonic() - self._updated < _UPDATE_S:
            return
        self._updated = time.monotonic()
        self._reserved_s = self._reserve_s(open_tasks)
        self._search_left_s = self._context.left_s - self._reserved_s
        if not self._is_over and self._search_left_s < 0:
            self._is_over, self._drained_at = True, time.monotonic() + self._context.left_s / 4
        self.is_drained = self._is_over and time.monotonic() >= self._drained_at
        self._set_limits()

    def is_spent(self, task: TuningTask) -> bool:
        return self._is_over or task in self._retired

    def is_late(self, task: TuningTask) -> bool:
        return self._is_over

    def choose(self, searching: Collection[TuningTask]) -> TuningTask | None:
        return max((task for task in searching if not self.is_spent(task)), key=self._priority, default=None)

    def _priority(self, task: TuningTask) -> tuple[bool, float]:
        weight = self._context.config.weights.get(task.problem.kernel)
        is_due, promise = task.statistics.priority(self._even_split_s)
        promise *= weight * task.statistics.best_ms if weight else 1
        return is_due, promise * (_STICKINESS if task.measurer.has_data else 1)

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
        # A race is on one device. The more of the others it leaves idle, the shorter it is kept, down to half.
        share = _FINISH_SHARE * min(self._room / self._tasks, 1) * (1 + at_once / self._pool.devices) / 2
        share_s = share * self._time_s * at_once / len(needs)
        each_s = [max(least_s, min(share_s, most_s)) for least_s, most_s in needs]
        draining_s = max(task.statistics.spent_s / max(task.statistics.ended, 1) for task in unfinished)
        return min(max(sum(each_s) / at_once, *each_s) + draining_s, _MOST_FINISH_SHARE * self._time_s)
