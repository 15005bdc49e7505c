"""Groups the calls to one actor, since one call through Ray costs more than several that share it."""

import threading
from concurrent.futures import Executor, Future
from typing import Any

from farm.workers.executors.calls import Call, PendingCalls, Reply
from farm.workers.executors.worker import WorkerDiedError


class Exchange:
    """The caller's end of an actor's `CallServer`. No call waits for company: those go together that are there."""

    def __init__(self, actor: Any, threads: Executor) -> None:
        self._actor, self._threads, self._lock = actor, threads, threading.Lock()
        self._pending, self._unsent = PendingCalls(), list[Call]()
        self._under_way = 0  # exchanges. There is at least one for as long as a call lacks its reply
        self._is_sending = False

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        with self._lock:
            call, reply = self._pending.new(method, arguments)
            self._unsent.append(call)
            self._send_if_needed()
        return reply

    def _send_if_needed(self) -> None:
        if not self._is_sending and (self._unsent or (self._pending and not self._under_way)):
            self._is_sending, self._under_way = True, self._under_way + 1
            self._threads.submit(self._send)

    def _send(self) -> None:
        with self._lock:
            calls, self._unsent = self._unsent, []
        try:
            response = self._actor.exchange.remote(calls).future()
        except Exception as error:  # as when the object store is full
            for call in calls:
                self._pending.fail(call.number, error)
            (response := Future[list[Reply]]()).set_result([])
        response.add_done_callback(self._receive)
        with self._lock:
            self._is_sending = False
            self._send_if_needed()

    def _receive(self, response: Future[list[Reply]]) -> None:
        if response.exception():  # nobody knows whose replies it had
            self._pending.fail_all(lambda _: WorkerDiedError())
        else:
            for reply in response.result():
                self._pending.settle(reply)
        with self._lock:
            self._under_way -= 1
            self._send_if_needed()
