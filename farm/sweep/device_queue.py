"""Keeps one device model's devices busy with its tasks, trial by trial, and leaves time to finish them all."""

import asyncio
import functools
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from farm.db.database import StoreError
from farm.records.device import DeviceType
from farm.records.errors import FarmError, NoResultError
from farm.search.expression import ExpressionError
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem
from farm.sweep.context import Context
from farm.sweep.entry import Entry
from farm.tuning.executor_client import ExecutorClient, LostJobError
from farm.tuning.workloads import Workloads
from farm.workers.data import Made

_TICK_S = 0.5
_FINISH_SHARE, _MOST_FINISH_SHARE = 0.08, 0.5  # of the queue's time: as a rule, and if the tasks need more
_OPENING_SHARE = 0.1
_PREPARING = 4  # specs whose data is being made at once
_STICKINESS = 2.0  # a task whose data is at hand goes before one that promises up to this many times more


class DeviceQueue:
    def __init__(
        self,
        context: Context,
        client: ExecutorClient,
        workloads: Workloads,
        model: DeviceType,
        problems: Sequence[Problem],
    ) -> None:
        self._context, self._client, self._workloads, self._model = context, client, workloads, model
        self._entries: list[Entry] = []
        self.misfits: dict[Problem, FarmError] = {}
        for problem in problems:
            try:
                space = problem.space(model)
            except FarmError as misfit:
                self.misfits[problem] = misfit
                continue
            if not context.storage.is_done(problem.task(model)):
                self._entries.append(Entry(context, client, workloads, problem, model, space))
        # If there is not time for all, those that were left out last night go first.
        self._unopened = list(self._entries)
        if not context.sweep_config.uses:
            self._unopened.sort(key=lambda entry: context.storage.last_run(entry.problem.task(model)))
        self._preparing: dict[Kernel, asyncio.Future[Made]] = {}
        self._unfinished = dict.fromkeys(self._entries)
        self._searching: dict[Entry, None] = {}
        self._dry: dict[Entry, None] = {}  # no candidate to offer, unless one that is under way changes that
        self._running: dict[asyncio.Task[None], tuple[Entry, str]] = {}  # the oldest first
        self._time_s, self._is_over = context.left_s, False
        self._search_left_s, self._drained_at = self._time_s / 2, 0.0
        self._counted = (time.monotonic(), 0.0)

    async def run(self) -> None:
        """Cancel it at the deadline, and then call `close`."""
        try:
            while self._unfinished:
                self._watch_the_clock()
                while len(self._running) < self._client.pools[self._model.key].width and self._start_a_step():
                    await asyncio.sleep(0)  # send it off before thinking about the next
                awaited: list[asyncio.Future[Any]] = [*self._running, *self._preparing.values()]
                if not awaited:
                    break
                await asyncio.wait(awaited, timeout=_TICK_S, return_when=asyncio.FIRST_COMPLETED)
                self._preparing = {kernel: data for kernel, data in self._preparing.items() if not data.done()}
                for step in [step for step in self._running if step.done()]:
                    self._after(step, *self._running.pop(step))
        finally:
            for step in self._running:
                step.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
            self._count_use()

    def close(self, is_final: bool) -> None:
        """`is_final` if the sweep will not come back to the tasks that are unfinished."""
        for entry in self._unfinished:
            if is_final and (lacking := entry.cut_short()):
                cause = "the sweep's time ran out" if self._client.devices(self._model.key) else "no device was left"
                self._complain(entry, f"{cause} before {lacking}")
            entry.end("interrupted")

    @property
    def _devices(self) -> int:
        return self._client.pools[self._model.key].devices

    def _watch_the_clock(self) -> None:
        if time.monotonic() - self._counted[0] < _TICK_S / 2:
            return
        self._count_use()
        self._search_left_s = self._context.left_s - self._reserve_s()
        if not self._is_over and self._search_left_s < 0:
            self._is_over, self._drained_at = True, time.monotonic() + self._context.left_s / 4
        if self._is_over:
            # The oldest are on the devices, and hold them to the end anyway; unless it is their compiler that hangs.
            spared = self._devices if time.monotonic() < self._drained_at else 0
            for step in [step for step, (_, kind) in self._running.items() if kind == "attempt"][spared:]:
                step.cancel()

    def _count_use(self) -> None:
        use, devices = self._context.use_of(self._model.device.name), self._client.devices(self._model.key)
        (then, was_busy_s), now = self._counted, time.monotonic()
        self._counted = now, busy_s = now, sum(entry.measurer.device_s for entry in self._entries)
        use["devices"] = max(use["devices"], devices)
        use["offered_s"] += devices * (now - then)
        use["busy_s"] += busy_s - was_busy_s

    def _reserve_s(self) -> float:
        """How long before the deadline the search must stop."""
        if not (needs := [entry.finish_s() for entry in self._unfinished]):
            return 0
        at_once = min(self._devices, len(needs))
        share_s = _FINISH_SHARE * self._time_s * at_once / len(needs)
        each_s = [max(least_s, min(share_s, most_s)) for least_s, most_s in needs]
        draining_s = max(entry.statistics.spent_s / max(entry.statistics.ended, 1) for entry in self._unfinished)
        return min(max(sum(each_s) / at_once, *each_s) + draining_s, _MOST_FINISH_SHARE * self._time_s)

    def _start_a_step(self) -> bool:
        if (self._is_over and self._start_a_finish()) or self._start_an_opening():
            return True
        while not self._is_over and (entry := self._most_promising()):
            try:
                candidate = entry.ask()
            except ExpressionError as error:
                self._fail(entry, error)
                continue
            if candidate is not None:
                entry.statistics.in_flight += 1
                # Even if all that is in flight hangs, the devices are free again when the search ends.
                entry.measurer.limit_s = self._search_left_s * self._devices / self._client.pools[self._model.key].width
                return self._start(entry, "attempt", functools.partial(entry.attempt, candidate))
            del self._searching[entry]
            self._dry[entry] = None
            if self._start_a_finish():
                return True
        return self._start_a_finish()

    def _start_an_opening(self) -> bool:
        """Of a task whose data is made. That takes no place among the steps, since a reference may be slow, or hang."""
        for entry in self._unopened:
            if self._workloads.is_ready(problem := entry.problem):
                self._unopened.remove(entry)
                budget_s = _OPENING_SHARE * self._time_s * self._devices / len(self._entries)
                return self._start(entry, "open", functools.partial(entry.open, budget_s))
            if problem.kernel not in self._preparing and len(self._preparing) < _PREPARING:
                self._preparing[problem.kernel] = self._workloads.prepare(problem)
        return False

    def _start_a_finish(self) -> bool:
        # If all shared a device, each would be done only at the very end, and the deadline would spoil them all.
        if sum(kind == "finish" for _, kind in self._running.values()) > self._devices:
            return False
        ready = (entry for entry in (*self._dry, *self._searching) if not entry.statistics.in_flight)
        if (entry := next((each for each in ready if self._is_over or each in self._dry), None)) is None:
            return False
        (self._dry if entry in self._dry else self._searching).pop(entry)
        unfinished = len(self._unfinished)
        fair_s = 0.8 * self._context.left_s * min(self._devices, unfinished) / unfinished
        # While others still search, it takes no more than it would have got at the end.
        if self._searching and not self._is_over:
            fair_s = min(fair_s, _FINISH_SHARE * self._time_s * self._devices / len(self._entries))
        return self._start(entry, "finish", functools.partial(entry.finish, max(fair_s, entry.finish_s()[0] / 2)))

    def _most_promising(self) -> Entry | None:
        even_split_s = self._time_s * self._devices / len(self._entries)

        def priority(entry: Entry) -> tuple[bool, float]:
            uses = self._context.sweep_config.uses.get(entry.problem.kernel)
            is_due, promise = entry.statistics.priority(even_split_s)
            promise *= uses * entry.statistics.best_ms if uses else 1
            return is_due, promise * (_STICKINESS if self._workloads.is_ready(entry.problem) else 1)

        return max(self._searching, key=priority, default=None)

    def _start(self, entry: Entry, kind: str, step: Callable[[], Awaitable[None]]) -> bool:
        self._running[asyncio.ensure_future(step())] = (entry, kind)
        return True

    def _after(self, step: asyncio.Task[None], entry: Entry, kind: str) -> None:
        error = None if step.cancelled() else step.exception()
        if entry not in self._unfinished:
            return
        if error is not None:
            self._fail(entry, error)
        elif kind == "finish":
            del self._unfinished[entry]
            entry.end("done")
        else:
            pool, measurer, statistics = self._client.pools[self._model.key], entry.measurer, entry.statistics
            # Builds cost the devices' time too, as far as they keep them waiting.
            statistics.spent_s = measurer.device_s + measurer.core_s * pool.devices / pool.build_slots
            statistics.ended += 1
            statistics.in_flight -= kind == "attempt"
            self._dry.pop(entry, None)
            self._searching[entry] = None

    def _fail(self, entry: Entry, error: BaseException) -> None:
        """The task is out, and the others go on."""
        if isinstance(error, StoreError | OSError) or not isinstance(error, Exception):
            raise error
        if isinstance(error, FarmError | LostJobError | ExpressionError):
            prefix = {LostJobError: "the workers keep failing: ", ExpressionError: "constraints: "}.get(type(error), "")
            self._complain(entry, f"{prefix}{error}")
        else:  # it must not cost the other tasks their night
            self._complain(entry, f"a bug in kernelfarm:\n{''.join(traceback.format_exception(error))}")
        for step in [step for step, (its, _) in self._running.items() if its is entry]:
            step.cancel()
        for entries in (self._unfinished, self._searching, self._dry):
            entries.pop(entry, None)
        entry.end("no result" if isinstance(error, NoResultError) else "error")

    def _complain(self, entry: Entry, message: str) -> None:
        path = entry.problem.kernel.path
        self._context.problem(
            f"{entry} {self._model.key}", path, f"{path}: {entry}: {message.removeprefix(f'{path}: ')}"
        )
