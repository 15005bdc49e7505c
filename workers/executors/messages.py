"""What passes between the coordinator and an executor."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.records.device import DeviceId, DeviceType
from farm.records.job import Job
from farm.workers.target import Target


@dataclass(frozen=True)
class Start:
    """What an executor's workers are for."""

    target: Target
    emulate: str | None  # the architecture whose emulator is to stand in for the devices
    folder: Path  # the coordinator's scratch folder, which holds each workload's data under its key
    most_devices: int | None = None  # of each model


@dataclass(frozen=True)
class Submit:
    """Run a job on a device type."""

    ticket: int  # which its `Done` or `Lost` will bear
    device_type: str  # DeviceType.key
    job: Job


@dataclass(frozen=True)
class Seek:
    """Have the cluster's autoscaler start a node, unless there is one. `Done` follows once it has reported."""

    ticket: int
    is_gpu: bool  # whether it needs a GPU, or only cores
    accelerator: str | None = None  # the type of that GPU


@dataclass(frozen=True)
class Cancel:
    """Drop a job, whose result is then not reported. One that is on a device is killed; a build runs to its end."""

    ticket: int


@dataclass(frozen=True)
class Forget:
    """No more jobs will use this workload's data."""

    workload: str


@dataclass(frozen=True)
class Release:
    """No job will come for a while, so free the devices' memory."""


@dataclass(frozen=True)
class Pool:
    """The devices of one model, and the cores that can build for them."""

    device_type: DeviceType
    devices: int
    build_slots: int
    builders: int = 1  # the nodes that have those

    @property
    def width(self) -> int:
        """How many candidates to keep in flight: enough to keep the devices busy, and no more, since a
        strategy learns nothing from a candidate that is still waiting."""
        return min(self.build_slots, 8 * self.devices) + self.devices + 1


@dataclass(frozen=True)
class ClusterState:
    """Sent once the nodes present at the start have reported, and after every change."""

    pools: Mapping[str, Pool]  # by DeviceType.key
    nodes: int
    problems: tuple[str, ...]
    held: Mapping[DeviceId, str] = field(default_factory=dict)  # the devices that it has, each with its type's key
    # Of each pool, the part that the run holds or could reserve now, within its cap.
    within_reach: Mapping[str, Pool] = field(default_factory=dict)
    awaited: frozenset[str] = frozenset()  # the types whose jobs wait, because other jobs hold all that they need
    can_grow: bool = False  # whether an autoscaler may add nodes
    accelerators: tuple[str, ...] = ()  # the types of GPU that the cluster has names for


@dataclass(frozen=True)
class Done:
    """A job's result."""

    ticket: int
    result: Any  # what the node's method for that kind of job returns
    seconds: float  # for which it held its device or its core
    device: DeviceId | None = None  # None for a build


@dataclass(frozen=True)
class Lost:
    """The job was tried several times, and each time something other than the candidate failed."""

    ticket: int
    reason: str


@dataclass(frozen=True)
class Notice:
    """A warning for the user."""

    text: str


@dataclass(frozen=True)
class Fatal:
    """The executor is gone."""

    text: str


Request = Submit | Seek | Cancel | Forget | Release
Event = ClusterState | Done | Lost | Notice | Fatal
