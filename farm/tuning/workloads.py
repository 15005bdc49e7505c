"""Each shape's data, made when a task first needs it and removed when it is no longer worth its room."""

import asyncio
import contextlib
import shutil
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from pathlib import Path

from farm.records.kernel import Workload
from farm.spec.problem import Problem
from farm.workers.data import DataMaker, Made, Varied

Variant = tuple[str, int]  # a data set's name, and a jitter

_SHARE_OF_DISK = 0.25  # of the free space, for one shape's other data sets
_MOST_KEPT = 500  # shapes whose data no task is using, however small it is


def make_workload(problem: Problem, maker: DataMaker) -> Made:
    with problem.kernel.blamed():
        workload = Workload(uuid.uuid4().hex, problem.args, problem.method)
        return maker.make(workload, problem.data_source)


def _size(problem: Problem) -> int:
    return sum(arg.nbytes * (arg.has_data + arg.is_output) for arg in problem.args)


class Workloads:
    """The data of a run's shapes. Up to `kept_bytes` of the data that no task is using stays."""

    def __init__(self, folder: Path, forget: Callable[[str], None], kept_bytes: int = 0) -> None:
        self._folder, self._forget, self._kept_bytes = folder, forget, kept_bytes
        self._idle: dict[Problem, int] = {}  # bytes; the longest unused first
        self._maker = DataMaker(folder)
        self._made: dict[Problem, asyncio.Future[Made]] = {}
        self._users: Counter[Problem] = Counter()
        # Each variant is made with others, as one batch.
        self._batches: dict[Problem, dict[Variant, asyncio.Future[list[Varied]]]] = defaultdict(dict)
        self._checking: Counter[Problem] = Counter()
        self._room_bytes = _SHARE_OF_DISK * shutil.disk_usage(folder).free

    def prepare(self, problem: Problem) -> asyncio.Future[Made]:
        """Start making the data now, in the background."""
        if problem not in self._made:
            self._made[problem] = asyncio.get_running_loop().run_in_executor(None, make_workload, problem, self._maker)
        return self._made[problem]

    @contextlib.asynccontextmanager
    async def use(self, problem: Problem) -> AsyncIterator[Made]:
        self._users[problem] += 1
        self._idle.pop(problem, None)
        try:
            yield await asyncio.shield(self.prepare(problem))
        finally:
            self._users[problem] -= 1
            if not self._users[problem]:
                self._put_aside(problem)

    def room(self, problem: Problem) -> int:
        """For how many of its other data sets at once."""
        return max(1, int(self._room_bytes // _size(problem)))

    @contextlib.asynccontextmanager
    async def use_varied(self, problem: Problem, wanted: Sequence[Variant]) -> AsyncIterator[Mapping[Variant, Varied]]:
        """Within `use`."""
        batches, usual = self._batches[problem], self._made[problem].result()
        if len(batches.keys() | wanted) > self.room(problem) and not self._checking[problem]:
            self._drop_varied(problem, batches.keys() - wanted)
        if new := [each for each in wanted if each not in batches or _has_failed(batches[each])]:
            arguments = (usual, new, problem.data_source)
            batch = asyncio.get_running_loop().run_in_executor(None, self._maker.vary, *arguments)
            batches.update(dict.fromkeys(new, batch))
        self._checking[problem] += 1
        try:
            yield {each: _picked(await asyncio.shield(batches[each]), each) for each in wanted}
        finally:
            self._checking[problem] -= 1

    def is_ready(self, problem: Problem) -> bool:
        return problem in self._made and self._made[problem].done()

    def _put_aside(self, problem: Problem) -> None:
        if not (made := self._made[problem]).done() or made.cancelled():
            return
        if made.exception():
            del self._made[problem]
            return
        self._idle[problem] = _size(problem) * (1 + len(self._batches[problem]))
        # However large the last one is, a task that goes on must not have it made anew for each candidate.
        while len(self._idle) > _MOST_KEPT or (sum(self._idle.values()) > self._kept_bytes and len(self._idle) > 1):
            del self._idle[oldest := next(iter(self._idle))]
            self._drop_varied(oldest, list(self._batches[oldest]))
            self._remove(self._made.pop(oldest).result().workload)
            del self._batches[oldest], self._users[oldest], self._checking[oldest]

    def _drop_varied(self, problem: Problem, variants: Iterable[Variant]) -> None:
        for variant in variants:

            def remove(batch: asyncio.Future[list[Varied]], variant: Variant = variant) -> None:
                if not _has_failed(batch):
                    self._remove(_picked(batch.result(), variant).workload)

            self._batches[problem].pop(variant).add_done_callback(remove)

    def _remove(self, workload: Workload) -> None:
        self._forget(workload.key)
        shutil.rmtree(self._folder / workload.key, ignore_errors=True)

    def close(self) -> None:
        for batches in self._batches.values():
            for batch in batches.values():
                batch.cancel()
        for made in self._made.values():
            made.cancel()
        self._maker.close()


def _has_failed(batch: asyncio.Future[list[Varied]]) -> bool:
    return batch.done() and (batch.cancelled() or batch.exception() is not None)


def _picked(batch: Sequence[Varied], variant: Variant) -> Varied:
    return next(each for each in batch if (each.workload.data_set, each.workload.jitter) == variant)
