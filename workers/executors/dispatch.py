"""Hands jobs to workers, follows nodes as they join and leave, and queues again what a lost worker held."""

import functools
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from farm.records.device import Device
from farm.records.job import BuildJob, DigestJob, MeasureJob
from farm.workers.executors.messages import (
    Cancel,
    ClusterState,
    Done,
    Event,
    Forget,
    Lost,
    Notice,
    Release,
    Request,
    Submit,
)
from farm.workers.executors.placement import Placement
from farm.workers.executors.worker import Worker, WorkerDiedError, WorkerStartError, WorkerState
from farm.workers.target import Target

ATTEMPTS = 4  # for one job
_STARTS = 3  # in a row, for one node's worker
_RESTART_S = 60.0  # after which a node whose worker would not start is tried again
_SURVEY_S = 2.0
# A worker that leaves so many pings in a row unanswered is frozen. They are counted, and not timed, because this
# process may itself have been suspended.
_SILENT_SURVEYS = 15
_STRAGGLER_S = 10.0  # how long the first cluster state waits for slow nodes, once it has a device

Nodes = Mapping[str, Callable[[], Worker]]  # by a node's id, what starts a worker on it
_Place = tuple[WorkerState, Device | None]


@dataclass
class _Job:
    request: Submit
    attempts: int = 0
    holder: WorkerState | None = None  # where it is running
    began: float = 0


def _reason(error: BaseException) -> str:
    """The last line, which is the cause without a remote traceback."""
    if isinstance(error, WorkerDiedError):
        return "its worker died"
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:500]


def _soundest(places: list[_Place]) -> list[_Place]:
    """A full disk or a full GPU fails jobs at once, so it is always free, and would use up every job's attempts."""
    return [(state, device) for state, device in places if not state.is_resting(device)] or places


