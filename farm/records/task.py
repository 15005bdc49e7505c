"""What is tuned, and what came of it, as the store keeps them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from farm.records.candidate import Shape
from farm.records.data_sets import Coverage
from farm.records.device import DeviceType
from farm.records.digest import FileDigests, digest
from farm.records.job import Build
from farm.records.log import Subject
from farm.records.measurement import Trial


@dataclass(frozen=True)
class Origin:
    """Where a task's spec lay, and what it and its files held."""

    spec: str
    files: FileDigests
    builder: str | None  # the machine that built the candidates, unless a cluster did


@dataclass(frozen=True)
class Task:
    """One version of a kernel at one shape on one device model. Only trials of one task are comparable."""

    kernel: str
    version: str  # a key of the source with its includes, flags, arguments, launch, reference and method
    target: str
    shape: Shape
    device_type: DeviceType
    spec: Mapping[str, Any]  # as it was last tuned with, for the record
    flops: float | None = None
    bytes: float | None = None
    # Tells apart tasks of one version whose reference (`.r...`) or builds (`.h...`) read files with other contents,
    # and Triton's calls whose grids or hooks differ (`.g...`).
    revision: str = ""
    opened: FileDigests = field(default_factory=dict)  # by the reference, and not part of the version
    origin: Origin | None = None

    @cached_property
    def key(self) -> str:
        return task_key(self.kernel, self.version, self.shape, self.device_type) + self.revision

    @property
    def objective(self) -> str:
        return str(self.spec.get("measure", {}).get("objective", "time"))

    @property
    def subject(self) -> Subject:
        device = self.device_type.device
        return Subject(self.kernel, self.shape, device.name, device.arch, device.limits, self.objective)


@dataclass(frozen=True)
class Winner:
    """A task's fastest correct candidate, with the default's trial to compare it with."""

    trial: Trial
    build: Build
    default: Trial | None
    coverage: Coverage | None = None


def task_key(kernel: str, version: str, shape: Shape, device_type: DeviceType) -> str:
    """With no revision."""
    return digest(kernel, version, shape, device_type.key)


def revision_of(key: str) -> str:
    return "".join(key.partition(".")[1:])


def version_label(version: str, revision: str) -> str:
    """What users see, and give to `--version`."""
    return version[:12] + revision
