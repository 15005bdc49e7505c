"""One target's part of a sweep: its executor, with a queue for each device model, started again if it is lost."""

import asyncio
import contextlib
import math
import shutil
from collections.abc import Sequence
from typing import Any

from farm.records.errors import FarmError
from farm.spec.problem import Problem
from farm.sweep.context import Context
from farm.sweep.device_queue import DeviceQueue
from farm.targets.selection import matches, no_device
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.workloads import Workloads
from farm.workers.executors.messages import ClusterState, Pool
from farm.workers.scratch import Scratch

_KEPT_BYTES = 8 << 30  # of data that no job is using, or a quarter of the free space
_RESTART_S = 3.0


class _ExecutorLostError(Exception):
    pass


class Scheduler:
    def __init__(self, context: Context, target: str, emulate: str | None, problems: Sequence[Problem]) -> None:
        self._context, self._target, self._emulate, self._problems = context, target, emulate, problems
        self._wanted = context.sweep_config.device_for(problems[0].kernel)
        self._has_worked = False
        self._owed: dict[str, str] = {}  # the names of the models that have had a queue, and are not done
        self._warned: set[str] = set()

    async def run(self) -> None:
        """Raises `FarmError` if the executor never answered, or for the store. The rest are the context's problems."""
        context = self._context
        while True:
            try:
                await self._run_on_one_executor()
                return
            except (_ExecutorLostError, OSError) as error:
                if not self._has_worked and context.left_s > 0:
                    raise FarmError(str(error)) from None
                if context.left_s < 2 * _RESTART_S:
                    self._give_up(str(error))
                    return
                self._warn(f"{error}\nThe sweep goes on once the workers answer.")
                await asyncio.sleep(_RESTART_S)

    async def _run_on_one_executor(self) -> None:
        context, queues = self._context, dict[str, tuple[DeviceQueue, asyncio.Task[None]]]()
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(contextlib.closing(Scratch())).path
            try:
                # A model whose nodes have gone is waited for until the deadline: they may be rebooting.
                client = ExecutorClient(
                    self._target, self._emulate, context.address, folder, context.progress.warn, math.inf
                )
            except FarmError as error:
                raise _ExecutorLostError(error) from None
            stack.callback(client.close)
            kept_bytes = min(_KEPT_BYTES, shutil.disk_usage(folder).free // 4)
            workloads = stack.enter_context(contextlib.closing(Workloads(folder, client.forget, kept_bytes)))
            watcher, is_final = asyncio.create_task(self._next_state(client)), False
            try:
                while context.left_s > 0 and (self._owed or not self._has_worked):
                    awaited: list[asyncio.Task[Any]] = [watcher, *(t for _, t in queues.values() if not t.done())]
                    done, _ = await asyncio.wait(awaited, timeout=context.left_s, return_when=asyncio.FIRST_COMPLETED)
                    for task in done:
                        task.result()
                    self._owed = {
                        key: name for key, name in self._owed.items() if not (key in queues and queues[key][1].done())
                    }
                    if watcher.done():
                        for key, pool in self._fitting(cluster_state := watcher.result()).items():
                            if key not in queues:
                                queue = DeviceQueue(context, client, workloads, pool.model, self._problems)
                                queues[key] = queue, asyncio.create_task(queue.run())
                                self._owed[key] = pool.model.device.name
                        if not queues and not self._has_worked:
                            self._give_up(str(no_device(self._target, self._wanted, cluster_state)))
                            return
                        self._has_worked, watcher = True, asyncio.create_task(self._next_state(client))
                is_final = True
            finally:
                tasks = [watcher, *(task for _, task in queues.values())]
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
                for queue, _ in queues.values():
                    queue.close(is_final)
        if not self._has_worked:
            self._give_up("the sweep's time ran out before any device was there")
        elif absent := [name for key, name in self._owed.items() if key not in queues]:
            self._give_up(f"after the workers were lost, no {' or '.join(absent)} came back")
        self._report_misfits([queue for queue, _ in queues.values()])

    @staticmethod
    async def _next_state(client: ExecutorClient) -> ClusterState:
        try:
            return await client.next_state()
        except FarmError as error:
            raise _ExecutorLostError(error) from None

    def _fitting(self, cluster_state: ClusterState) -> dict[str, Pool]:
        devices = {key: pool.model.device for key, pool in cluster_state.pools.items()}
        pools = {
            key: cluster_state.pools[key]
            for key, each in devices.items()
            if matches(self._wanted, each.kind, each.name)
        }
        for problem in cluster_state.problems if pools else ():
            self._warn(problem)
        return pools

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._context.progress.warn(text)

    def _give_up(self, cause: str) -> None:
        for path in dict.fromkeys(problem.kernel.path for problem in self._problems):
            self._context.problem(str(path), path, f"{path}: {cause}")

    def _report_misfits(self, queues: Sequence[DeviceQueue]) -> None:
        for problem in self._problems:
            misfits = [queue.misfits[problem] for queue in queues if problem in queue.misfits]
            if misfits and len(misfits) == len(queues):
                self._context.problem(str(problem), problem.kernel.path, str(misfits[0]))
            else:
                for misfit in misfits:
                    self._warn(f"skipped on one device model: {misfit}")
