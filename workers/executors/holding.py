"""What a run has reserved on one node, and how much of that its jobs use. All of a run's targets share it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Use:
    """What one job takes of a node."""

    gpu: str | None = None
    cores: int = 0
    is_timing: bool = False  # a CPU timing pauses the machine's builds, so it can run on their cores


class Holding:
    """Jobs start on `cores` and `gpus`. The reserved ones also include those that are on their way back.

    With `is_whole`, the node is not shared through reservations, and admits any job.
    """

    def __init__(self, is_whole: bool = False) -> None:
        self.is_whole = is_whole
        self.cores = self.reserved_cores = self.busy_cores = 0
        self.gpus, self.reserved_gpus, self.busy_gpus = set[str](), set[str](), set[str]()
        self.unsettled_until = 0.0  # a worker that was ended may have processes until then, so nothing is given back
        self._timings: list[int] = []
        self._peak_cores, self._used_gpus = 0, set[str]()

    @property
    def needed_cores(self) -> int:
        return max([self.busy_cores, *self._timings])

    def has(self, use: Use) -> bool:
        """Whether the job could run if no other did."""
        return self.is_whole or (use.cores <= self.cores if use.gpu is None else use.gpu in self.gpus)

    def admits(self, use: Use) -> bool:
        if self.is_whole:
            return True
        if use.gpu is not None:
            return use.gpu in self.gpus and use.gpu not in self.busy_gpus
        return use.cores <= self.cores - (0 if use.is_timing else self.busy_cores)

    def take(self, use: Use) -> None:
        if use.gpu is not None:
            self.busy_gpus.add(use.gpu)
            self._used_gpus.add(use.gpu)
        elif use.is_timing:
            self._timings.append(use.cores)
        else:
            self.busy_cores += use.cores
        self._peak_cores = max(self._peak_cores, self.needed_cores)

    def give(self, use: Use) -> None:
        if use.gpu is not None:
            self.busy_gpus.discard(use.gpu)
        elif use.is_timing:
            self._timings.remove(use.cores)
        else:
            self.busy_cores -= use.cores

    def collect_use(self) -> tuple[int, set[str]]:
        """The most cores that were needed at once since the last call, and the GPUs that were used."""
        used = self._peak_cores, self._used_gpus
        self._peak_cores, self._used_gpus = self.needed_cores, set(self.busy_gpus)
        return used
