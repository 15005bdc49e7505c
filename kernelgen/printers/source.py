"""What a printer gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kernelgen.ir.tensor_maps import TensorMap


@dataclass(frozen=True)
class Launch:
    """One launch of a generated GPU function."""

    function: str
    arguments: tuple[str, ...]  # the names of arguments and of scratch buffers
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int  # dynamic
    tensor_maps: tuple[TensorMap, ...] = ()  # which follow the arguments


@dataclass(frozen=True)
class Sizing:
    """What a kernel's run-time sizes decide, as expressions of them in Python's notation."""

    grids: tuple[tuple[str, ...], ...]  # of each launch
    scratch: Mapping[str, str]  # bytes by name
    tiles: tuple[int, ...]  # the steps in which its loops cover the sizes


@dataclass(frozen=True)
class Source:
    """Generated source text, with what is needed to build and call it."""

    text: str
    entry: str  # the function that takes the operator's arguments
    flags: tuple[str, ...] = ()  # that the compiler needs
    launches: tuple[Launch, ...] = ()  # on a GPU, what `entry` does
    scratch: Mapping[str, int] = field(default_factory=dict)  # bytes by name
    sizing: Sizing | None = None  # with one, `launches` and `scratch` are those of the largest sizes
