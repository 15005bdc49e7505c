"""Keeps one executor's workers from one run to the next, for a script that tunes many kernels one after another."""

import dataclasses
import threading
from collections.abc import Callable

from farm.records.job import CheckJob, MeasureJob
from farm.workers.executors import Executor, OpenExecutor
from farm.workers.executors.messages import (
    Cancel,
    ClusterState,
    Done,
    Event,
    Fatal,
    Forget,
    Lost,
    Release,
    Request,
    Seek,
    Start,
    Submit,
)
from farm.workers.scratch import Scratch


class KeptExecutor:
    """Call it as an `OpenExecutor`, for one run at a time and always with the same target.

    Between runs the workers hold no device. They end with `shut_down`, or with this process.
    """

    def __init__(self, open_executor: OpenExecutor) -> None:
        self._open_executor, self._scratch, self._lock = open_executor, Scratch(), threading.Lock()
        self._executor: Executor | None = None
        self._is_lost = False
        self._state: ClusterState | None = None
        self._deliver: Callable[[Event], None] | None = None
        self._first_ticket = self._next_ticket = 0  # each run counts its own from 0
        self._linked: set[str] = set()

    def __call__(self, start: Start, deliver: Callable[[Event], None]) -> Executor:
        if self._is_lost and self._executor:
            self._executor.close()
            self._executor, self._state, self._is_lost = None, None, False
        with self._lock:
            self._folder, self._deliver, self._first_ticket = start.folder, deliver, self._next_ticket
            if self._state:
                deliver(self._state)
        if self._executor is None:
            self._executor = self._open_executor(dataclasses.replace(start, folder=self._scratch.path), self._pass_on)
        return self

    def send(self, request: Request) -> None:
        assert self._executor is not None
        if isinstance(request, Submit) and isinstance(request.job, MeasureJob | CheckJob):
            for key in {each.key for each in request.job.workloads} - self._linked:
                (self._scratch.path / key).symlink_to(self._folder / key)
                self._linked.add(key)
        if isinstance(request, Submit | Seek | Cancel):
            request = dataclasses.replace(request, ticket=self._first_ticket + request.ticket)
            self._next_ticket = max(self._next_ticket, request.ticket + 1)
        self._executor.send(request)

    def close(self) -> None:
        """The run has ended."""
        with self._lock:
            self._deliver = None
        while self._linked:
            (self._scratch.path / (key := self._linked.pop())).unlink()
            self.send(Forget(key))
        self.send(Release())

    def shut_down(self) -> None:
        if self._executor:
            self._executor.close()
        self._scratch.close()

    def _pass_on(self, event: Event) -> None:
        with self._lock:
            self._state = event if isinstance(event, ClusterState) else self._state
            self._is_lost |= isinstance(event, Fatal)
            if isinstance(event, Done | Lost):
                event = dataclasses.replace(event, ticket=event.ticket - self._first_ticket)
            if self._deliver:
                self._deliver(event)
