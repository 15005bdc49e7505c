"""Arguments as NumPy arrays, and the raw files in which a workload's data is kept."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import numpy.typing as npt

from farm.records.kernel import Arg

Array = npt.NDArray[Any]
Bytes = npt.NDArray[np.uint8]


def dtype_of(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # only here, so that a host with nothing but NumPy can run the other dtypes

        return cast("np.dtype[Any]", np.dtype(ml_dtypes.bfloat16))
    return np.dtype(name)


def as_bytes(array: Array) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def scalar(arg: Arg) -> Array:
    """A scalar arg's value in its own dtype, as an array of no dimensions."""
    return np.array(arg.value, dtype_of(arg.dtype))


def input_path(folder: Path, arg: Arg) -> Path:
    return folder / f"{arg.name}.input"


def expected_path(folder: Path, arg: Arg) -> Path:
    return folder / f"{arg.name}.expected"


def unknown_path(folder: Path, arg: Arg) -> Path:
    """Where a baseline that ran only a part of its launch says which bytes it did not settle."""
    return folder / f"{arg.name}.unknown"


def tolerance_path(folder: Path, arg: Arg) -> Path:
    """Where an output's `atol` is, if it was worked out with the data."""
    return folder / f"{arg.name}.atol"


def map_file(path: Path) -> Bytes:
    """A file's bytes, read-only, so that no candidate can alter what it is checked against."""
    return np.asarray(np.memmap(path, np.uint8, "r"))


def packed(values: Sequence[Array]) -> bytes:
    """A GPU kernel's parameter block: each scalar or pointer at a multiple of its own size."""
    block = b""
    for value in values:
        block += bytes(-len(block) % value.itemsize) + value.tobytes()
    return block
