"""Keeps the devices of one type busy: it hands out the steps of its tasks, one trial at a time."""

import asyncio
import math
from collections.abc import Coroutine, Sequence
from typing import Any, Literal

from farm.db.database import StoreError
from farm.records.device import DeviceType
from farm.records.errors import FarmError, NoResultError
from farm.search.expression import ExpressionError
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.run import Run
from farm.tuning.task import TuningTask
from farm.tuning.workloads import Workloads
from farm.workers.data import Made

_Kind = Literal["start", "open", "attempt", "finish"]

_TICK_S = 0.25
_PREPARING = 4  # kernels whose data is being made at once


class DeviceQueue:
    """The tasks of one device type. The run's budget says which task gets a trial, and when its search ends."""

    def __init__(
        self,
        run: Run,
        client: ExecutorClient,
        workloads: Workloads,
        device_type: DeviceType,
        problems: Sequence[Problem],
    ) -> None:
        self._run, self._client, self._workloads, self._key = run, client, workloads, device_type.key
        self.misfits: dict[Problem, FarmError] = {}
        self.has_advanced = False  # whether a trial or a task has ended well
        tasks = []
        for problem in problems:
            try:
                space = problem.space(device_type)
            except FarmError as misfit:
                self.misfits[problem] = misfit
                continue
            if task := run.task(client, workloads, problem, device_type, space):
                tasks.append(task)
        self._budget = run.budget(client, device_type, tasks)
        self._unstarted = sorted(tasks, key=self._budget.opening_order)
        self._preparing: dict[Kernel, asyncio.Future[Made]] = {}
        self._unfinished = dict.fromkeys(tasks)
        self._searching: dict[TuningTask, None] = {}
        self._dry: dict[TuningTask, None] = {}  # no candidate to offer, unless one that is under way changes that
        self._running: dict[asyncio.Task[None], tuple[TuningTask, _Kind]] = {}  # the oldest first
        self._spared: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Cancel it at the deadline, and then call `close`."""
        try:
            while self._unfinished:
                self._cancel_late_attempts()
                while len(self._running) < self._client.pools[self._key].width and self._start_a_step():
                    await asyncio.sleep(0)  # send it off before thinking about the next
                awaited: list[asyncio.Future[Any]] = [*self._running, *self._preparing.values()]
                if not awaited:
                    break
                await asyncio.wait(awaited, timeout=_TICK_S, return_when=asyncio.FIRST_COMPLETED)
                self._budget.update(self._unfinished, [task for task, _ in self._running.values()])
                self._preparing = {kernel: data for kernel, data in self._preparing.items() if not data.done()}
                for step in [step for step in self._running if step.done()]:
                    self._after(step, *self._running.pop(step))
                self._run.progress.refresh()
        finally:
            for step in self._running:
                step.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    def close(self, is_final: bool) -> None:
        """`is_final` if the run will not come back to the tasks that are unfinished."""
        for task in self._unfinished:
            if is_final and (lacking := task.cut_short()):
                cause = "the sweep's time ran out" if self._client.devices(self._key) else "no device was left"
                self._run.on_failure(task, FarmError(f"{cause} before {lacking}"))
            task.end("interrupted")

    def _cancel_late_attempts(self) -> None:
        """A candidate that is on a device holds it to the end anyway, so its result is worth a short wait."""
        late = {
            step: task.tuner.measuring_since(step)
            for step, (task, kind) in self._running.items()
            if kind == "attempt" and task in self._unfinished and self._budget.is_spent(task)
        }
        self._spared &= late.keys()
        for step in sorted(late, key=late.__getitem__):
            if len(self._spared) < self._client.pools[self._key].devices and late[step] < math.inf:
                self._spared.add(step)
            if step not in self._spared or self._budget.is_drained:
                step.cancel()

    def _start_a_step(self) -> bool:
        if self._start_a_finish(only_spent=True) or self._start_a_task():
            return True
        while task := self._budget.choose(self._searching):
            try:
                candidate = task.ask()
            except (ExpressionError, FarmError) as error:
                self._fail(task, error)
                continue
            if candidate is not None:
                task.statistics.in_flight += 1
                return self._start(task, "attempt", task.attempt(candidate, self._budget.trial_limit_s))
            del self._searching[task]
            self._dry[task] = None
            if self._start_a_finish():
                return True
        return self._start_a_finish()

    def _start_a_task(self) -> bool:
        """One whose data is made. Making it takes no place among the steps, since a reference may be slow, or hang."""
        active = [*self._searching, *(task for task, kind in self._running.values() if kind == "start")]
        for task in () if self._run.error else self._unstarted:
            if self._workloads.is_ready(problem := task.problem):
                if not self._budget.has_room(active):
                    return False
                self._unstarted.remove(task)
                return self._start(task, "start", task.start())
            if problem.kernel not in self._preparing and len(self._preparing) < _PREPARING:
                self._preparing[problem.kernel] = self._workloads.prepare(problem)
        return False

    def _start_a_finish(self, only_spent: bool = False) -> bool:
        # If all shared a device, each would be done only at the very end, and a deadline would spoil them all.
        if sum(kind == "finish" for _, kind in self._running.values()) > self._client.pools[self._key].devices:
            return False
        busy = {task for task, _ in self._running.values()}
        for task in (*self._dry, *self._searching):
            if task not in busy and (self._budget.is_spent(task) or (task in self._dry and not only_spent)):
                (self._dry if task in self._dry else self._searching).pop(task)
                allowed_s = self._budget.finish_s(task, len(self._unfinished), others_search=bool(self._searching))
                return self._start(task, "finish", task.finish(allowed_s))
        return False

    def _start(self, task: TuningTask, kind: _Kind, step: Coroutine[Any, Any, None]) -> bool:
        self._running[asyncio.create_task(step)] = (task, kind)
        return True

    def _after(self, step: asyncio.Task[None], task: TuningTask, kind: _Kind) -> None:
        error = None if step.cancelled() else step.exception()
        if task not in self._unfinished:
            return
        if error is not None:
            self._fail(task, error)
            return
        self.has_advanced |= kind in ("attempt", "finish")
        if kind == "finish":
            del self._unfinished[task]
            task.end("done")
        elif kind == "start":
            self._start(task, "open", task.open(self._budget.opening_s))
            if task.searches_while_opening:
                self._searching[task] = None
        else:
            pool, measurer, statistics = self._client.pools[self._key], task.measurer, task.statistics
            # Builds cost the devices' time too, as far as they keep them waiting.
            statistics.spent_s = measurer.device_s + measurer.core_s * pool.devices / pool.build_slots
            statistics.ended += 1
            statistics.in_flight -= kind == "attempt"
            self._dry.pop(task, None)
            self._searching[task] = None

    def _fail(self, task: TuningTask, error: BaseException) -> None:
        if isinstance(error, StoreError | OSError) or not isinstance(error, Exception):
            raise error
        self._run.on_failure(task, error)
        for step in [step for step, (its, _) in self._running.items() if its is task]:
            step.cancel()
        for tasks in (self._unfinished, self._searching, self._dry):
            tasks.pop(task, None)
        task.end("no result" if isinstance(error, NoResultError) else "error")
