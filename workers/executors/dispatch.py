"""Hands one target's jobs to workers, and queues again what a lost worker held."""

import dataclasses
import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from farm.records.device import DeviceId
from farm.records.job import BuildJob, CheckJob, DigestJob, MeasureJob
from farm.workers.executors import demand
from farm.workers.executors.holding import Holding, Use
from farm.workers.executors.inbox import Inbox
from farm.workers.executors.membership import Membership
from farm.workers.executors.messages import (
    Cancel,
    ClusterState,
    Done,
    Event,
    Forget,
    Lost,
    Release,
    Request,
    Seek,
    Start,
    Submit,
)
from farm.workers.executors.survey import Cluster
from farm.workers.executors.worker import Place, WorkerDiedError, WorkerState, reason_for, soundest

ATTEMPTS = 4  # for one job
_STRAGGLER_S = 10.0  # how long the first cluster state waits for slow nodes, once it has a device
_STARVED_S = 5.0  # after which the coordinator hears that a device type's jobs cannot be given a place
_METHODS = {BuildJob: "build", DigestJob: "digest", MeasureJob: "measure", CheckJob: "verify"}
_serials = itertools.count()


@dataclass(eq=False)
class _Job:
    request: Submit
    line: "Line"
    serial: int = field(default_factory=_serials.__next__)
    attempts: int = 0


@dataclass(eq=False)
class _Running:
    job: _Job
    place: Place
    use: Use
    began: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Line:
    """Jobs that wait for the same kind of place, the oldest first."""

    device_type: str
    threads: int | None  # None for builds
    jobs: dict[int, _Job] = field(default_factory=dict)  # by ticket

    def __len__(self) -> int:
        return len(self.jobs)

    @property
    def head(self) -> int:
        return next(iter(self.jobs.values())).serial


