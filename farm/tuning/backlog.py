"""The tasks of a device queue that have not started. Until its turn is near, a task is only a kernel and a shape."""

import asyncio
from collections.abc import Callable, Sequence

from farm.records.device import DeviceType
from farm.records.errors import FarmError
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.run import Run
from farm.tuning.task import TuningTask
from farm.tuning.workloads import Workloads

_PREPARING = 4  # kernels whose next task is made ready ahead of its start


class Backlog:
    """Makes the next tasks' spaces and data in the background, since a reference may be slow, or hang."""

    def __init__(
        self,
        run: Run,
        client: ExecutorClient,
        workloads: Workloads,
        device_type: DeviceType,
        problems: Sequence[Problem],
        wake: Callable[[], None],
    ) -> None:
        self._run, self._client, self._workloads, self._device_type = run, client, workloads, device_type
        self._wake, self._untouched = wake, run.unfinished(problems, device_type)
        self._next: dict[Kernel, tuple[Problem, asyncio.Task[TuningTask | None]]] = {}
        self._is_filled = False
        self.misfits: dict[Problem, FarmError] = {}

    def __len__(self) -> int:
        return len(self._untouched) + len(self._next)

    @property
    def problems(self) -> list[Problem]:
        return [*(problem for problem, _ in self._next.values()), *self._untouched]

    @property
    def is_preparing(self) -> bool:
        return any(not preparation.done() for _, preparation in self._next.values())

    def first_ready(self) -> TuningTask | None:
        """It stays until it is `remove`d."""
        ready = None
        for kernel, (_, preparation) in list(self._next.items()):
            if preparation.done() and (task := preparation.result()):
                ready = ready or task
            elif preparation.done():
                self.remove(kernel)
        self._fill()
        return ready

    def remove(self, kernel: Kernel) -> None:
        del self._next[kernel]
        self._is_filled = False

    def close(self) -> None:
        for _, preparation in self._next.values():
            preparation.cancel()

    def _fill(self) -> None:
        for problem in () if self._is_filled else list(self._untouched):
            if len(self._next) == _PREPARING:
                break
            if problem.kernel not in self._next:
                self._untouched.remove(problem)
                self._next[problem.kernel] = problem, (preparation := asyncio.create_task(self._prepare(problem)))
                preparation.add_done_callback(lambda _: self._wake())
        self._is_filled = True

    async def _prepare(self, problem: Problem) -> TuningTask | None:
        try:
            space = await asyncio.to_thread(self._run.space, problem, self._device_type)
        except FarmError as misfit:
            self.misfits[problem] = misfit.with_traceback(None)
            if (key := (problem.kernel.target.key, self._device_type.key)) in self._run.planned:
                self._run.planned[key] -= 1
            return None
        if task := self._run.task(self._client, self._workloads, problem, self._device_type, space):
            await asyncio.wait([self._workloads.prepare(problem)])  # the task's start meets any error
        return task
