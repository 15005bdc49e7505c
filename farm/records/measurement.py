"""What comes back from a worker, and what the store keeps of it."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

from farm.records import timing
from farm.records.candidate import Candidate

Status = Literal["ok", "compile_error", "launch_error", "wrong_result", "crash", "timeout"]
STATUSES: tuple[Status, ...] = get_args(Status)
UNTOUCHED = "it differs only where the reference writes nothing"  # a remark in the error of a wrong result
Purpose = Literal["search", "confirm"]


@dataclass(frozen=True)
class Measurement:
    """How one candidate fared. A failed build is a measurement too, with no samples."""

    status: Status
    samples_ms: tuple[float, ...] = ()
    error: str | None = None
    # The circumstances: node, device, calls in a sample, clocks, throttling, other processes.
    conditions: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def time_ms(self) -> float | None:
        return timing.typical(self.samples_ms) if self.status == "ok" else None

    @property
    def costs(self) -> tuple[float, ...]:
        """The samples of what the search minimises: a call's joules where they were measured, and else its time."""
        return tuple(self.conditions.get("joules") or self.samples_ms)

    @cached_property
    def cost(self) -> float | None:
        return timing.typical(self.costs) if self.status == "ok" else None

    @property
    def energy_j(self) -> float | None:
        return self.cost if self.conditions.get("joules") else None

    @property
    def is_disturbed(self) -> bool:
        """Whether its time may be a neighbour's doing, or the clocks'. It then decides nothing that a clean one can."""
        return self.status == "ok" and "disturbed" in self.conditions

    @property
    def held_s(self) -> float:
        """For how long checking and timing it held the device."""
        return float(self.conditions.get("held_s", 0))

    @property
    def spread_ms(self) -> float | None:
        return timing.spread(self.samples_ms) if self.status == "ok" else None


@dataclass(frozen=True)
class Trial:
    """A candidate with its measurement."""

    candidate: Candidate
    purpose: Purpose
    measurement: Measurement
    code: str | None = None  # Build.code; None if there was no build
    resources: Mapping[str, Any] = field(default_factory=dict)
    strategy: str | None = None
    evidence: str = "measured"
    features: Mapping[str, float] | None = None
    # Lets a commit be repeated after a lost connection without doubling the trial.
    uid: str = field(default_factory=lambda: uuid.uuid4().hex)
    policy: str | None = None  # the name of the policy that proposed it


class CandidateError(Exception):
    """Raised by a toolchain, a runner or a check for a failure that is the candidate's own."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message
        self.owner = 0  # which of a measuring job's builds it is

    def __str__(self) -> str:
        return self.message

    def measurement(self) -> Measurement:
        return Measurement(self.status, error=self.message)


class MisfitError(CandidateError):
    """The device cannot launch the candidate, for the size of its block, shared memory, cluster or cooperative grid."""

    def measurement(self) -> Measurement:
        return Measurement(self.status, error=self.message, conditions={"misfit": True})


class WorkerError(Exception):
    """A failure that is not the candidate's, such as a killed process or a full disk: try the job again."""
