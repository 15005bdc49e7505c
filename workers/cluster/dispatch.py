"""Hands jobs to nodes, follows nodes as they join and leave, and queues again what a lost worker held."""

import contextlib
import functools
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import ray

from records.device import Device
from records.job import BuildJob
from workers.cluster.member import Member
from workers.cluster.messages import Cancel, Done, Forget, Lost, Notice, Request, Roster, Start, Submit
from workers.cluster.placement import Placement
from workers.targets import TARGETS

ATTEMPTS = 4  # for one job
_STARTS = 3  # in a row, for one node's actor
_RESTART_S = 60.0  # after which a node whose actor would not start is tried again
_SURVEY_S = 2.0
_SILENCE_S = 30.0  # a worker that answers no ping for this long is taken to be frozen
_STRAGGLER_S = 10.0  # how long the first roster waits for slow nodes, once it has a device
_THREADS = 4096  # one for each job that is running; they are made as needed


@dataclass
class _Job:
    request: Submit
    attempts: int = 0
    member: Member | None = None  # where it is running
    began: float = 0


def _reason(error: BaseException) -> str:
    """The last line of a Ray error, which is the cause without the remote traceback."""
    lines = str(getattr(error, "cause", None) or error).strip().splitlines() or [type(error).__name__]
    if isinstance(error, ray.exceptions.RayActorError) and not getattr(error, "actor_init_failed", False):
        return "its worker died"
    return lines[-1].removeprefix("records.errors.FarmError: ")[:500]


def _soundest(members: list[Member]) -> list[Member]:
    """A node with a full disk fails jobs at once, so it is always free, and would use up every job's attempts."""
    return [member for member in members if not member.is_resting] or members


