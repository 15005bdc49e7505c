"""A cluster as the dispatch loop sees it: its nodes, what they have free, and how something is reserved."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from farm.workers.executors.messages import Start
from farm.workers.executors.worker import Worker

Resources = Mapping[str, float]  # under Ray's names
CPU, GPU = "CPU", "GPU"


@dataclass(frozen=True)
class NodeInfo:
    """What a node has declared to the cluster, and how much of that nobody holds."""

    declared: Resources = field(default_factory=dict)
    free: Resources = field(default_factory=dict)
    accelerator: str | None = None  # the type of its GPUs, in the cluster's spelling


@dataclass(frozen=True)
class Waiter:
    """Requests of another job that the cluster has no room for."""

    resources: Resources
    count: int
    is_reservation: bool  # as another farm's are; or else it is for a task or an actor


@dataclass(frozen=True)
class Survey:
    """The cluster at one time."""

    nodes: Mapping[str, NodeInfo]  # by id
    waiters: tuple[Waiter, ...] = ()
    can_grow: bool = False  # whether an autoscaler may add nodes
    accelerators: tuple[str, ...] = ()  # the types that the cluster has names for, present or not
    began: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Ask:
    """A request for one GPU, or for some cores of one node."""

    resource: str
    amount: int
    nodes: frozenset[str]  # the only ones that will do or, with `may_grow`, the only ones that will not
    may_grow: bool = False  # whether a node that is not there yet will do
    accelerator: str | None = None


@dataclass(frozen=True)
class Grant:
    """Where a request was met."""

    node_id: str
    gpu: str | None  # the cluster's id for it on that node


class Lease(Protocol):
    """A request to the cluster, and then what it holds."""

    granted: Future[Grant]
    is_placed: bool  # the cluster has met it, though the `Grant` may not be known yet

    def release(self) -> None:
        """Withdraw it, or give it back. Returns at once."""


class Cluster(Protocol):
    """Where workers run."""

    def survey(self) -> Survey | None:
        """None if it cannot tell just now."""

    def worker(self, start: Start, node_id: str) -> Worker:
        """Start one, without waiting for it."""
