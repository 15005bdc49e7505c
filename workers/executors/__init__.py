"""Executors run the coordinator's jobs on workers: in local processes, or on a Ray cluster.

Both hand the jobs out with one `DispatchLoop`, so they differ only in how a `Worker` is started and called.
"""

import dataclasses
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


def executor_at(address: str | None, most_devices: int | None = None, ships_code: bool = False) -> OpenExecutor:
    """For one run. What it returns starts workers without waiting, and delivers their events from a thread.

    On a cluster, the executors that it opens share what they reserve, and so the cap of `most_devices` too.
    """
    if address is None:
        from farm.workers.executors.local import LocalExecutor

        opener: OpenExecutor = LocalExecutor
    else:
        from farm.workers.executors.cluster.executor import RayExecutors

        opener = RayExecutors(address, ships_code)
    return lambda start, deliver: opener(dataclasses.replace(start, most_devices=most_devices), deliver)
