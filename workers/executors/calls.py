"""Calls of a node's methods from another process. Each has a number, so many can be under way, and travel together."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from farm.records.measurement import WorkerError

THREADS = 4096  # one for each call that is under way; they are made as needed


class Call(NamedTuple):
    """A request to a node."""

    number: int
    method: str
    arguments: tuple[Any, ...]


class Reply(NamedTuple):
    """A call's result, or what it raised."""

    number: int
    result: Any
    complaint: str | None


def answer(node: object, call: Call) -> Reply:
    try:
        return Reply(call.number, getattr(node, call.method)(*call.arguments), None)
    except Exception as error:
        return Reply(call.number, None, str(error) or type(error).__name__)


class PendingCalls:
    """The caller's side: a future for each call that has no reply yet. Thread-safe."""

    def __init__(self) -> None:
        self._numbers, self._futures = itertools.count(), dict[int, Future[Any]]()

    def __len__(self) -> int:
        return len(self._futures)

    def new(self, method: str, arguments: tuple[Any, ...]) -> tuple[Call, Future[Any]]:
        future = self._futures[number := next(self._numbers)] = Future[Any]()
        return Call(number, method, arguments), future

    def settle(self, reply: Reply) -> None:
        if reply.complaint is not None:
            self.fail(reply.number, WorkerError(reply.complaint))
        elif future := self._futures.pop(reply.number, None):
            future.set_result(reply.result)

    def fail(self, number: int, error: BaseException) -> None:
        if future := self._futures.pop(number, None):
            future.set_exception(error)

    def fail_all(self, error_of: Callable[[int], BaseException]) -> None:
        for number in list(self._futures):
            self.fail(number, error_of(number))


class CallServer:
    """The node's side, where the transport has only requests and responses, and each is dear."""

    def __init__(self, node: object) -> None:
        self._node, self._threads, self._change = node, ThreadPoolExecutor(THREADS), threading.Condition()
        self._replies: list[Reply] = []
        self._running = self._waiting = 0

    def exchange(self, calls: Sequence[Call]) -> list[Reply]:
        """Start these calls, and return as soon as there are replies, to these or to earlier ones.

        It returns none if other exchanges are enough to wait for all that is running.
        """
        with self._change:
            self._running, self._waiting = self._running + len(calls), self._waiting + 1
            for call in calls:
                self._threads.submit(self._serve, call)
            self._change.wait_for(lambda: self._replies or self._waiting > self._running)
            replies, self._replies, self._waiting = self._replies, [], self._waiting - 1
            self._change.notify(max(self._waiting - self._running, 0))
            return replies

    def _serve(self, call: Call) -> None:
        reply = answer(self._node, call)
        with self._change:
            self._replies.append(reply)
            self._running -= 1
            self._change.notify()
