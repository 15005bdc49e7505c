"""What all parts of a running sweep share."""

import time
from dataclasses import dataclass, field
from typing import Any

from farm.db.database import Database
from farm.db.sweeps import SweepStorage
from farm.sweep.config import SweepConfig
from farm.tuning.options import SearchOptions
from farm.tuning.progress import Progress


@dataclass
class SweepContext:
    """A running sweep's settings, store and deadline, with its use of the devices and its problems so far."""

    config: SweepConfig
    address: str | None
    options: SearchOptions
    database: Database
    storage: SweepStorage
    progress: Progress
    deadline: float  # by which all work on devices ends
    # For each device name: `devices` at most, `offered_s` and `busy_s` over all of them, and `trials`.
    use: dict[str, dict[str, Any]]
    problems: dict[str, dict[str, Any]] = field(default_factory=dict)  # by subject

    @property
    def left_s(self) -> float:
        return self.deadline - time.monotonic()

    def problem(self, subject: str, spec: object, message: str) -> None:
        if self.problems.get(subject, {}).get("message") != message:
            self.progress.warn(message)
        self.problems[subject] = {"spec": str(spec), "message": message}

    def use_of(self, device: str) -> dict[str, Any]:
        return self.use.setdefault(device, {"devices": 0, "offered_s": 0.0, "busy_s": 0.0, "trials": 0})
