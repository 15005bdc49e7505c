"""A sweep as the scheduler sees it."""

import traceback
from collections.abc import Sequence

from farm.records.device import DeviceType
from farm.records.errors import FarmError
from farm.search.expression import ExpressionError
from farm.search.space import Space
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem
from farm.sweep.budget import SharedBudget
from farm.sweep.context import SweepContext
from farm.sweep.retry import RetryingMeasurer
from farm.sweep.task import SweepTask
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

    def wanted_device(self, kernel: Kernel) -> str | None:
        return self._context.config.device_for(kernel)

    def task(
        self, client: ExecutorClient, workloads: Workloads, problem: Problem, device_type: DeviceType, space: Space
    ) -> SweepTask | None:
        if self._context.storage.is_done(problem.task(device_type)):
            return None
        return SweepTask(self._context, RetryingMeasurer(client, problem, device_type, workloads), space)

    def budget(self, client: ExecutorClient, device_type: DeviceType, tasks: Sequence[TuningTask]) -> SharedBudget:
        return SharedBudget(self._context, client, device_type, tasks)

    def on_no_workers(self, problems: Sequence[Problem], cause: str) -> None:
        for label in dict.fromkeys(str(problem.kernel.path or self._context.config.path) for problem in problems):
            self._context.problem(label, label, f"{label}: {cause}")

    def on_misfit(self, problem: Problem, error: FarmError) -> None:
        self._context.problem(str(problem), problem.kernel.label, str(error))

    def on_failure(self, task: TuningTask, error: Exception) -> None:
        label = task.problem.kernel.label
        if isinstance(error, FarmError | LostJobError | ExpressionError):
            prefix = {LostJobError: "the workers keep failing: ", ExpressionError: "constraints: "}.get(type(error), "")
            message = f"{prefix}{error}".removeprefix(f"{label}: ")
        else:
            message = f"a bug in kernelfarm:\n{''.join(traceback.format_exception(error))}"
        self._context.problem(f"{task} {task.record.device_type.key}", label, f"{label}: {task}: {message}")
