"""Runners hold a device's memory and call builds on it. Each module names its class in `RUNNER`.

A runner lives for one measuring job, in a sandbox. It moves bytes and reads clocks; what to check and
how many samples to take is the same for every target, and is decided elsewhere.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Protocol

from farm.records.data_sets import Fence
from farm.records.device import Device
from farm.records.job import Build
from farm.records.kernel import Workload
from farm.workers.arrays import Array, Bytes
from farm.workers.buffers import Buffers


class Sensors(Protocol):
    """A device's meters. A reading that it does not give is None."""

    def joules(self) -> float | None: ...

    def watts(self) -> float | None: ...

    def sample(self) -> dict[str, float | None]: ...


class Loaded(ABC):
    """A build that is ready to call. A failure to launch, or a fault, raises `CandidateError`."""

    # About the last call. If it ran only a part of the launch: for each output, the bytes that it did not settle.
    unchecked: Mapping[str, Array] = MappingProxyType({})
    conditions: Mapping[str, Any] = MappingProxyType({})
    compiles_at_first = False  # so that its first call is checked, but tells nothing of its speed

    @abstractmethod
    def call(self) -> float:
        """Call it once on the buffers as they are, wait for it, and return the milliseconds that it took."""

    @abstractmethod
    def time(self, calls: int) -> float:
        """Return the mean milliseconds of `calls` calls, by the workload's method.

        Each call finds the outputs that have data (`inout` ones) restored and, for `cache = "cold"`,
        the caches flushed. Neither is counted.
        """

    def run(self, calls: int) -> tuple[int, float]:
        """Keep the device busy with about so many calls. Returns how many it made, and their milliseconds in all."""
        return calls, calls * self.time(calls)


class Runner(ABC):
    """Holds one workload's buffers on a device, and loads builds there."""

    # Shorter kernels are called several times for one sample.
    MIN_SAMPLE_MS: ClassVar[float] = 0.4
    # Whether the caller's thread runs the kernel, so that a sample includes any time for which it loses its CPU.
    RUNS_ON_THIS_THREAD: ClassVar[bool] = False

    @staticmethod
    @abstractmethod
    def devices(arch: str | None) -> list[Device]:
        """This machine's devices; `arch` is for an emulator. Raise `FarmError`, with the remedy, if there are none."""

    @staticmethod  # noqa: B027
    def require_health(device: Device) -> None:
        """Raise `WorkerError` if the device itself has failed. It is asked in a new process, after a crash."""

    @abstractmethod
    def __init__(self, device: Device, workload: Workload, data: Mapping[str, Bytes], folder: Path) -> None:
        """Allocate each buffer with `GUARD_BYTES` before and after it.

        `data` has the contents of each arg that has any. `folder` is empty and is removed after the job.
        """

    @abstractmethod
    def buffers(self) -> Buffers: ...

    @abstractmethod
    def load(self, build: Build) -> Loaded: ...

    def switch_to(self, workload: Workload, data: Mapping[str, Bytes]) -> None:  # noqa: B027
        """The next calls are checked ones on another data set. Set what the checker does not: modules' variables."""

    def fence(self, side: Fence) -> None:
        """Before any load: make a checked call fault if it touches memory on that side of a buffer."""
        raise NotImplementedError

    def sensors(self) -> Sensors | None:
        return None

    def timing(self) -> AbstractContextManager[dict[str, Any]]:
        """Surround the timed calls. By its end the dict holds the conditions, as JSON values.

        A key `disturbed`, whose value says why, asks for the timing to be repeated.
        """
        return nullcontext({})

    def close(self) -> None:  # noqa: B027
        """Free what the process would keep after the job."""


class HostCheckedRunner(Runner):
    """A runner whose buffers are copied to the host to be checked."""

    def buffers(self) -> Buffers:
        return Buffers(self.read, self.write)

    @abstractmethod
    def write(self, name: str, offset: int, content: Bytes) -> None:
        """Copy into a buffer's allocation. Offset 0 is the start of its first guard zone."""

    @abstractmethod
    def read(self, name: str) -> Bytes:
        """A buffer's whole allocation, guard zones included. Valid until the next call or write."""
