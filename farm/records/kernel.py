"""A kernel's interface at one shape: its arguments, its launches, and how it is checked and timed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from farm.records.data_sets import USUAL

DTYPE_BYTES: Mapping[str, int] = {
    "bool": 1,
    **{f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}

Role = Literal["in", "out", "inout"]
Number = int | float


def is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


@dataclass(frozen=True)
class Arg:
    """An array (`shape` is set) or a scalar (`value` is set)."""

    name: str
    dtype: str
    role: Role = "in"
    shape: tuple[int, ...] | None = None
    value: Number | None = None
    fill: Number | None = None
    range: tuple[Number, Number] | None = None
    is_supplied: bool = False  # whether its data is the user's
    symbol: bool = False  # copied to the module's variable of this name, not passed
    values: tuple[Number, ...] | None = None  # what its random data is drawn from

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape or ()) * DTYPE_BYTES[self.dtype]

    @property
    def is_buffer(self) -> bool:
        """Whether the kernel gets a pointer to it."""
        return self.shape is not None and not self.symbol

    @property
    def is_output(self) -> bool:
        return self.role != "in"

    @property
    def has_data(self) -> bool:
        """Whether it is an array with set contents. Any other array is an output that starts poisoned."""
        return self.shape is not None and (self.role != "out" or self.fill is not None)


@dataclass(frozen=True)
class Geometry:
    """The size of a GPU launch. `grid` counts blocks."""

    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int = 0


@dataclass(frozen=True)
class Launch:
    """One call of a function in one of a build's files."""

    module: str
    function: str  # as the binary names it
    arguments: tuple[str, ...]  # names of args and of scratch buffers, in call order
    geometry: Geometry | None = None  # None on a CPU


@dataclass(frozen=True)
class Method:
    """How candidates are checked and timed: a spec's `[measure]` table."""

    timeout_s: float = 10.0
    threads: int = 1
    cache: Literal["warm", "cold"] = "warm"
    timer: str = "events"
    rtol: float | None = None
    atol: float | None = None
    objective: Literal["time", "energy"] = "time"


@dataclass(frozen=True)
class Workload:
    """The arguments of one kernel at one shape. Their data is a folder of raw files, named by `key`."""

    key: str
    args: tuple[Arg, ...]
    method: Method
    data_set: str = USUAL
    jitter: int = 0  # from 1: its floats are those of the data set, moved by the tolerance in this one of several ways
