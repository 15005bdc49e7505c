"""The scheduler of `tune`, `sweep` and `compile`: an executor for a target, and a queue for each device type."""

import asyncio
import contextlib
import functools
import math
import shutil
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from farm.records.device import DeviceType
from farm.records.errors import FarmError
from farm.spec.problem import Problem
from farm.targets.selection import emulated_arch, no_device, picked
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.first_device import first_state
from farm.tuning.run import Run
from farm.tuning.workloads import Workloads
from farm.workers.executors.messages import ClusterState, Pool
from farm.workers.scratch import Scratch

_KEPT_BYTES = 8 << 30  # of data that no job is using, or a quarter of the free space
_RESTART_S = 3.0


class Queue(Protocol):
    """The work of one device type, as a `DeviceQueue` does it."""

    misfits: dict[Problem, FarmError]

    @property
    def has_advanced(self) -> bool: ...

    async def run(self) -> None: ...

    def close(self, is_final: bool) -> None: ...


MakeQueue = Callable[[ExecutorClient, Workloads, DeviceType, Sequence[Problem]], Queue]


class _ExecutorLostError(Exception):
    pass


async def _next_state(source: Callable[[], Awaitable[ClusterState]]) -> ClusterState:
    try:
        return await source()
    except FarmError as error:
        raise _ExecutorLostError(error) from None


class Scheduler:
    """Tunes problems of one target on every device type. After a lost cluster it starts again from the store."""

    def __init__(self, run: Run, problems: Sequence[Problem], make_queue: MakeQueue | None = None) -> None:
        self._make_queue = make_queue
        self._run, self._problems, self._target = run, problems, problems[0].kernel.target
        self._wanted = run.wanted_device(problems[0].kernel)
        self._emulate = emulated_arch(self._wanted, self._target)
        self._has_worked = False
        self._queues: dict[str, tuple[Queue, asyncio.Task[None]]] = {}  # of the present executor
        self._owed: dict[str, str] = {}  # the names of the device types that have had a queue, and are not done
        self._waits_until = math.inf  # for the workers, once they are lost
        self._warned: set[str] = set()
        self._waited = ""  # a line on a wait for a first node that was in vain

    async def run(self) -> None:
        """Raises `FarmError` if the executor never answered, for the store, and from the run's hooks."""
        while True:
            try:
                await self._run_on_one_executor()
                return
            except (_ExecutorLostError, OSError) as error:
                if not self._has_worked and self._run.left_s > 0:
                    raise FarmError(str(error)) from None
                if self._waits_until == math.inf or any(queue.has_advanced for queue, _ in self._queues.values()):
                    self._waits_until = time.monotonic() + self._run.absence_s
                self._queues = {}
                if self._left_s < 2 * _RESTART_S:
                    self._run.on_no_workers(self._problems, str(error))
                    return
                self._warn(f"{error}\nTuning goes on once the workers answer.")
                await asyncio.sleep(_RESTART_S)

    @property
    def _left_s(self) -> float:
        is_served = any(not task.done() for _, task in self._queues.values())
        return self._run.left_s if is_served else min(self._run.left_s, self._waits_until - time.monotonic())

    async def _run_on_one_executor(self) -> None:
        run = self._run
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(contextlib.closing(Scratch())).path
            try:
                client = ExecutorClient(
                    self._target, self._emulate, run.open_executor, folder, run.progress.warn, run.patience_s, run.use
                )
            except FarmError as error:
                raise _ExecutorLostError(error) from None
            stack.callback(client.close)
            kept_bytes = min(_KEPT_BYTES, shutil.disk_usage(folder).free // 4)
            workloads = stack.enter_context(contextlib.closing(Workloads(folder, client.forget, kept_bytes)))
            await run.prepare(workloads)
            await self._serve(client, workloads)
        if not self._has_worked:
            if run.left_s <= 0:
                run.on_no_workers(self._problems, "the time ran out before any device was there")
        elif absent := [name for key, name in self._owed.items() if key not in self._queues]:
            run.on_no_workers(self._problems, f"after the workers were lost, no {' or '.join(absent)} came back")
        self._report_misfits([queue for queue, _ in self._queues.values()])

    async def _serve(self, client: ExecutorClient, workloads: Workloads) -> None:
        """Give each device type that joins a queue, until all queues are done."""
        from farm.tuning.device_queue import DeviceQueue  # the search and the store load while the workers start

        make_queue: MakeQueue = self._make_queue or functools.partial(DeviceQueue, self._run)
        queues, is_final = self._queues, False
        watcher = asyncio.create_task(_next_state(lambda: self._first_state(client)))
        try:
            while self._left_s > 0 and (self._owed or not self._has_worked):
                awaited: list[asyncio.Task[Any]] = [watcher, *(task for _, task in queues.values() if not task.done())]
                done, _ = await asyncio.wait(awaited, timeout=self._left_s, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
                for key in [key for key, (_, task) in queues.items() if task in done]:
                    del self._owed[key]
                if watcher.done():
                    for key, pool in self._fitting(state := watcher.result()).items():
                        if key not in queues:
                            queue = make_queue(client, workloads, pool.device_type, self._problems)
                            queues[key] = queue, asyncio.create_task(queue.run())
                            self._owed[key] = pool.device_type.device.name
                            self._run.planned[self._target.key, key] = len(self._problems) - len(queue.misfits)
                    if not queues and not self._has_worked:
                        cause = f"{self._waited}{no_device(self._target.name, self._wanted, state)}"
                        self._run.on_no_workers(self._problems, cause)
                        return
                    self._has_worked, watcher = True, asyncio.create_task(_next_state(client.next_state))
            is_final = True
        finally:
            tasks = [watcher, *(task for _, task in queues.values())]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for queue, _ in queues.values():
                queue.close(is_final)

    async def _first_state(self, client: ExecutorClient) -> ClusterState:
        state, self._waited = await first_state(
            client, self._target, self._wanted, self._fitting, self._run.wait_s, self._warn
        )
        return state

    def _fitting(self, state: ClusterState) -> dict[str, Pool]:
        devices = picked(self._wanted, self._target, [pool.device_type.device for pool in state.pools.values()])
        pools = {key: pool for key, pool in state.pools.items() if pool.device_type.device in devices}
        for problem in state.problems if pools else ():
            self._warn(problem)
        return pools

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._run.progress.warn(text)

    def _report_misfits(self, queues: Sequence[Queue]) -> None:
        for problem in self._problems:
            misfits = [queue.misfits[problem] for queue in queues if problem in queue.misfits]
            if misfits and len(misfits) == len(queues):
                self._run.on_misfit(problem, misfits[0])
            else:
                for misfit in misfits:
                    self._warn(f"skipped on one device model: {misfit}")
