"""Results that were recorded elsewhere."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from farm.records.candidate import Candidate, Shape, Value
from farm.records.measurement import Status

UNSOUND = ("wrong_result", "crash")

_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]{0,17}))(?:\.0+)?")
_SIX_PLACES = re.compile(r"-?[0-9]{1,12}\.[0-9]{6}")  # as C++'s `to_string` writes a double
_FRACTION = re.compile(r"-?[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?")


def typed(value: Value) -> Value:
    """What a tuner meant that writes every value as a string. "007" and "11.10" may be names, and stay."""
    if not isinstance(value, str):
        return value
    if whole := _WHOLE.fullmatch(value):
        return int(whole[1])
    if _SIX_PLACES.fullmatch(value) or (_FRACTION.fullmatch(value) and repr(float(value)) == value):
        return int(number) if (number := float(value)).is_integer() and abs(number) < 2**63 else number
    return {"true": True, "false": False}.get(value.lower(), value)


class Outcome(Protocol):
    """What came of one config in a recorded table."""

    @property
    def status(self) -> Status: ...
    @property
    def time_ms(self) -> float | None: ...


def representative(repeats: Sequence[Outcome]) -> int:
    """Which of one candidate's rows stands for it: one that went wrong, or else the median, so that luck wins nothing.
    Of two in the middle it is the faster, since a disturbance only ever slows a kernel."""
    if (wrong := next((at for at, each in enumerate(repeats) if each.status in UNSOUND), None)) is not None:
        return wrong
    timed = sorted((each.time_ms, at) for at, each in enumerate(repeats) if each.time_ms)
    return timed[(len(timed) - 1) // 2][1] if timed else 0


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a recorded table."""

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
    # An earlier import of the same file may have taken these columns for parameters, or this name for the device.
    other_columns: tuple[str, ...] = field(default=(), compare=False)
    file_stem: str = field(default="", compare=False)
    part_of: object = field(default=None, compare=False)  # the same for the shapes that one table was parted into

    @cached_property
    def representatives(self) -> dict[Candidate, int]:
        """The number of the row that stands for each candidate."""
        first: dict[Candidate, int] = {}
        repeated: dict[int, list[int]] = {}
        for number, row in enumerate(self.rows):
            if (earlier := first.setdefault(row.candidate, number)) != number:
                repeated.setdefault(earlier, [earlier]).append(number)
        for earlier, numbers in repeated.items():
            first[self.rows[earlier].candidate] = numbers[representative([self.rows[each] for each in numbers])]
        return first

    @cached_property
    def winner(self) -> Row | None:
        rows = (self.rows[number] for number in self.representatives.values())
        return min((row for row in rows if row.time_ms), key=lambda row: row.time_ms or 0, default=None)

    @property
    def optimum_ms(self) -> float | None:
        return self.winner.time_ms if self.winner else None
