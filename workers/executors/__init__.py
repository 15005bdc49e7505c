"""Executors run the coordinator's jobs on workers: in local processes, or on a Ray cluster.

Both hand the jobs out with one `Dispatcher`, so they differ only in how a `Worker` is started and called.
"""

import functools
from collections.abc import Callable
from typing import Protocol

from farm.workers.executors.messages import Event, Request, Start


class Executor(Protocol):
    """Runs jobs on workers. Requests go in, and events come back."""

    def send(self, request: Request) -> None:
        """Returns at once. The answer, if there is one, is delivered as an event."""

    def close(self) -> None:
        """End its workers. They also end if this process dies."""


OpenExecutor = Callable[[Start, Callable[[Event], None]], Executor]


def executor_at(address: str | None) -> OpenExecutor:
    return functools.partial(_open, address)


def _open(address: str | None, start: Start, deliver: Callable[[Event], None]) -> Executor:
    """Starts the workers without waiting for them. `deliver` is called with each event, from a thread."""
    if address is None:
        from farm.workers.executors.local import LocalExecutor

        return LocalExecutor(start, deliver)
    from farm.workers.executors.cluster.executor import RayExecutor

    return RayExecutor(start, address, deliver)
