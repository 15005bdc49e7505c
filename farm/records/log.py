"""What learners read of a store."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from farm.records.candidate import Observation, Shape


@dataclass(frozen=True)
class Subject:
    """What is tuned and where, as far as a learner may use it."""

    kernel: str = ""
    shape: Shape = field(default_factory=dict)
    device: str = ""
    arch: str = ""
    limits: Mapping[str, int] = field(default_factory=dict)
    objective: str = "time"


@dataclass(frozen=True)
class Log:
    """The latest result of each candidate of one task, in the subject's objective."""

    subject: Subject
    observations: Sequence[Observation]
    evidence: str = "measured"

    @property
    def fastest_first(self) -> list[Observation]:
        """Failures come last. The order in which the trials were made does not show."""
        return sorted(self.observations, key=lambda each: (each.time_ms or math.inf, str(each.candidate)))

    @property
    def compares(self) -> bool:
        """Whether it tells one candidate from another."""
        return len(self.observations) > 1 and any(each.time_ms for each in self.observations)
