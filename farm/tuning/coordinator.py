"""Gives each device model a lane of its own, in which the shapes are tuned one after another."""

import asyncio
from collections.abc import Sequence
from typing import Any

from farm.db.journal import Journal
from farm.devices import matches, no_device
from farm.options import Request
from farm.records.device import Model
from farm.records.errors import FarmError, NoResultError
from farm.search.expression import ExpressionError
from farm.spec.problem import Problem
from farm.tuning.bench import Bench
from farm.tuning.identity import identified
from farm.tuning.progress import Progress, TaskProgress
from farm.tuning.remote import ABSENCE_S, LostJobError, ModelGoneError, Remote
from farm.tuning.tuner import Tuner
from farm.tuning.workloads import Workloads
from farm.workers.executors.messages import Roster


class Coordinator:
    def __init__(
        self,
        request: Request,
        problems: Sequence[Problem],
        remote: Remote,
        workloads: Workloads,
        journal: Journal,
        progress: Progress,
    ) -> None:
        self._request, self._problems, self._remote = request, problems, remote
        self._workloads, self._journal, self._progress = workloads, journal, progress
        self._lanes: dict[str, asyncio.Task[None]] = {}
        self._warned: set[str] = set()
        self._served: set[Problem] = set()
        self._misfits: dict[Problem, list[FarmError]] = {}
        self._fruitless: list[str] = []
        self._tuners: list[Tuner] = []

    @property
    def task_ids(self) -> list[int]:
        """Of the tasks that have a winner under today's spec."""
        return [tuner.task_id for tuner in self._tuners if tuner.finals.standing.winner]

    async def run(self, first_roster: Roster) -> None:
        """Raises at the end if any shape is left without a winner; the others' are in the store."""
        self._open_lanes(first_roster)
        if not self._lanes:
            raise no_device(self._problems[0].kernel.spec.target, self._request.device, first_roster)
        watcher = asyncio.create_task(self._remote.next_roster())
        try:
            while busy := [lane for lane in self._lanes.values() if not lane.done()]:
                awaited: list[asyncio.Task[Any]] = [watcher, *busy]
                done, _ = await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
                if watcher.done():
                    self._open_lanes(watcher.result())
                    watcher = asyncio.create_task(self._remote.next_roster())
        finally:
            for task in (watcher, *self._lanes.values()):
                task.cancel()
            await asyncio.gather(watcher, *self._lanes.values(), return_exceptions=True)
        self._raise_what_is_missing()

    def _open_lanes(self, roster: Roster) -> None:
        for key, pool in roster.pools.items():
            device = pool.model.device
            if key not in self._lanes and matches(self._request.device, device.kind, device.name):
                self._lanes[key] = asyncio.create_task(self._lane(pool.model))
        self._progress.lanes = len(self._lanes)
        if self._lanes:
            for problem in sorted(set(roster.problems) - self._warned):
                self._progress.warn(problem)
            self._warned.update(roster.problems)

    async def _lane(self, model: Model) -> None:
        for problem in self._problems:
            try:
                await self._tune(problem, model)
            except NoResultError as error:
                self._fruitless.append(f"{problem} on {model.device.name}: {error}")
            except ModelGoneError:
                self._fruitless.append(f"{problem}: no {model.device.name} was left for {ABSENCE_S:.0f} s")
            except LostJobError as error:
                raise FarmError(f"the workers keep failing: {error}\n`farm doctor` checks a node.") from None
            except ExpressionError as error:
                raise FarmError(f"{problem.kernel.path}: constraints: {error}") from None

    async def _tune(self, problem: Problem, model: Model) -> None:
        try:
            space = problem.space(model)
        except FarmError as misfit:
            self._misfits.setdefault(problem, []).append(misfit)
            return
        self._served.add(problem)
        async with self._workloads.use(problem):
            progress = TaskProgress(self._progress, self._request, str(problem), model.device)
            bench = Bench(self._remote, problem, model, self._workloads)
            task = await identified(problem, model, bench, self._journal, self._request.address is None)
            tuner = Tuner(self._request, problem, task, space, bench, self._journal, progress)
            self._tuners.append(tuner)
            await tuner.run()

    def _raise_what_is_missing(self) -> None:
        for problem, misfits in self._misfits.items():
            if problem not in self._served:
                raise misfits[0]
            for misfit in misfits:
                self._progress.warn(f"skipped on one device model: {misfit}")
        if self._fruitless:
            raise NoResultError("\n".join(self._fruitless))
