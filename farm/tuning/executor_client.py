"""An executor as coroutines see it: a job is a call to await."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable
from pathlib import Path

from farm.records.errors import FarmError
from farm.records.job import Job
from farm.text.formatting import duration_text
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
    Seek,
    Start,
    Submit,
)
from farm.workers.target import Target

ABSENCE_S = 120.0  # how long jobs wait for workers that are lost


class LostJobError(Exception):
    """The workers failed at a job again and again, through no fault of the candidate's."""


class DeviceTypeGoneError(Exception):
    """No device of the model is left, or none can be had."""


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
        self.pools: dict[str, Pool] = {}  # what is within reach of each, as it was last seen
        self._tickets = itertools.count()
        self._executor = open_executor(Start(target, emulate, folder), self._deliver)

    async def next_state(self) -> ClusterState:
        """The cluster's state, once it differs from the one that this last returned."""
        await self._news.wait()
        if self._fatal is not None:
            raise FarmError(self._fatal)
        self._news.clear()
        return self.state

    @property
    def state(self) -> ClusterState:
        """The latest."""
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
        done = await self._answer(device_type, Submit(next(self._tickets), device_type, job))
        if done.device is not None:
            self._use.add_job(done.device, self._name_of(device_type), kernel, done.seconds)
        return done

    async def seek(self, is_gpu: bool, accelerator: str | None) -> None:
        """Returns once the cluster has such a node, which its autoscaler is asked for, and `state` tells of it."""
        await self._answer("", Seek(next(self._tickets), is_gpu, accelerator))

    async def _answer(self, device_type: str, request: Submit | Seek) -> Done:
        future: asyncio.Future[Done] = self._loop.create_future()
        self._waiting[request.ticket] = (device_type, future)
        self._executor.send(request)
        try:
            return await future
        finally:
            if self._waiting.pop(request.ticket, None):
                self._executor.send(Cancel(request.ticket))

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
        self.pools |= {**cluster_state.pools, **cluster_state.within_reach}
        present = cluster_state.pools.keys() - cluster_state.awaited
        for device_type in self.pools.keys() - present - self._absent.keys():
            self._absent[device_type] = self._loop.call_later(min(self._absence_s, 1e9), self._give_up, device_type)
            if any(its_type == device_type for its_type, _ in self._waiting.values()):
                limit = f" up to {duration_text(self._absence_s)}" if self._absence_s < math.inf else ""
                cause = "other jobs hold what it needs" if device_type in cluster_state.pools else "no node has one now"
                self._warn(f"waiting{limit} for {self._name_of(device_type)}: {cause}")
        for device_type in self._absent.keys() & present:
            self._absent.pop(device_type).cancel()
            self._gone.discard(device_type)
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
