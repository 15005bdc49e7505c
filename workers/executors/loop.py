"""The thread that runs the dispatchers of a run, one for each target, on what the run holds of a cluster."""

import heapq
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from farm.workers.executors.dispatch import Dispatcher
from farm.workers.executors.holding import Holding
from farm.workers.executors.inbox import Inbox
from farm.workers.executors.messages import Event, Request, Start
from farm.workers.executors.reservations import Reservations
from farm.workers.executors.survey import Ask, Cluster, Lease, Survey

SURVEY_S = 2.0
_TICK_S = 0.1


class DispatchLoop:
    """All state belongs to the thread in `run`. Any thread may call the other methods.

    With `reserve`, jobs run only on what has been reserved with it. Without, the nodes are the run's alone.
    """

    def __init__(self, cluster: Cluster, reserve: Callable[[Ask], Lease] | None = None) -> None:
        self._cluster, self._inbox, self._ended = cluster, Inbox(), threading.Event()
        self._reservations = reserve and Reservations(reserve, self._inbox, self._vacate)
        self._dispatchers: dict[int, Dispatcher] = {}
        self._stopping: list[threading.Thread] = []
        self._survey = Survey({})

    def open(self, number: int, start: Start, deliver: Callable[[Event], None]) -> None:
        """Start a dispatcher, which the other methods know by that number."""
        self._inbox.post(self._open, number, start, deliver)

    def send(self, number: int, request: Request) -> None:
        self._inbox.post(self._send, number, request)

    def close(self, number: int) -> None:
        self._inbox.post(self._close, number)

    def stop(self) -> None:
        """Have `run` end the workers and return."""
        self._inbox.post(self._ended.set)

    def run(self) -> None:
        try:
            while (survey := self._cluster.survey()) is None:
                time.sleep(SURVEY_S)
            self._on_survey(survey)
            threading.Thread(target=self._keep_surveying, daemon=True).start()
            ticked_at = -math.inf
            while not self._ended.is_set():
                self._inbox.serve(_TICK_S)
                self._assign()
                if time.monotonic() - ticked_at >= _TICK_S:
                    ticked_at = time.monotonic()
                    self._tick()
        finally:
            self._ended.set()
            for number in list(self._dispatchers):
                self._close(number)
            for thread in self._stopping:
                thread.join()

    def _keep_surveying(self) -> None:
        while not self._ended.wait(SURVEY_S):
            if (survey := self._cluster.survey()) is not None:
                self._inbox.post(self._on_survey, survey)

    def _on_survey(self, survey: Survey) -> None:
        self._survey = survey
        if self._reservations:
            self._reservations.on_survey(survey)
        for dispatcher in self._dispatchers.values():
            dispatcher.members.on_survey(survey)

    def _open(self, number: int, start: Start, deliver: Callable[[Event], None]) -> None:
        dispatcher = self._dispatchers[number] = Dispatcher(
            start, self._cluster, self._inbox, self._holding_of, deliver
        )
        dispatcher.members.on_survey(self._survey)

    def _send(self, number: int, request: Request) -> None:
        if dispatcher := self._dispatchers.get(number):
            dispatcher.on_request(request)

    def _close(self, number: int) -> None:
        self._stopping += self._dispatchers.pop(number).close()

    def _holding_of(self, node_id: str) -> Holding:
        return self._reservations.holdings[node_id] if self._reservations else Holding(is_whole=True)

    def _assign(self) -> None:
        """The oldest job first, whichever target it is of."""
        heads = [(line.head, line, each) for each in self._dispatchers.values() for line in each.lines.values() if line]
        heapq.heapify(heads)
        while heads:
            _, line, dispatcher = heapq.heappop(heads)
            if dispatcher.start_next(line) and line:
                heapq.heappush(heads, (line.head, line, dispatcher))

    def _tick(self) -> None:
        if self._reservations:
            dispatchers = self._dispatchers.values()
            states = [state for each in dispatchers for state in each.members.states.values()]
            starting = {state.node_id for state in states if state.worker and not state.is_ready}
            self._reservations.balance([demand for each in dispatchers for demand in each.demands()], starting)
            for dispatcher in dispatchers:
                dispatcher.announce_holdings()

    def _vacate(self, node_id: str, gpu: str) -> list[Future[Any]]:
        states = (each.members.states.get(node_id) for each in self._dispatchers.values())
        return [
            state.worker.call("release", uid)
            for state in states
            if state and state.worker and state.is_ready and state.report
            for uid, its in state.report.gpu_ids.items()
            if its == gpu
        ]
