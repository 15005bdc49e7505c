"""Each shape's data, made when a task first needs it and removed when it is no longer worth its room."""

import asyncio
import contextlib
import shutil
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from farm.spec.problem import Problem
from records.kernel import Workload
from workers.data import DataMaker


def make_workload(problem: Problem, maker: DataMaker) -> Workload:
    kernel = problem.kernel
    workload = Workload(uuid.uuid4().hex, problem.args, kernel.method)
    with kernel.blamed():
        maker.make(
            workload, (kernel.reference.path, kernel.reference.function) if kernel.reference else None, problem.operator
        )
    return workload


class Workloads:
    """Up to `kept_bytes` of the data that no task is using stays for the next that does."""

    def __init__(self, folder: Path, forget: Callable[[str], None], kept_bytes: int = -1) -> None:
        self._folder, self._forget, self._kept_bytes = folder, forget, kept_bytes
        self._idle: dict[Problem, int] = {}  # bytes; the longest unused first
        self._maker = DataMaker(folder)
        self._made: dict[Problem, asyncio.Future[Workload]] = {}
        self._users: Counter[Problem] = Counter()

    def prepare(self, problem: Problem) -> asyncio.Future[Workload]:
        """Start making the data now, in the background."""
        if problem not in self._made:
            self._made[problem] = asyncio.get_running_loop().run_in_executor(None, make_workload, problem, self._maker)
        return self._made[problem]

    @contextlib.asynccontextmanager
    async def use(self, problem: Problem) -> AsyncIterator[Workload]:
        self._users[problem] += 1
        self._idle.pop(problem, None)
        try:
            yield await asyncio.shield(self.prepare(problem))
        finally:
            self._users[problem] -= 1
            if not self._users[problem]:
                self._put_aside(problem)

    def is_ready(self, problem: Problem) -> bool:
        return problem in self._made and self._made[problem].done()

    def _put_aside(self, problem: Problem) -> None:
        if not (made := self._made[problem]).done() or made.cancelled():
            return
        if made.exception():
            del self._made[problem]
            return
        self._idle[problem] = sum(arg.nbytes for arg in problem.args)
        # However large the last one is, a task that goes on must not have it made anew for each candidate.
        while sum(self._idle.values()) > self._kept_bytes and len(self._idle) > (self._kept_bytes >= 0):
            del self._idle[oldest := next(iter(self._idle))]
            self._forget(key := self._made.pop(oldest).result().key)
            shutil.rmtree(self._folder / key, ignore_errors=True)

    def close(self) -> None:
        for future in self._made.values():
            future.cancel()
        self._maker.close()
