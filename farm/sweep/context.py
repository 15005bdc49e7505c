"""What all parts of a running sweep share."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from farm.db.database import Database
from farm.db.sweeps import SweepStorage
from farm.sweep.config import SweepConfig
from farm.sweep.spending import added
from farm.tuning.device_use import DeviceUse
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
    use: DeviceUse = field(default_factory=DeviceUse)  # since it began, or was resumed
    trials: Counter[str] = field(default_factory=Counter)  # in that time, by the device's name
    problems: dict[str, dict[str, Any]] = field(default_factory=dict)  # by subject

    @property
    def left_s(self) -> float:
        return self.deadline - time.monotonic()

    def problem(self, subject: str, spec: object, message: str) -> None:
        if self.problems.get(subject, {}).get("message") != message:
            self.progress.warn(message)
        self.problems[subject] = {"spec": str(spec), "message": message}

    def whole_use(self) -> dict[str, dict[str, Any]]:
        """By the device's name."""
        return added(self.storage.devices_before, self.use.by_name(), self.trials)
