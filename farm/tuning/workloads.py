"""Each shape's data, made when a task first needs it and removed when the last is done with it."""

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
        maker.make(workload, (kernel.reference.path, kernel.reference.function) if kernel.reference else None)
    return workload


class Workloads:
    def __init__(self, folder: Path, forget: Callable[[str], None]) -> None:
        self._folder, self._forget = folder, forget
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
        workload = await asyncio.shield(self.prepare(problem))
        try:
            yield workload
        finally:
            self._users[problem] -= 1
            if not self._users[problem]:
                del self._made[problem]
                self._forget(workload.key)
                shutil.rmtree(self._folder / workload.key, ignore_errors=True)

    def close(self) -> None:
        for future in self._made.values():
            future.cancel()
        self._maker.close()
