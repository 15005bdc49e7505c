"""How other threads hand work to the one that owns a dispatch loop's state."""

import functools
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Inbox:
    """A queue of calls."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def post(self, function: Callable[..., None], *arguments: Any) -> None:
        self._calls.put(functools.partial(function, *arguments))

    def then(self, call: Future[Any], function: Callable[..., None], *arguments: Any) -> None:
        """Post `function(*arguments, call)` once the call is done."""
        call.add_done_callback(functools.partial(self.post, function, *arguments))

    def serve(self, timeout_s: float) -> None:
        """Make the calls that are there, or else the first to come in that time."""
        try:
            self._calls.get(timeout=timeout_s)()
        except queue.Empty:
            return
        for _ in range(self._calls.qsize()):
            self._calls.get()()
