"""What the scheduler asks of the command that it serves: `tune`, `sweep` or `compile`."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from farm.records.device import DeviceType
from farm.records.errors import FarmError
from farm.search.space import Space
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem
from farm.tuning.device_use import DeviceUse
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.progress import Progress
from farm.tuning.workloads import Workloads
from farm.workers.executors import OpenExecutor

if TYPE_CHECKING:
    from farm.tuning.budget import Budget
    from farm.tuning.task import TuningTask


class Run(ABC):
    """One command's tasks, its kind of budget, and its way with failures. A hook that raises ends the run."""

    deadline = math.inf  # by which all work on devices ends
    absence_s = math.inf  # for which it waits for workers that are lost
    patience_s = math.inf  # for which it waits for a device model whose nodes have gone, or are held by other jobs
    wait_s: float | None = None  # for a first node, if the user has said
    error: FarmError | None = None  # once it is set, the tasks under way finish, and no others start

    def __init__(self, open_executor: OpenExecutor, progress: Progress, use: DeviceUse | None = None) -> None:
        self.open_executor, self.progress, self.use = open_executor, progress, use or DeviceUse()
        self.planned: dict[tuple[str, str], int] = {}  # how many tasks there are, by target and device type

    @property
    def left_s(self) -> float:
        return self.deadline - time.monotonic()

    async def prepare(self, workloads: Workloads) -> None:  # noqa: B027
        """Called while the workers start."""

    def unfinished(self, problems: Sequence[Problem], device_type: DeviceType) -> list[Problem]:
        """Those that may still need a task, in the order in which to start them."""
        return list(problems)

    def space(self, problem: Problem, device_type: DeviceType) -> Space:
        """Called on a thread, when the problem's turn is near. Raises `FarmError` if it does not suit the devices."""
        return problem.space(device_type)

    def on_unstarted(self, problems: Sequence[Problem], device_type: DeviceType, cause: str) -> None:  # noqa: B027
        """The run is over, and their turn never came."""

    @abstractmethod
    def wanted_device(self, kernel: Kernel) -> str | None:
        """As `--device` would name it."""

    @abstractmethod
    def task(
        self, client: ExecutorClient, workloads: Workloads, problem: Problem, device_type: DeviceType, space: Space
    ) -> "TuningTask | None":
        """None if the run has finished it already."""

    @abstractmethod
    def budget(self, client: ExecutorClient, device_type: DeviceType, tasks: int) -> "Budget":
        """For so many tasks of one device type."""

    @abstractmethod
    def on_no_workers(self, problems: Sequence[Problem], cause: str) -> None:
        """No device can be had for these, or none came back."""

    @abstractmethod
    def on_misfit(self, problem: Problem, error: FarmError) -> None:
        """It suits none of the devices."""

    @abstractmethod
    def on_failure(self, task: "TuningTask", error: Exception) -> None:
        """The task is out."""
