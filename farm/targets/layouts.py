"""What a loader knows of a caller's value when it plans a call."""

import ctypes
from typing import Literal, NamedTuple

from farm.workers.arrays import Array

Kind = Literal["numpy", "torch", "cupy", "cuda", "integer", "real", "complex", "none", "other"]

pointer_at = ctypes.c_size_t.from_address
DATA_OFFSET = object.__basicsize__  # where NumPy's ABI has an array's address


class Layout(NamedTuple):
    """All that a plan may depend on. The kind `cuda` is any other object with `__cuda_array_interface__`."""

    kind: Kind
    dtype: str = ""
    shape: tuple[int, ...] = ()
    is_dense: bool = True  # whether it is contiguous, in C order
    is_writable: bool = True
    gpu: int | None = None
    stream: int | None = None  # that its interface names
    value: int | None = None  # of an integer

    @property
    def is_array(self) -> bool:
        return self.kind in ("numpy", "torch", "cupy", "cuda")

    @property
    def place(self) -> str:
        return "the host" if self.gpu is None else f"GPU {self.gpu}"


def host_address(array: Array) -> int:
    """As `array.ctypes.data`, which takes longer than a small kernel."""
    return pointer_at(id(array) + DATA_OFFSET).value