class Dispatcher:
    """All state belongs to the thread in `run`. Other threads hand it closures.

    `survey` lists the nodes, or gives None if it cannot just now. With `names_nodes`, problems say whose they are.
    """

    def __init__(
        self, target: Target, survey: Callable[[], Nodes | None], deliver: Callable[[Event], None], names_nodes: bool
    ) -> None:
        self._target, self._survey, self._deliver, self._names_nodes = target, survey, deliver, names_nodes
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._ended = threading.Event()
        self._states: dict[str, WorkerState] = {}
        self._failed_starts: Counter[str] = Counter()
        self._unusable: dict[str, str] = {}
        self._next_start: dict[str, float] = {}
        self._jobs: dict[int, _Job] = {}  # in order of arrival
        self._placement = Placement(self._target, [])
        self._cluster_state: ClusterState | None = None
        self._began = time.monotonic()

    def send(self, request: Request) -> None:
        self._inbox.put(functools.partial(self._on_request, request))

    def stop(self) -> None:
        """Have `run` end the workers and return."""
        self._inbox.put(None)

    def run(self) -> None:
        try:
            self._on_survey(self._survey() or {})
            threading.Thread(target=self._keep_surveying, daemon=True).start()
            while (action := self._inbox.get()) is not None:
                action()
                self._assign()
        finally:
            self._ended.set()
            with ThreadPoolExecutor(len(self._states) + 1) as threads:
                for state in self._states.values():
                    threads.submit(state.worker.stop)

    def _keep_surveying(self) -> None:
        while not self._ended.wait(_SURVEY_S):
            if (nodes := self._survey()) is not None:
                self._inbox.put(functools.partial(self._on_survey, nodes))

    def _then(self, call: Future[Any], handle: Callable[..., None], *arguments: Any) -> None:
        call.add_done_callback(lambda done: self._inbox.put(functools.partial(handle, *arguments, done)))

    def _on_request(self, request: Request) -> None:
        match request:
            case Submit():
                self._jobs[request.ticket] = _Job(request)
            case Cancel():
                self._jobs.pop(request.ticket, None)
            case Forget():
                for state in self._states.values():
                    state.worker.call("forget", request.workload)
            case Release():
                for state in self._states.values():
                    state.worker.call("release")

    def _on_survey(self, nodes: Nodes) -> None:
        for state in list(self._states.values()):
            if state.node_id not in nodes:
                self._drop(state, "it left the cluster")
            elif state.unanswered_pings >= _SILENT_SURVEYS:
                self._drop(state, "its worker stopped answering")
            elif state.report:
                state.unanswered_pings += 1
                self._then(state.worker.call("ping"), self._on_ping, state)
        for node_id, start_worker in nodes.items():
            if node_id not in self._states and time.monotonic() >= self._next_start.get(node_id, 0):
                state = self._states[node_id] = WorkerState(node_id, start_worker())
                self._then(state.worker.call("report"), self._on_report, state)
        self._announce()

    def _on_ping(self, state: WorkerState, done: Future[set[str]]) -> None:
        if (error := done.exception()) is None:
            state.unanswered_pings = 0
            for text in done.result() - state.told_waits:
                state.told_waits.add(text)
                self._deliver(Notice(f"{state.worker.name}: " * self._names_nodes + text))
        elif isinstance(error, WorkerDiedError):
            self._drop(state, _reason(error))

    def _on_report(self, state: WorkerState, done: Future[Any]) -> None:
        if self._states.get(state.node_id) is not state:
            return
        if error := done.exception():
            del self._states[state.node_id]
            state.worker.kill()
            self._failed_starts[state.node_id] += _STARTS if isinstance(error, WorkerStartError) else 1
            if self._failed_starts[state.node_id] >= _STARTS:
                self._next_start[state.node_id] = time.monotonic() + _RESTART_S
                remedy = "; install the same kernelfarm on every node" * self._names_nodes
                cause = f"its worker does not start ({_reason(error)})"
                self._unusable[state.node_id] = f"{state.worker.name}: {cause}{remedy}"
                self._announce()
            return
        self._failed_starts[state.node_id] = 0
        self._unusable.pop(state.node_id, None)
        state.report = report = done.result()
        state.free_slots, state.free_devices = report.cores, list(report.devices)
        self._announce()

    def _drop(self, state: WorkerState, reason: str) -> None:
        """The next survey gives the node a new worker, if the node itself is still there."""
        if self._states.get(state.node_id) is not state:
            return
        del self._states[state.node_id]
        state.worker.kill()
        held = [job for job in self._jobs.values() if job.holder is state]
        self._deliver(Notice(f"lost {state.worker.name}: {reason}; jobs queued again: {len(held)}"))
        for job in held:
            self._retry(job, f"{state.worker.name}: {reason}")
        self._announce()

    def _announce(self) -> None:
        reports = [state.report for state in self._states.values() if state.report]
        self._placement = Placement(self._target, reports, self._placement)
        starting = len(reports) < len(self._states) or any(0 < n < _STARTS for n in self._failed_starts.values())
        impatient = self._placement.pools and time.monotonic() - self._began > _STRAGGLER_S
        if self._cluster_state is None and starting and not impatient:
            return
        problems = [
            f"{report.name}: " * self._names_nodes + problem
            for report in reports
            for problem in self._placement.problems(report)
        ]
        held = {
            state.id_of(device): device_type.key
            for state in self._states.values()
            if state.report
            for device, device_type in self._placement.device_types(state.report)
        }
        cluster_state = ClusterState(self._placement.pools, len(reports), (*problems, *self._unusable.values()), held)
        if cluster_state != self._cluster_state:
            self._cluster_state = cluster_state
            self._deliver(cluster_state)

    def _assign(self) -> None:
        full: set[tuple[str, type]] = set()
        for job in self._jobs.values():
            kind = (job.request.device_type, type(job.request.job))
            if job.holder is None and kind not in full and not self._place(job):
                full.add(kind)

    def _place(self, job: _Job) -> bool:
        pool, work = self._placement.pools.get(job.request.device_type), job.request.job
        if pool is None:
            return False  # it waits for a node of its model to come back
        states = [(state, state.report) for state in self._states.values() if state.report]
        if isinstance(work, BuildJob | DigestJob):
            able: list[_Place] = [
                (each, None) for each, its in states if self._placement.can_build(its, pool.device_type)
            ]
            builder = max((state for state, _ in _soundest(able)), key=lambda state: state.free_slots)
            if not builder.free_slots:
                return False
            builder.free_slots -= 1
            self._run(
                job, builder, None, builder.worker.call("build" if isinstance(work, BuildJob) else "digest", work)
            )
            return True
        places: list[_Place] = [
            (state, device)
            for state, report in states
            for device, device_type in self._placement.device_types(report)
            if device_type.key == job.request.device_type and device.cores >= work.threads
        ]
        for state, device in _soundest(places):
            if device in state.free_devices:
                state.free_devices.remove(device)
                method = "measure" if isinstance(work, MeasureJob) else "verify"
                self._run(job, state, device, state.worker.call(method, work, device))
                return True
        return False

    def _run(self, job: _Job, state: WorkerState, device: Device | None, call: Future[Any]) -> None:
        job.holder, job.began = state, time.monotonic()
        self._then(call, self._on_result, job, state, device)

    def _on_result(self, job: _Job, state: WorkerState, device: Device | None, done: Future[Any]) -> None:
        if device is None:
            state.free_slots += 1
        else:
            state.free_devices.append(device)
        error = done.exception()
        if isinstance(error, WorkerDiedError):
            self._drop(state, _reason(error))
        elif job.holder is not state or job.request.ticket not in self._jobs:
            return  # queued again, or cancelled, in the meantime
        elif error is not None:
            self._retry(job, f"{state.worker.name}: {_reason(error)}")
            state.rest(device)
        else:
            del self._jobs[job.request.ticket]
            seconds = time.monotonic() - job.began
            self._deliver(Done(job.request.ticket, done.result(), seconds, state.id_of(device) if device else None))

    def _retry(self, job: _Job, reason: str) -> None:
        job.holder, job.attempts = None, job.attempts + 1
        # A build may need a compiler or a library that only one node has.
        if job.attempts >= max(ATTEMPTS, len(self._states) * isinstance(job.request.job, BuildJob)):
            del self._jobs[job.request.ticket]
            self._deliver(Lost(job.request.ticket, reason))
