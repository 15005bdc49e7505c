"""A worker as the dispatcher sees it: how it is called, and the places on its node where a job can run."""

import time
from concurrent.futures import Future
from typing import Any, Protocol

from farm.records.device import Device, DeviceId, NodeReport
from farm.workers.executors.holding import Holding, Use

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


def reason_for(error: BaseException) -> str:
    """The last line, which is the cause without a remote traceback."""
    if isinstance(error, WorkerDiedError):
        return "its worker died"
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:500]


class WorkerState:
    """One node, for one target. Its report outlasts its worker, which runs only while the node is of use."""

    def __init__(self, node_id: str, holding: Holding) -> None:
        self.node_id, self.holding = node_id, holding
        self.name = ""
        self.report: NodeReport | None = None
        self.worker: Worker | None = None
        self.is_ready = False  # whether the present worker has reported
        self.used_at = 0.0
        self.unanswered_pings = self.failed_starts = 0
        self.next_start = 0.0
        self.problem: str | None = None  # why its worker does not start
        self.told_waits: set[str] = set()
        self._places: dict[tuple[str, int] | None, Place] = {}

    def place(self, device: Device | None) -> "Place":
        """One of its devices or, for None, the cores that it builds on."""
        assert self.report is not None
        place = self._places.setdefault((device.uid, device.index) if device else None, Place(self))
        place.device, place.slots = device, 1 if device else self.report.cores
        place.gpu = self.report.gpu_ids.get(device.uid, device.uid) if device and device.is_gpu else None
        place.id = DeviceId(self.node_id, self.report.name, device.index, device.uid) if device else None
        return place


class Place:
    """Where jobs run: a device, or the cores that a node builds on."""

    device: Device | None
    id: DeviceId | None
    gpu: str | None  # the cluster's id for the device, if that is a GPU
    slots: int  # for jobs at once

    def __init__(self, state: WorkerState) -> None:
        self.state, self.busy, self._rests_until = state, 0, 0.0

    @property
    def is_timed_on_cores(self) -> bool:
        return self.device is not None and not (self.device.is_gpu or self.device.is_simulated)

    def use(self, threads: int) -> Use:
        if self.gpu is not None:
            return Use(gpu=self.gpu)
        return Use(cores=threads, is_timing=True) if self.is_timed_on_cores else Use(cores=1)

    def rest(self) -> None:
        """A job has failed here. For a while this place gets only the jobs that no other can take."""
        self._rests_until = time.monotonic() + _REST_S


def soundest(places: list[Place]) -> list[Place]:
    """A full disk or a full GPU fails jobs at once, so it is always free, and would use up every job's attempts."""
    now = time.monotonic()
    return [place for place in places if now >= place._rests_until] or places
