"""Results that were recorded elsewhere."""

from dataclasses import dataclass, field
from functools import cached_property

from records.candidate import Candidate, Shape
from records.measurement import Status

UNSOUND = ("wrong_result", "crash")


@dataclass(frozen=True, slots=True)
class Row:
    candidate: Candidate
    status: Status
    time_ms: float | None


@dataclass(frozen=True)
class Table:
    """Candidates of one kernel at one shape on one device, with how each fared."""

    kernel: str
    device: str
    parameters: tuple[str, ...]
    rows: tuple[Row, ...]
    shape: Shape = field(default_factory=dict)  # as far as it is known

    @cached_property
    def unsound(self) -> frozenset[Candidate]:
        """These never win, even if they have a row that is ok as well."""
        return frozenset(row.candidate for row in self.rows if row.status in UNSOUND)

    @cached_property
    def optimum_ms(self) -> float | None:
        return min(
            (row.time_ms for row in self.rows if row.time_ms and row.candidate not in self.unsound), default=None
        )
