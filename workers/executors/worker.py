"""A worker as the dispatcher sees it: how it is called, and what it has free."""

import time
from concurrent.futures import Future
from typing import Any, Protocol

from farm.records.device import Device, DeviceId, NodeReport

_REST_S = 5.0


class WorkerDiedError(Exception):
    """Its process has ended."""


class WorkerStartError(Exception):
    """It cannot start, and would fail in the same way again."""


class Worker(Protocol):
    """A process that serves one `Node`."""

    name: str

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Start a call of one of the node's methods. Many may be under way at once."""

    def stop(self) -> None:
        """Have it clean up and end. Waits two seconds at most."""

    def kill(self) -> None: ...


class WorkerState:
    """A place for a job is one of the worker's devices or, as None, its cores."""

    def __init__(self, node_id: str, worker: Worker) -> None:
        self.node_id, self.worker = node_id, worker
        self.report: NodeReport | None = None
        self.free_slots = 0
        self.free_devices: list[Device] = []
        self.unanswered_pings = 0
        self.told_waits: set[str] = set()
        self._rests_until: dict[str | None, float] = {}

    def id_of(self, device: Device) -> DeviceId:
        assert self.report is not None
        return DeviceId(self.node_id, self.report.name, device.index, device.uid)

    def is_resting(self, device: Device | None) -> bool:
        return time.monotonic() < self._rests_until.get(device.uid if device else None, 0)

    def rest(self, device: Device | None) -> None:
        """A job has failed there. For a while that place gets only the jobs that no other can take."""
        self._rests_until[device.uid if device else None] = time.monotonic() + _REST_S
