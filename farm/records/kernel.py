"""A kernel's interface at one shape: its arguments, its launches, and how it is checked and timed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from farm.records.data_sets import USUAL

DTYPE_BYTES: Mapping[str, int] = {
    "bool": 1,
    **{f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}
LARGEST: Mapping[str, float] = {  # of the floats that are narrower than Python's
    "float8_e4m3fn": 448.0,
    "float8_e5m2": 57344.0,
    "float16": 65504.0,
    "bfloat16": 3.38e38,
    "float32": 3.4028235e38,
    "complex64": 3.4028235e38,
}

Role = Literal["in", "out", "inout", "scratch"]
Extent = tuple[int, int, int]
Number = int | float


def is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


@dataclass(frozen=True)
class Arg:
    """An array (`shape` is set) or a scalar (`value` is set). A field of a struct is named STRUCT.FIELD."""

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
    is_null: bool = False  # a null pointer, which is passed as the uint64 0
    is_tuned: bool = False  # a float scalar whose value is the config's choice, and not the caller's

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape or ()) * DTYPE_BYTES[self.dtype]

    @property
    def is_buffer(self) -> bool:
        """Whether the kernel gets a pointer to it."""
        return self.shape is not None and not self.symbol

    @property
    def is_output(self) -> bool:
        return self.role in ("out", "inout")

    @property
    def is_input(self) -> bool:
        """Whether its value is a caller's to give."""
        return self.role in ("in", "inout") and not self.is_null

    @property
    def has_data(self) -> bool:
        """Whether it is an array with set contents. Any other is scratch, or an output that starts poisoned."""
        return self.shape is not None and (self.is_input or self.is_supplied or self.is_restored)

    @property
    def is_restored(self) -> bool:
        """Whether it is an output whose contents the kernel counts on, so that each timed call must find them."""
        return self.role == "inout" or (self.role == "out" and self.fill is not None)


@dataclass(frozen=True)
class Struct:
    """Args that are passed as one value. `fields` has each one's offset and name; an array's field is its address."""

    name: str
    size: int
    align: int
    fields: tuple[tuple[int, str], ...]
    maps: tuple[tuple[int, "TensorMap"], ...] = ()  # the fields that are tensor maps


@dataclass(frozen=True)
class Address:
    """A pointer to so many bytes into an array."""

    name: str
    offset: int


@dataclass(frozen=True)
class TensorMap:
    """A descriptor for tensor copies, with the values of `cuTensorMapEncodeTiled`: the innermost dimension first."""

    name: str
    offset: int
    data_type: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all but the innermost dimension
    box: tuple[int, ...]
    swizzle: int
    fills_with_nans: bool
    steps: tuple[int, ...] = ()  # from one element that is copied to the next; none stands for ones
    align: int = 64  # of the kernel's parameter

    @property
    def layout(self) -> tuple[int, tuple[int, ...], tuple[int, ...], tuple[int, ...], tuple[int, ...], int, bool]:
        """What `ptxopt.tensor_maps.Tiling` takes after an address."""
        steps = self.steps or (1,) * len(self.sizes)
        return self.data_type, self.sizes, self.strides, self.box, steps, self.swizzle, self.fills_with_nans


@dataclass(frozen=True)
class Fill:
    """Sets a part of an array to one value."""

    name: str
    offset: int
    count: int
    element: str  # its bytes, in hexadecimal


Argument = str | Struct | Address | TensorMap  # a name is an arg's or a scratch buffer's


def _frozen(value: Any) -> Any:
    if isinstance(value, Mapping):
        kind = Struct if "fields" in value else TensorMap if "box" in value else Address
        return kind(**{key: _frozen(each) for key, each in value.items()})
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def arguments_from_json(stored: Sequence[Any]) -> tuple[Argument, ...]:
    return tuple(map(_frozen, stored))


@dataclass(frozen=True)
class Geometry:
    """The size of a GPU launch. `grid` counts blocks."""

    grid: Extent
    block: Extent
    shared_bytes: int = 0
    cluster: Extent | None = None  # in blocks
    cooperative: bool = False

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None and value is not False}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Geometry":
        cluster, cooperative = stored.get("cluster"), stored.get("cooperative", False)
        grid, block = tuple(stored["grid"]), tuple(stored["block"])
        return cls(grid, block, stored["shared_bytes"], cluster and tuple(cluster), cooperative)


@dataclass(frozen=True)
class Launch:
    """One call of a function in one of a build's files."""

    module: str
    function: str  # as the binary names it
    arguments: tuple[Argument, ...]  # in call order
    geometry: Geometry | None = None  # None on a CPU
    fills: tuple[Fill, ...] = ()  # which come before it, and are timed with it

    @property
    def names(self) -> list[str]:
        """Of all that it is passed, within a struct or not."""
        names: list[str] = []
        for each in self.arguments:
            if isinstance(each, Struct):
                names += [name for _, name in each.fields] + [its.name for _, its in each.maps]
            else:
                names.append(each if isinstance(each, str) else each.name)
        return names

    def as_json(self) -> dict[str, Any]:
        return {
            "module": self.module,
            "function": self.function,
            "arguments": [each if isinstance(each, str) else asdict(each) for each in self.arguments],
            "geometry": self.geometry and self.geometry.as_json(),
            **({"fills": list(map(vars, self.fills))} if self.fills else {}),
        }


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
    has_verify: bool = False  # whether the user's function compares the outputs, in the place of the tolerances
    uncompared: tuple[str, ...] = ()  # outputs that are restored before each call, and may then hold anything
    samples: int | None = None  # of each candidate's first trial, if the search is not to choose
    build_timeout_s: float = 60.0  # which a kernel that compiles in its first call has for that


@dataclass(frozen=True)
class Workload:
    """The arguments of one kernel at one shape. Their data is a folder of raw files, named by `key`."""

    key: str
    args: tuple[Arg, ...]
    method: Method
    data_set: str = USUAL
    jitter: int = 0  # from 1: its floats are those of the data set, moved by the tolerance in this one of several ways

    @property
    def compared(self) -> list[Arg]:
        return [arg for arg in self.args if arg.is_output and arg.name not in self.method.uncompared]
