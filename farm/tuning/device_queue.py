"""Keeps the devices of one type busy: it hands out the steps of its tasks."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Coroutine, Sequence
from typing import Any, Literal

from farm.db.database import StoreError
from farm.records.candidate import Candidate
from farm.records.device import DeviceType
from farm.records.errors import FarmError, NoResultError
from farm.spec.problem import Problem
from farm.tuning import proposer
from farm.tuning.backlog import Backlog
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.group_commit import GroupCommit
from farm.tuning.run import Run
from farm.tuning.task import TuningTask
from farm.tuning.workloads import Workloads

_Kind = Literal["start", "open", "ask", "attempt", "finish"]

_TICK_S = 0.25
_SLOW_ASK_S = 0.2  # after which other tasks are asked beside it
_CATCH_UP_S = 0.1  # between two looks at the store for other farms' trials, whichever task they are for


class DeviceQueue:
    """The tasks of one device type. The run's budget says which task gets a trial, and when its search ends.

    One task at a time is asked for candidates, for all the places that are free. So the further proposals lag
    behind the devices, the larger their batches become, and the less each costs.
    """

    def __init__(
        self,
        run: Run,
        client: ExecutorClient,
        workloads: Workloads,
        device_type: DeviceType,
        problems: Sequence[Problem],
    ) -> None:
        self._run, self._client, self._device_type, self._key = run, client, device_type, device_type.key
        self._news = asyncio.Event()
        self._commits = GroupCommit(self._news.set)
        self._backlog = Backlog(run, client, workloads, device_type, problems, self._news.set)
        self._budget, self.misfits = run.budget(client, device_type, len(self._backlog)), self._backlog.misfits
        run.progress.titles.update(map(str, problems[:2]))  # the first task's lines must say which it is
        self.has_advanced = False  # whether a trial or a task has ended well
        self._open: dict[TuningTask, None] = {}  # started, and not finished
        self._opening: dict[TuningTask, None] = {}  # until its default is settled
        self._searching: dict[TuningTask, None] = {}
        self._dry: dict[TuningTask, None] = {}  # no candidate to offer, unless one that is under way changes that
        self._finishing: set[TuningTask] = set()
        self._asking: dict[TuningTask, tuple[float, int]] = {}  # since when, and how many attempts had ended by then
        self._running: dict[asyncio.Task[Any], tuple[TuningTask, _Kind]] = {}  # the oldest first
        self._steps: Counter[TuningTask] = Counter()  # of those that have any running
        self._ended: list[asyncio.Task[Any]] = []
        self._spared: set[asyncio.Task[Any]] = set()
        self._caught_up = 0.0

    async def run(self) -> None:
        """Cancel it at the deadline, and then call `close`."""
        try:
            while True:
                self._cancel_late_attempts()
                while self._start_a_step():
                    pass
                if not self._running and (self._run.error or not self._backlog.is_preparing):
                    break
                self._news.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(_TICK_S, self._commits.due_in_s)):
                        await self._news.wait()
                if self._commits.due_in_s <= 0:
                    self._commits.flush()
                self._budget.update(self._open, self._steps)
                while self._ended:
                    self._after(self._ended.pop(0))
                self._run.progress.refresh()
        finally:
            self._backlog.close()
            for step in self._running:
                step.cancel()
            try:
                await asyncio.gather(*self._running, return_exceptions=True)
            finally:
                self._commits.flush()

    def close(self, is_final: bool) -> None:
        """`is_final` if the run will not come back to the tasks that are unfinished."""
        cause = "the sweep's time ran out" if self._client.devices(self._key) else "no device was left"
        for task in self._open:
            if is_final and (lacking := task.cut_short()):
                self._run.on_failure(task, FarmError(f"{cause} before {lacking}"))
            task.end("interrupted")
        if is_final:
            self._run.on_unstarted(self._backlog.problems, self._device_type, cause)

    @property
    def _free_places(self) -> int:
        return self._client.pools[self._key].width - len(self._running) + len(self._asking)

    def _cancel_late_attempts(self) -> None:
        """A candidate that is on a device is nearly paid for, so its result is worth a short wait."""
        late_tasks = {task for task in self._steps if task in self._open and self._budget.is_late(task)}
        since = {step: its for task in late_tasks for step, its in task.measuring_since().items()}
        late = [
            step
            for step, (task, kind) in (self._running.items() if late_tasks else ())
            if kind == "attempt" and task in late_tasks
        ]
        self._spared.intersection_update(late)
        for step in sorted(late, key=lambda step: since.get(step, math.inf)):
            if len(self._spared) < self._client.pools[self._key].devices and step in since:
                self._spared.add(step)
            if step not in self._spared or self._budget.is_drained:
                step.cancel()

    def _start_a_step(self) -> bool:
        if self._free_places <= 0:  # attempts that wait for one task's default must not keep another's from a device
            return len(self._opening) < self._client.pools[self._key].devices and self._start_a_task()
        return self._start_a_finish(only_spent=True) or self._start_a_task() or self._start_a_finish() or self._ask()

    def _ask(self) -> bool:
        now = time.monotonic()
        if len(self._asking) == proposer.THREADS or any(
            now - began < _SLOW_ASK_S for began, _ in self._asking.values()
        ):
            return False
        able = [task for task in self._searching if task not in self._asking and task.wanted_trials]
        if not (task := self._budget.choose(able)):
            return False
        self._asking[task] = now, task.statistics.ended
        return self._start(task, "ask", self._candidates(task, min(self._free_places, task.wanted_trials)))

    async def _candidates(self, task: TuningTask, most: int) -> list[Candidate]:
        if time.monotonic() - self._caught_up > _CATCH_UP_S and task.tuner.catch_up():
            self._caught_up = time.monotonic()
        return await task.tuner.ask(most)

    def _start_a_task(self) -> bool:
        if self._run.error or not (task := self._backlog.first_ready()):
            return False
        active = [each for each in self._open if each not in self._dry and each not in self._finishing]
        if not self._budget.admit(task, active, len(self._open), len(self._backlog) - 1):
            return False
        self._backlog.remove(task.problem.kernel)
        self._open[task] = self._opening[task] = None
        return self._start(task, "start", task.start(self._commits))

    def _start_a_finish(self, only_spent: bool = False) -> bool:
        # If all shared a device, each would be done only at the very end, and a deadline would spoil them all.
        if len(self._finishing) > self._client.pools[self._key].devices:
            return False
        for task in (*self._dry, *self._searching) if only_spent else self._dry:
            if task not in self._steps and (not only_spent or self._budget.is_spent(task)):
                (self._dry if task in self._dry else self._searching).pop(task)
                unfinished, others_search = len(self._open) + len(self._backlog), bool(self._searching or self._backlog)
                self._commits.flush()
                self._finishing.add(task)
                return self._start(
                    task, "finish", task.conclude(self._budget.finish_s(task, unfinished, others_search))
                )
        return False

    def _start(self, task: TuningTask, kind: _Kind, work: Coroutine[Any, Any, Any]) -> bool:
        self._running[step := asyncio.create_task(work)] = (task, kind)
        self._steps[task] += 1
        step.add_done_callback(self._on_done)
        return True

    def _on_done(self, step: asyncio.Task[Any]) -> None:
        self._ended.append(step)
        self._news.set()

    def _after(self, step: asyncio.Task[Any]) -> None:
        task, kind = self._running.pop(step)
        self._steps[task] -= 1
        if not self._steps[task]:
            del self._steps[task]
        ended_before = self._asking.pop(task)[1] if kind == "ask" else 0
        error = None if step.cancelled() else step.exception()
        if task not in self._open:
            return
        if error is not None:
            self._fail(task, error)
            return
        self.has_advanced |= kind in ("attempt", "finish")
        if kind == "finish":
            self._end(task, "done")
        elif kind == "start":
            self._start(task, "open", task.open(self._budget.opening_s))
            if task.searches_while_opening:
                self._searching[task] = None
        elif kind == "ask":
            self._attempt(task, step.result(), is_current=ended_before == task.statistics.ended)
        else:
            pool, measurer, statistics = self._client.pools[self._key], task.measurer, task.statistics
            # Builds cost the devices' time too, as far as they keep them waiting.
            statistics.spent_s = measurer.device_s + measurer.core_s * pool.devices / pool.build_slots
            statistics.ended += 1
            statistics.in_flight -= kind == "attempt"
            if kind == "open":
                del self._opening[task]
            self._dry.pop(task, None)
            self._searching[task] = None

    def _attempt(self, task: TuningTask, candidates: Sequence[Candidate], is_current: bool) -> None:
        """`is_current` unless an attempt has ended since the task was asked, which may have left it more to offer."""
        if not candidates and is_current:
            del self._searching[task]
            self._dry[task] = None
        for candidate in () if self._budget.is_late(task) else candidates:
            task.statistics.in_flight += 1
            self._start(task, "attempt", task.attempt(candidate, self._budget.trial_limit_s))

    def _fail(self, task: TuningTask, error: BaseException) -> None:
        if isinstance(error, StoreError | OSError) or not isinstance(error, Exception):
            raise error
        self._commits.flush()
        self._run.on_failure(task, error)
        for step in [step for step, (its, _) in self._running.items() if its is task]:
            step.cancel()
        self._end(task, "no result" if isinstance(error, NoResultError) else "error")

    def _end(self, task: TuningTask, outcome: str) -> None:
        for tasks in (self._open, self._opening, self._searching, self._dry):
            tasks.pop(task, None)
        self._finishing.discard(task)
        task.end(outcome)
