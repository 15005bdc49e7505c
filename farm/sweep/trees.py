"""The end of a sweep that has kernels with `dynamic`: each range's tree is fitted to the trials, and checked."""

import asyncio
import dataclasses
import functools
import random
from collections.abc import Sequence
from typing import Any

from farm.db.database import StoreError
from farm.db.run_storage import RunStorage
from farm.records.device import DeviceType
from farm.records.errors import FarmError
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem
from farm.sweep.config import SweepConfig
from farm.sweep.context import SweepContext
from farm.sweep.run import SweepRun
from farm.text.formatting import first_few
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.ranges.queue import RangeQueue
from farm.tuning.ranges.range_tuner import Command
from farm.tuning.ranges.site import together
from farm.tuning.scheduler import Scheduler
from farm.tuning.workloads import Workloads
from farm.workers.executors import OpenExecutor

_SHARE, _LEAST_S, _MOST_SHARE = 0.2, 60.0, 0.4  # of the sweep's time: as a rule, and if that is too little


def time_for_trees(config: SweepConfig, sweep_s: float) -> float:
    """It grows with the share of the tasks that are of ranges."""
    is_dynamic = [bool(each.kernel.dynamic) for its in config.problems.values() for each in its]
    if not any(is_dynamic):
        return 0
    return min(max(_SHARE * sweep_s * sum(is_dynamic) / len(is_dynamic), _LEAST_S), _MOST_SHARE * sweep_s)


class TreeRun(SweepRun):
    """Follows the sweep's own run, which has told of the specs that have no device, or suit none."""

    def __init__(self, context: SweepContext, open_executor: OpenExecutor, deadline: float) -> None:
        super().__init__(context, open_executor)
        self.deadline = deadline
        self.trees: list[dict[str, Any]] = []  # for the summary
        self._tried: set[tuple[Kernel, str]] = set()  # with a device type

    async def fit(self, target: str, device_types: set[str]) -> None:
        """For the kernels of one target, which the sweep has tuned on those device types."""
        if not (problems := [each for each in self._context.config.problems[target] if each.kernel.dynamic]):
            return
        try:
            await Scheduler(self, problems, functools.partial(_TreeQueue, self)).run()
        except StoreError:
            raise
        except FarmError as error:  # the sweep's findings must still come out
            self.progress.warn(str(error))
        kernels = dict.fromkeys(each.kernel for each in problems)
        if left := [its.spec.name for its in kernels if any((its, key) not in self._tried for key in device_types)]:
            self.progress.warn(
                f"no tree was fitted in time for {first_few(left, separator=', ')}; "
                "give the sweep more time, or run `farm tune` before you export"
            )

    async def fit_kernel(
        self, client: ExecutorClient, workloads: Workloads, device_type: DeviceType, problems: Sequence[Problem]
    ) -> None:
        context, kernel, outcome = self._context, problems[0].kernel, "interrupted"
        if (kernel, device_type.key) in self._tried:  # before the cluster was lost
            return
        search, name = dataclasses.replace(context.options, trials=0), kernel.spec.name
        stored = {"trials": 0, "address": context.address, "policy": search.policy and search.policy.name}
        storage = RunStorage(context.database, name, search.strategy_name, search.seed, stored, context.storage.id)
        command = Command(self, search, lambda: storage, lambda _: None, context.address is None, False, only_fits=True)
        queue = RangeQueue(command, {}, client, workloads, device_type, problems)
        try:
            await queue.run()
            outcome = "done"
        except StoreError:
            raise
        except FarmError as error:
            outcome = "error"
            context.problem(f"tree {kernel.label} {device_type.key}", kernel.label, f"{kernel.label}: {error}")
        finally:
            storage.end(outcome)
            self.trees += [
                {"kernel": name, "device": device_type.device.name, "dynamic": each.tree.dynamic}
                | {"shape": each.tree.shape, "binaries": len(each.binaries), "expected_loss": each.expected_loss}
                for each in queue.results
            ]
        self._tried.add((kernel, device_type.key))

    def on_no_workers(self, problems: Sequence[Problem], cause: str) -> None:
        self.progress.warn(cause)


class _TreeQueue:
    """Fits one kernel's trees for each device. If there is not time for all, chance decides which wait a night."""

    has_advanced = False

    def __init__(
        self,
        run: TreeRun,
        client: ExecutorClient,
        workloads: Workloads,
        device_type: DeviceType,
        problems: Sequence[Problem],
    ) -> None:
        self._fit = functools.partial(run.fit_kernel, client, workloads, device_type)
        self._turns = asyncio.Semaphore(max(client.pools[device_type.key].devices, 1))
        self._problems: dict[Kernel, list[Problem]] = {}
        self.misfits: dict[Problem, FarmError] = {}
        for problem in problems:
            self._problems.setdefault(problem.kernel, []).append(problem)

    async def run(self) -> None:
        async def in_turn(problems: Sequence[Problem]) -> None:
            async with self._turns:
                await self._fit(problems)

        await together(list(map(in_turn, random.Random().sample(list(self._problems.values()), len(self._problems)))))

    def close(self, is_final: bool) -> None:
        """Each kernel has closed its own tasks."""
