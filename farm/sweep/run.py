"""A sweep as the scheduler sees it."""

import traceback
from collections import defaultdict
from collections.abc import Sequence

from farm.records.device import DeviceType
from farm.records.errors import FarmError
from farm.records.task import task_key
from farm.search.expression import ExpressionError
from farm.search.space import Space
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem
from farm.sweep.budget import SharedBudget
from farm.sweep.context import SweepContext
from farm.sweep.retry import RetryingMeasurer
from farm.sweep.task import SweepTask
from farm.text.formatting import counted
from farm.tuning.executor_client import ExecutorClient, LostJobError
from farm.tuning.run import Run
from farm.tuning.task import TuningTask
from farm.tuning.workloads import Workloads
from farm.workers.executors import OpenExecutor


class SweepRun(Run):
    """Nobody watches a sweep, so no failure ends it: each is noted, and the other tasks go on.

    Lost workers are waited for until the deadline, since they may be rebooting.
    """

    def __init__(self, context: SweepContext, open_executor: OpenExecutor) -> None:
        super().__init__(open_executor, context.progress, context.use)
        self._context, self.deadline = context, context.deadline
        self.wait_s = context.config.resources.wait_s if context.address else None

    def wanted_device(self, kernel: Kernel) -> str | None:
        return self._context.config.device_for(kernel)

    def unfinished(self, problems: Sequence[Problem], device_type: DeviceType) -> list[Problem]:
        """If there is not time for all, those that the last sweep left out go first."""
        storage, done = self._context.storage, self._context.storage.done()
        last_runs = {} if self._context.config.weights else storage.last_runs(device_type.device.name)
        keys = {
            each: task_key(each.kernel.spec.name, each.kernel.version, each.shape, device_type) for each in problems
        }
        return sorted(
            (each for each in problems if keys[each] not in done), key=lambda each: last_runs.get(keys[each], 0)
        )

    def space(self, problem: Problem, device_type: DeviceType) -> Space:
        try:
            if not problem.is_checked:
                problem.check()
                problem.require_room_here(self._context.config.on_this_machine)
            return problem.space(device_type)
        except FarmError:
            problem.release()
            raise

    def task(
        self, client: ExecutorClient, workloads: Workloads, problem: Problem, device_type: DeviceType, space: Space
    ) -> SweepTask:
        return SweepTask(self._context, RetryingMeasurer(client, problem, device_type, workloads), space)

    def budget(self, client: ExecutorClient, device_type: DeviceType, tasks: int) -> SharedBudget:
        return SharedBudget(self._context, client, device_type, tasks)

    def on_no_workers(self, problems: Sequence[Problem], cause: str) -> None:
        for label in dict.fromkeys(str(problem.kernel.path or self._context.config.path) for problem in problems):
            self._context.problem(label, label, f"{label}: {cause}")

    def on_misfit(self, problem: Problem, error: FarmError) -> None:
        self._context.problem(str(problem), problem.kernel.label, str(error))

    def on_unstarted(self, problems: Sequence[Problem], device_type: DeviceType, cause: str) -> None:
        by_spec = defaultdict[str, list[Problem]](list)
        for problem in problems:
            by_spec[problem.kernel.label].append(problem)
        for label, (first, *others) in by_spec.items():
            task = f"{first} on {device_type.device.name}"
            more = f", and so it was for {counted(len(others), 'more shape')}" if others else ""
            message = f"{label}: {task}: {cause} before it had a result{more}"
            self._context.problem(f"{task} {device_type.key}", label, message)

    def on_failure(self, task: TuningTask, error: Exception) -> None:
        label = task.problem.kernel.label
        if isinstance(error, FarmError | LostJobError | ExpressionError):
            prefix = {LostJobError: "the workers keep failing: ", ExpressionError: "constraints: "}.get(type(error), "")
            message = f"{prefix}{error}".removeprefix(f"{label}: ")
        else:
            message = f"a bug in kernelfarm:\n{''.join(traceback.format_exception(error))}"
        self._context.problem(f"{task} {task.record.device_type.key}", label, f"{label}: {task}: {message}")
