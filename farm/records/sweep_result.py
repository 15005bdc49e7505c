"""What a sweep finds for one task."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from farm.records.measurement import Trial

Word = Literal["new", "same", "gain", "regression", "unchecked", "estimated"]


@dataclass(frozen=True)
class Finding:
    """How a winner compares with the last sweep's."""

    verdict: Word
    previous_time_ms: float | None = None
    ratio: float | None = None  # of its time to the last winner's
    compared: Literal["side by side", "with the stored time"] | None = None
    noise: float = 0  # the share by which this sweep's times may be off, whatever the kernel does
    changed: Mapping[str, Any] = field(default_factory=dict)  # "source", "toolchain" and so on: [before, after]
    # A regression of this or an earlier sweep that is neither undone nor accepted: the sweep that `found` it,
    # the `previous_time_ms` before it, the `ratio` that is left, how it was `compared`, and what had `changed`.
    unresolved: Mapping[str, Any] | None = None
    gain: float | None = None  # the cost of the config that the sweep began with, over the winner's
    gain_over: Literal["previous winner", "default"] | None = None


@dataclass(frozen=True)
class SweepResult:
    """An earlier sweep's result for a kernel, shape and device name."""

    task_id: int
    version: str  # as users see it
    toolchain: str
    driver: str
    spec: Mapping[str, Any]
    trial: Trial
    finding: Finding