class Dispatcher:
    """All state belongs to the thread in `run`. Other threads hand it closures."""

    def __init__(self, start: Start, connection: Connection) -> None:
        self._start, self._connection = start, connection
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(_THREADS)
        self._members: dict[str, Member] = {}
        self._failed_starts: Counter[str] = Counter()
        self._unusable: dict[str, str] = {}
        self._next_start: dict[str, float] = {}
        self._jobs: dict[int, _Job] = {}  # in order of arrival
        self._placement = Placement(TARGETS[start.target], [])
        self._roster: Roster | None = None
        self._began = time.monotonic()

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        self._on_survey(ray.nodes())
        threading.Thread(target=self._survey, daemon=True).start()
        while (action := self._inbox.get()) is not None:
            action()
            self._assign()
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get([member.close() for member in self._members.values()], timeout=2)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while (request := self._connection.recv()) is not None:
                self._inbox.put(functools.partial(self._on_request, request))
        self._inbox.put(None)

    def _survey(self) -> None:
        while True:
            time.sleep(_SURVEY_S)
            with contextlib.suppress(ray.exceptions.RayError):  # if the head is gone, Ray ends this process
                self._inbox.put(functools.partial(self._on_survey, ray.nodes()))

    def _later(self, call: Callable[[], Any], then: Callable[[Future[Any]], None]) -> None:
        self._threads.submit(call).add_done_callback(lambda done: self._inbox.put(lambda: then(done)))

    def _on_request(self, request: Request) -> None:
        match request:
            case Submit():
                self._jobs[request.ticket] = _Job(request)
            case Cancel():
                for ticket in request.tickets:
                    self._jobs.pop(ticket, None)
            case Forget():
                for member in self._members.values():
                    member.forget(request.workload)

    def _on_survey(self, nodes: list[dict[str, Any]]) -> None:
        alive = {node["NodeID"]: node for node in nodes if node["Alive"]}
        for member in list(self._members.values()):
            if member.node_id not in alive:
                self._drop(member, "it left the cluster")
            elif member.report and time.monotonic() - member.heard_at > _SILENCE_S:
                self._drop(member, "its worker stopped answering")
            elif member.report:
                self._later(member.ping, functools.partial(self._on_ping, member))
        for node_id, node in alive.items():
            has_work = node["Resources"].get("CPU") or node["Resources"].get("GPU")
            if has_work and node_id not in self._members and time.monotonic() >= self._next_start.get(node_id, 0):
                member = self._members[node_id] = Member(self._start, node, len(os.sched_getaffinity(0)))
                self._later(member.fetch_report, functools.partial(self._on_report, member))
        self._announce()

    def _on_ping(self, member: Member, done: Future[None]) -> None:
        if isinstance(error := done.exception(), ray.exceptions.RayActorError):
            self._drop(member, _reason(error))

    def _on_report(self, member: Member, done: Future[Any]) -> None:
        if self._members.get(member.node_id) is not member:
            return
        if error := done.exception():
            del self._members[member.node_id]
            member.kill()
            self._failed_starts[member.node_id] += 1
            if self._failed_starts[member.node_id] >= _STARTS or getattr(error, "actor_init_failed", False):
                self._next_start[member.node_id] = time.monotonic() + _RESTART_S
                self._unusable[member.node_id] = (
                    f"{member.name}: its worker does not start ({_reason(error)}); "
                    "install the same kernelfarm on every node"
                )
                self._announce()
            return
        self._failed_starts[member.node_id] = 0
        self._unusable.pop(member.node_id, None)
        member.report = report = done.result()
        member.free_slots, member.free_devices = report.cores, list(report.devices)
        member.heard_at = time.monotonic()
        self._announce()

    def _drop(self, member: Member, reason: str) -> None:
        """The next survey gives the node a new worker, if the node itself is still there."""
        if self._members.get(member.node_id) is not member:
            return
        del self._members[member.node_id]
        member.kill()
        held = [job for job in self._jobs.values() if job.member is member]
        self._connection.send(Notice(f"lost {member.name}: {reason}; jobs queued again: {len(held)}"))
        for job in held:
            self._retry(job, f"{member.name}: {reason}")
        self._announce()

    def _announce(self) -> None:
        reports = [member.report for member in self._members.values() if member.report]
        self._placement = Placement(TARGETS[self._start.target], reports, self._placement)
        starting = len(reports) < len(self._members) or any(0 < n < _STARTS for n in self._failed_starts.values())
        impatient = self._placement.pools and time.monotonic() - self._began > _STRAGGLER_S
        if self._roster is None and starting and not impatient:
            return
        named = self._start.address is not None
        problems = [f"{report.name}: " * named + problem for report in reports for problem in report.problems]
        roster = Roster(self._placement.pools, len(reports), (*problems, *self._unusable.values()))
        if roster != self._roster:
            self._roster = roster
            self._connection.send(roster)

    def _assign(self) -> None:
        full: set[tuple[str, type]] = set()
        for job in self._jobs.values():
            kind = (job.request.model, type(job.request.job))
            if job.member is None and kind not in full and not self._place(job):
                full.add(kind)

    def _place(self, job: _Job) -> bool:
        pool, work = self._placement.pools.get(job.request.model), job.request.job
        if pool is None:
            return False  # it waits for a node of its model to come back
        members = [(member, member.report) for member in self._members.values() if member.report]
        if isinstance(work, BuildJob):
            fitting = _soundest([each for each, report in members if self._placement.can_build(report, pool.model)])
            builder = max(fitting, key=lambda member: member.free_slots)
            if not builder.free_slots:
                return False
            builder.free_slots -= 1
            self._run(job, builder, None, functools.partial(builder.build, work))
            return True
        places = [
            (member, device)
            for member, report in members
            for device, model in self._placement.models(report)
            if model.key == job.request.model and (device.kind != "cpu" or device.cores >= work.workload.method.threads)
        ]
        sound = _soundest([member for member, _ in places])
        for member, device in places:
            if member in sound and device in member.free_devices:
                member.free_devices.remove(device)
                self._run(job, member, device, functools.partial(member.measure, work, device))
                return True
        return False

    def _run(self, job: _Job, member: Member, device: Device | None, call: Callable[[], Any]) -> None:
        job.member, job.began = member, time.monotonic()
        self._later(call, functools.partial(self._on_result, job, member, device))

    def _on_result(self, job: _Job, member: Member, device: Device | None, done: Future[Any]) -> None:
        if device is None:
            member.free_slots += 1
        else:
            member.free_devices.append(device)
        error = done.exception()
        if isinstance(error, ray.exceptions.RayActorError):
            self._drop(member, _reason(error))
        elif job.member is not member or job.request.ticket not in self._jobs:
            return  # queued again, or cancelled, in the meantime
        elif error is not None:
            self._retry(job, f"{member.name}: {_reason(error)}")
            member.rest()
        else:
            del self._jobs[job.request.ticket]
            self._connection.send(Done(job.request.ticket, done.result(), time.monotonic() - job.began))

    def _retry(self, job: _Job, reason: str) -> None:
        job.member, job.attempts = None, job.attempts + 1
        if job.attempts >= ATTEMPTS:
            del self._jobs[job.request.ticket]
            self._connection.send(Lost(job.request.ticket, reason))