class Dispatcher:
    """It belongs to the thread of a `DispatchLoop`."""

    def __init__(
        self,
        start: Start,
        cluster: Cluster,
        inbox: Inbox,
        holding_of: Callable[[str], Holding],
        deliver: Callable[[Event], None],
    ) -> None:
        self._inbox, self._deliver, self._most_devices = inbox, deliver, start.most_devices or math.inf
        self.members = Membership(start, cluster, inbox, holding_of, deliver, self._on_loss, self._announce)
        self.lines: dict[tuple[str, int | None], Line] = {}
        self._jobs: dict[int, _Job] = {}
        self._running: dict[_Running, None] = {}
        self._on_devices = Counter[str]()  # running jobs, by device type
        self._seeks: dict[int, Seek] = {}
        self._starved_since: dict[str, float] = {}
        self._cluster_state: ClusterState | None = None
        self._began = time.monotonic()

    def on_request(self, request: Request) -> None:
        match request:
            case Submit(job=work):
                kind = request.device_type, None if isinstance(work, BuildJob | DigestJob) else work.threads
                line = self.lines.setdefault(kind, Line(*kind))
                line.jobs[request.ticket] = self._jobs[request.ticket] = _Job(request, line)
            case Seek():
                self._seeks[request.ticket] = request
                self._announce()
            case Cancel():
                self._seeks.pop(request.ticket, None)
                if job := self._jobs.pop(request.ticket, None):
                    self._cancel(job)
            case Forget():
                for worker in self.members.workers():
                    worker.call("forget", request.workload)
            case Release():
                for worker in self.members.workers():
                    worker.call("release")

    def close(self) -> list[threading.Thread]:
        """Returns the threads that stop its workers."""
        for running in list(self._running):
            self._end(running)
        return self.members.close()

    def start_next(self, line: Line) -> bool:
        """Whether there was a place for the line's first job."""
        if line.threads is None:
            places = self.members.builders.get(line.device_type, [])  # with none, it waits for a node of its model
        elif self._on_devices[line.device_type] >= self._most_devices:
            return False
        elif places := self.members.devices.get(line.device_type, []):
            places = places if line.threads == 1 else [p for p in places if p.device and p.device.cores >= line.threads]
        for place in soundest(places):
            if place.busy < place.slots and place.state.holding.admits(use := place.use(line.threads or 1)):
                if place.state.is_ready:
                    self._run(line.jobs.pop(next(iter(line.jobs))), place, use)
                    return True
                if place.state.worker is None:
                    self.members.wake(place.state)
        return False

    def demands(self) -> Iterator[demand.Demand]:
        """What should be reserved, beyond what is."""
        members, now, starved = self.members, time.monotonic(), set[str]()
        for line in filter(None, self.lines.values()):
            if (key := line.device_type) not in members.devices:
                if not members.unsurveyed:  # one of those may have it
                    yield demand.for_absent(members, key)
                continue
            if line.threads is None:
                its = demand.for_builds(members, key, len(line), self._most_devices)
            else:
                its = demand.for_devices(members, key, line.threads, len(line), self._most_devices)
            starved |= {key} if its.is_starved else set()
            yield its
        for seek in self._seeks.values():
            yield from demand.for_seek(members, seek)
        # If its jobs were given up, a type is still starved.
        waiting = {line.device_type for line in self.lines.values() if line}
        self._starved_since = {
            key: since for key, since in self._starved_since.items() if key in starved or key not in waiting
        }
        for key in starved:
            self._starved_since.setdefault(key, now)

    def announce_holdings(self) -> None:
        state = self._cluster_state
        if state and (self._held(), self._awaited()) != (state.held, state.awaited):
            self._announce()

    def _held(self) -> dict[DeviceId, str]:
        held: dict[DeviceId, str] = {}
        for key, places in self.members.devices.items():
            cores, ids = Counter[WorkerState](), []
            for place in places:
                cores[place.state] += place.gpu is None
                if place.id and place.state.holding.has(place.use(1) if place.gpu else Use(cores=cores[place.state])):
                    ids.append(place.id)
            held |= dict.fromkeys(ids[: int(min(len(ids), self._most_devices))], key)
        return held

    def _awaited(self) -> frozenset[str]:
        return frozenset(key for key, since in self._starved_since.items() if time.monotonic() - since > _STARVED_S)

    def _announce(self) -> None:
        members = self.members
        pools, is_starting = members.placement.pools, bool(members.unsurveyed)
        if (
            self._cluster_state is None
            and is_starting
            and not (pools and time.monotonic() - self._began > _STRAGGLER_S)
        ):
            return
        cluster_state = ClusterState(
            pools,
            sum(state.report is not None for state in members.states.values()),
            tuple(members.problems),
            self._held(),
            {key: demand.within_reach(members, key, self._most_devices) for key in pools},
            self._awaited(),
            members.survey.can_grow,
            members.survey.accelerators,
        )
        if cluster_state != self._cluster_state:
            self._cluster_state = cluster_state
            self._deliver(cluster_state)
        for ticket, seek in () if is_starting else list(self._seeks.items()):
            if not demand.for_seek(members, seek):
                del self._seeks[ticket]
                self._deliver(Done(ticket, None, 0))

    def _run(self, job: _Job, place: Place, use: Use) -> None:
        state, work = place.state, job.request.job
        assert state.worker is not None
        self._running[running := _Running(job, place, use)] = None
        self._starved_since.pop(job.request.device_type, None)
        self._on_devices[job.request.device_type] += place.device is not None
        place.busy += 1
        state.holding.take(use)
        if isinstance(work, MeasureJob | CheckJob):
            work = dataclasses.replace(work, serial=job.serial)
        call = state.worker.call(_METHODS[type(work)], work, *filter(None, [place.device]))
        self._inbox.then(call, self._on_result, running)

    def _cancel(self, job: _Job) -> None:
        """Its device stays taken until the worker has answered for the job."""
        if job.line.jobs.pop(job.request.ticket, None) is None:
            for place in (each.place for each in self._running if each.job is job):
                if place.device and place.state.worker:
                    place.state.worker.call("cancel", job.serial)

    def _end(self, running: _Running) -> bool:
        """Free its place. Returns whether its job is still wanted."""
        del self._running[running]
        place, request = running.place, running.job.request
        self._on_devices[request.device_type] -= place.device is not None
        place.busy -= 1
        place.state.used_at = time.monotonic()
        place.state.holding.give(running.use)
        return request.ticket in self._jobs

    def _on_result(self, running: _Running, done: Future[Any]) -> None:
        if running not in self._running:
            return  # its worker was lost in the meantime
        place, ticket, error = running.place, running.job.request.ticket, done.exception()
        if isinstance(error, WorkerDiedError):
            self.members.drop(place.state, reason_for(error))
        elif not self._end(running):
            return
        elif error is not None:
            self._retry(running.job, f"{place.state.name}: {reason_for(error)}")
            place.rest()
        else:
            del self._jobs[ticket]
            self._deliver(Done(ticket, done.result(), time.monotonic() - running.began, place.id))

    def _on_loss(self, state: WorkerState, reason: str) -> int:
        jobs = [each.job for each in list(self._running) if each.place.state is state and self._end(each)]
        for job in jobs:
            self._retry(job, reason)
        return len(jobs)

    def _retry(self, job: _Job, reason: str) -> None:
        job.attempts += 1
        ticket, line = job.request.ticket, job.line
        # A build may need a compiler or a library that only one node has.
        if job.attempts >= max(ATTEMPTS, len(self.members.states) * isinstance(job.request.job, BuildJob)):
            del self._jobs[ticket]
            self._deliver(Lost(ticket, reason))
        else:
            line.jobs = {ticket: job, **line.jobs}
