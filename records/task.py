"""What is tuned, and what came of it, as the store keeps them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from records.candidate import Shape
from records.device import Model
from records.digest import digest
from records.job import Build
from records.log import Subject
from records.measurement import Trial


@dataclass(frozen=True)
class Task:
    """One version of a kernel at one shape on one device model. Only trials of one task are comparable."""

    kernel: str
    version: str  # a key of the source with its includes, flags, arguments, launch, reference and method
    target: str
    shape: Shape
    model: Model
    spec: Mapping[str, Any]  # as it was last tuned with, for the record
    flops: float | None = None
    bytes: float | None = None

    @cached_property
    def key(self) -> str:
        return digest(self.kernel, self.version, self.shape, self.model.key)

    @property
    def subject(self) -> Subject:
        device = self.model.device
        return Subject(self.kernel, self.shape, device.name, device.arch, device.limits)


@dataclass(frozen=True)
class Winner:
    """A task's fastest correct candidate, with the default's trial to compare it with."""

    trial: Trial
    build: Build
    default: Trial | None
