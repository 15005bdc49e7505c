"""Follows the nodes of one target as they join and leave, and starts, watches and ends their workers."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from farm.records.device import DeviceType
from farm.workers.executors.holding import Holding
from farm.workers.executors.inbox import Inbox
from farm.workers.executors.messages import Notice, Start
from farm.workers.executors.placement import Placement
from farm.workers.executors.survey import Cluster, Survey
from farm.workers.executors.worker import Place, Worker, WorkerDiedError, WorkerStartError, WorkerState, reason_for

_STARTS = 3  # in a row, for one node's worker
_RESTART_S = 60.0  # after which a node whose worker would not start is tried again
# A worker that leaves so many pings in a row unanswered is frozen. They are counted, and not timed, because this
# process may itself have been suspended.
_SILENT_SURVEYS = 15
_IDLE_S = 10.0  # a worker keeps its node from being scaled down, so it ends this long after its last job
_DYING_S = 7.0  # Ray gives a worker 5 s to end before it kills it


class Membership:
    """A node gets a worker when it joins, to report what it has, and again whenever a job is to run there.

    `on_loss` is called with a node whose worker is gone, and the reason; it returns how many jobs were running there.
    """

    def __init__(
        self,
        start: Start,
        cluster: Cluster,
        inbox: Inbox,
        holding_of: Callable[[str], Holding],
        notify: Callable[[Notice], None],
        on_loss: Callable[[WorkerState, str], int],
        on_change: Callable[[], None],
    ) -> None:
        self._start, self._cluster, self._inbox, self._holding_of = start, cluster, inbox, holding_of
        self._notify, self._on_loss, self._on_change = notify, on_loss, on_change
        self.states: dict[str, WorkerState] = {}
        self.placement = Placement(start.target, [])
        # By DeviceType.key, and always in the same order, so that the last places are the ones that go unused.
        self.devices: dict[str, list[Place]] = {}
        self.builders: dict[str, list[Place]] = {}
        self.survey = Survey({})
        self.seen: dict[str, tuple[DeviceType, str | None]] = {}  # every type so far, with its accelerator type

    @property
    def unsurveyed(self) -> list[str]:
        """The nodes of which it is not yet known what they can do."""
        return [state.node_id for state in self.states.values() if not state.report and not state.problem]

    @property
    def problems(self) -> Iterator[str]:
        for state in self.states.values():
            if state.report:
                for problem in self.placement.problems(state.report):
                    yield f"{state.report.name}: " * (not state.holding.is_whole) + problem
            elif state.problem:
                yield state.problem

    def workers(self) -> list[Worker]:
        return [state.worker for state in self.states.values() if state.worker]

    def on_survey(self, survey: Survey) -> None:
        self.survey, now = survey, time.monotonic()
        if gone := [state for state in self.states.values() if state.node_id not in survey.nodes]:
            for state in gone:
                del self.states[state.node_id]
                self.drop(state, "it left the cluster")
            self._arrange()
        for node_id in survey.nodes:
            if node_id not in self.states:
                self.states[node_id] = WorkerState(node_id, self._holding_of(node_id))
        for state in self.states.values():
            holding = state.holding
            if state.worker is None:
                if not state.report and now >= state.next_start:
                    self.wake(state)
            elif state.unanswered_pings >= _SILENT_SURVEYS:
                self.drop(state, "its worker stopped answering")
            elif state.is_ready:
                if holding.is_whole or holding.reserved_cores or holding.reserved_gpus or now - state.used_at < _IDLE_S:
                    state.unanswered_pings += 1
                    self._inbox.then(state.worker.call("ping"), self._on_ping, state, state.worker)
                else:
                    threading.Thread(target=state.worker.stop, daemon=True).start()
                    state.worker, state.is_ready = None, False
        self._on_change()

    def wake(self, state: WorkerState) -> None:
        state.worker = worker = self._cluster.worker(self._start, state.node_id)
        state.name, state.unanswered_pings = worker.name, 0
        self._inbox.then(worker.call("report"), self._on_report, state, worker)

    def drop(self, state: WorkerState, reason: str) -> None:
        if state.worker is None:
            return
        was_ready = state.is_ready
        self._kill(state)
        held = self._on_loss(state, f"{state.name}: {reason}")
        if was_ready:
            state.holding.unsettled_until = time.monotonic() + _DYING_S
            self._notify(Notice(f"lost {state.name}: {reason}; jobs queued again: {held}"))

    def close(self) -> list[threading.Thread]:
        """Returns the threads that stop its workers."""
        threads = [threading.Thread(target=worker.stop, daemon=True) for worker in self.workers()]
        for thread in threads:
            thread.start()
        for state in self.states.values():
            if state.worker:
                state.holding.unsettled_until = time.monotonic() + _DYING_S
            state.worker, state.is_ready = None, False
        return threads

    def _kill(self, state: WorkerState) -> None:
        assert state.worker is not None
        state.worker.kill()
        state.worker, state.is_ready = None, False

    def _on_ping(self, state: WorkerState, worker: Worker, done: Future[set[str]]) -> None:
        if state.worker is not worker:
            return
        if (error := done.exception()) is None:
            state.unanswered_pings = 0
            for text in done.result() - state.told_waits:
                state.told_waits.add(text)
                self._notify(Notice(f"{state.name}: " * (not state.holding.is_whole) + text))
        elif isinstance(error, WorkerDiedError):
            self.drop(state, reason_for(error))

    def _on_report(self, state: WorkerState, worker: Worker, done: Future[Any]) -> None:
        if state.worker is not worker:
            return
        before = state.report
        if error := done.exception():
            self._kill(state)
            state.report = None  # so the next survey tries again
            state.failed_starts += _STARTS if isinstance(error, WorkerStartError) else 1
            if state.failed_starts >= _STARTS:
                state.next_start = time.monotonic() + _RESTART_S
                state.problem = f"{state.name}: its worker does not start ({reason_for(error)})"
        else:
            state.report, state.problem, state.failed_starts = done.result(), None, 0
            state.is_ready, state.used_at = True, time.monotonic()
        if state.report != before:
            self._arrange()
        self._on_change()

    def _arrange(self) -> None:
        known = [(state, state.report) for state in self.states.values() if state.report]
        self.placement = placement = Placement(self._start.target, [report for _, report in known], self.placement)
        self.devices = {key: [] for key in placement.pools}
        for state, report in known:
            for device, device_type in placement.device_types(report):
                if device_type.key in self.devices:
                    self.devices[device_type.key].append(state.place(device))
                    accelerator = self.survey.nodes[state.node_id].accelerator if device.is_gpu else None
                    self.seen[device_type.key] = device_type, accelerator
        self.builders = {
            key: [
                state.place(None)
                for state, report in known
                if report.cores and placement.can_build(report, pool.device_type)
            ]
            for key, pool in placement.pools.items()
        }
