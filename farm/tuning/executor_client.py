"""An executor as coroutines see it: a job is a call to await."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path

from farm.records.errors import FarmError
from farm.records.job import Job
from farm.tuning.device_use import DeviceUse
from farm.workers.executors import OpenExecutor
from farm.workers.executors.messages import (
    Cancel,
    ClusterState,
    Done,
    Event,
    Fatal,
    Forget,
    Lost,
    Notice,
    Pool,
    Start,
    Submit,
)
from farm.workers.target import Target

ABSENCE_S = 120.0  # how long jobs wait for a device model whose last node has gone


class LostJobError(Exception):
    """The workers failed at a job again and again, through no fault of the candidate's."""


class DeviceTypeGoneError(Exception):
    """No device of the model is left."""


class ExecutorClient:
    """Starts an executor, and turns its events into results to await."""

    def __init__(
        self,
        target: Target,
        emulate: str | None,
        open_executor: OpenExecutor,
        folder: Path,
        warn: Callable[[str], None],
        absence_s: float = ABSENCE_S,
        use: DeviceUse | None = None,
    ) -> None:
        self._use, self._used_types = use or DeviceUse(), set[str]()
        self._loop, self._warn, self._absence_s = asyncio.get_running_loop(), warn, absence_s
        self._waiting: dict[int, tuple[str, asyncio.Future[Done]]] = {}
        self._absent: dict[str, asyncio.TimerHandle] = {}
        self._gone: set[str] = set()
        self._fatal: str | None = None
        self._unseen: ClusterState | None = None
        self._news = asyncio.Event()
        self.pools: dict[str, Pool] = {}  # as each was last seen
        self._tickets = itertools.count()
        self._executor = open_executor(Start(target, emulate, folder), self._deliver)

    async def next_state(self) -> ClusterState:
        """The cluster's state, once it differs from the one that this last returned."""
        await self._news.wait()
        if self._fatal is not None:
            raise FarmError(self._fatal)
        self._news.clear()
        assert self._unseen is not None
        return self._unseen

    def devices(self, device_type: str) -> int:
        """How many it has just now."""
        return 0 if device_type in self._absent else self.pools[device_type].devices

    def forget(self, workload_key: str) -> None:
        self._executor.send(Forget(workload_key))

    def close(self) -> None:
        self._used_types.clear()
        self._count_held()
        self._executor.close()

    async def run(self, device_type: str, job: Job, kernel: str = "") -> Done:
        """The time on a device is counted as the `kernel`'s."""
        if device_type in self._gone:
            raise DeviceTypeGoneError
        if device_type not in self._used_types:
            self._used_types.add(device_type)
            self._count_held()
        future: asyncio.Future[Done] = self._loop.create_future()
        self._waiting[ticket := next(self._tickets)] = (device_type, future)
        self._executor.send(Submit(ticket, device_type, job))
        try:
            if (done := await future).device is not None:
                self._use.add_job(done.device, self._name_of(device_type), kernel, done.seconds)
            return done
        finally:
            if self._waiting.pop(ticket, None):
                self._executor.send(Cancel(ticket))

    def _deliver(self, event: Event) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._handle, event)

    def _handle(self, event: Event) -> None:
        match event:
            case Done() | Lost() if event.ticket in self._waiting:
                _, future = self._waiting.pop(event.ticket)
                if future.done():
                    return
                if isinstance(event, Done):
                    future.set_result(event)
                else:
                    future.set_exception(LostJobError(event.reason))
            case Notice():
                self._warn(event.text)
            case Fatal():
                self._fatal = self._fatal or event.text
                self._news.set()
            case ClusterState():
                self._follow(event)

    def _follow(self, cluster_state: ClusterState) -> None:
        for device_type in self.pools.keys() - cluster_state.pools.keys() - self._absent.keys():
            self._absent[device_type] = self._loop.call_later(min(self._absence_s, 1e9), self._give_up, device_type)
        for device_type in self._absent.keys() & cluster_state.pools.keys():
            self._absent.pop(device_type).cancel()
            self._gone.discard(device_type)
        self.pools.update(cluster_state.pools)
        self._unseen = cluster_state
        self._count_held()
        self._news.set()

    def _name_of(self, device_type: str) -> str:
        return self.pools[device_type].device_type.device.name

    def _count_held(self) -> None:
        """A machine's devices of the types that the run has no job for are not the run's."""
        held = self._unseen.held if self._unseen else {}
        self._use.hold(self, {device: self._name_of(its) for device, its in held.items() if its in self._used_types})

    def _give_up(self, device_type: str) -> None:
        self._gone.add(device_type)
        for its_type, future in self._waiting.values():
            if its_type == device_type and not future.done():
                future.set_exception(DeviceTypeGoneError())
