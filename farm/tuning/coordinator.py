"""Gives each device model a queue of its own, in which the shapes are tuned one after another."""

import asyncio
from collections.abc import Sequence
from typing import Any

from farm.db.run_storage import RunStorage
from farm.records.device import DeviceType
from farm.records.errors import FarmError, NoResultError
from farm.search.expression import ExpressionError
from farm.spec.problem import Problem
from farm.targets.selection import matches, no_device
from farm.text.options import Request
from farm.tuning.executor_client import ABSENCE_S, DeviceTypeGoneError, ExecutorClient, LostJobError
from farm.tuning.identity import identified
from farm.tuning.measurer import Measurer
from farm.tuning.progress import Progress, TaskProgress
from farm.tuning.tuner import Tuner
from farm.tuning.workloads import Workloads
from farm.workers.executors.messages import ClusterState


class Coordinator:
    def __init__(
        self,
        request: Request,
        problems: Sequence[Problem],
        client: ExecutorClient,
        workloads: Workloads,
        storage: RunStorage,
        progress: Progress,
    ) -> None:
        self._request, self._problems, self._client = request, problems, client
        self._workloads, self._storage, self._progress = workloads, storage, progress
        self._queues: dict[str, asyncio.Task[None]] = {}
        self._warned: set[str] = set()
        self._served: set[Problem] = set()
        self._misfits: dict[Problem, list[FarmError]] = {}
        self._fruitless: list[str] = []
        self._tuners: list[Tuner] = []

    @property
    def task_ids(self) -> list[int]:
        """Of the tasks that have a winner under today's spec."""
        return [tuner.task_id for tuner in self._tuners if tuner.confirmation.standing.winner]

    async def run(self, first_state: ClusterState) -> None:
        """Raises at the end if any shape is left without a winner; the others' are in the store."""
        self._open_queues(first_state)
        if not self._queues:
            raise no_device(self._problems[0].kernel.spec.target, self._request.device, first_state)
        watcher = asyncio.create_task(self._client.next_state())
        try:
            while busy := [queue for queue in self._queues.values() if not queue.done()]:
                awaited: list[asyncio.Task[Any]] = [watcher, *busy]
                done, _ = await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
                if watcher.done():
                    self._open_queues(watcher.result())
                    watcher = asyncio.create_task(self._client.next_state())
        finally:
            for task in (watcher, *self._queues.values()):
                task.cancel()
            await asyncio.gather(watcher, *self._queues.values(), return_exceptions=True)
        self._raise_what_is_missing()

    def _open_queues(self, cluster_state: ClusterState) -> None:
        for key, pool in cluster_state.pools.items():
            device = pool.model.device
            if key not in self._queues and matches(self._request.device, device.kind, device.name):
                self._queues[key] = asyncio.create_task(self._queue(pool.model))
        self._progress.queues = len(self._queues)
        if self._queues:
            for problem in sorted(set(cluster_state.problems) - self._warned):
                self._progress.warn(problem)
            self._warned.update(cluster_state.problems)

    async def _queue(self, model: DeviceType) -> None:
        for problem in self._problems:
            try:
                await self._tune(problem, model)
            except NoResultError as error:
                self._fruitless.append(f"{problem} on {model.device.name}: {error}")
            except DeviceTypeGoneError:
                self._fruitless.append(f"{problem}: no {model.device.name} was left for {ABSENCE_S:.0f} s")
            except LostJobError as error:
                raise FarmError(f"the workers keep failing: {error}\n`farm doctor` checks a node.") from None
            except ExpressionError as error:
                raise FarmError(f"{problem.kernel.path}: constraints: {error}") from None

    async def _tune(self, problem: Problem, model: DeviceType) -> None:
        try:
            space = problem.space(model)
        except FarmError as misfit:
            self._misfits.setdefault(problem, []).append(misfit)
            return
        self._served.add(problem)
        async with self._workloads.use(problem):
            progress = TaskProgress(self._progress, self._request, str(problem), model.device)
            measurer = Measurer(self._client, problem, model, self._workloads)
            task = await identified(problem, model, measurer, self._storage, self._request.address is None)
            tuner = Tuner(self._request, problem, task, space, measurer, self._storage, progress)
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
