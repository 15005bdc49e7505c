"""Arguments as NumPy arrays, and the raw files in which a workload's data is kept."""

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import numpy.typing as npt

from farm.records.kernel import Address, Arg, Argument, Fill, Struct, TensorMap, Workload

Array = npt.NDArray[Any]
Bytes = npt.NDArray[np.uint8]


ML_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")  # which NumPy lacks


def dtype_of(name: str) -> np.dtype[Any]:
    if name in ML_DTYPES:
        import ml_dtypes  # only here, so that a host with nothing but NumPy can run the other dtypes

        return cast("np.dtype[Any]", np.dtype(getattr(ml_dtypes, name)))
    return np.dtype(name)


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_array(value: Any) -> Array:
    """As `np.asarray`, but it also takes a torch tensor that requires grad, lies on a GPU, or has one of ML_DTYPES."""
    if "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray):
        return np.asarray(value.get())
    if not is_tensor(value):
        return np.asarray(value)
    if (name := str(value.dtype).removeprefix("torch.")) not in ML_DTYPES:
        return np.asarray(value.numpy(force=True))
    bits = value.detach().view(getattr(sys.modules["torch"], f"int{8 * value.element_size()}"))
    return np.asarray(bits.numpy(force=True)).view(dtype_of(name))


def as_bytes(array: Array) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def scalar(arg: Arg) -> Array:
    """A scalar arg's value in its own dtype, as an array of no dimensions."""
    return np.array(arg.value, dtype_of(arg.dtype))


def shaped(arg: Arg, content: Bytes) -> Array:
    return content.view(dtype_of(arg.dtype)).reshape(arg.shape or ())


def filled(arg: Arg) -> Bytes:
    """An array's contents, with its `fill` in every element."""
    return as_bytes(np.full(arg.shape or (), arg.fill, dtype_of(arg.dtype)))


def whole_fill(arg: Arg) -> Fill:
    element = np.array(arg.fill, dtype_of(arg.dtype))
    return Fill(arg.name, 0, arg.nbytes // element.itemsize, element.tobytes().hex())


def input_path(folder: Path, arg: Arg) -> Path:
    return folder / f"{arg.name}.input"


def expected_path(folder: Path, arg: Arg) -> Path:
    return folder / f"{arg.name}.expected"


def write_expected(workload: Workload, arg: Arg, values: Array, folder: Path) -> None:
    """As raw bytes. For a `verify` function they are pickled instead, since they may have any dtype and shape."""
    if workload.method.has_verify:
        expected_path(folder, arg).write_bytes(pickle.dumps(values))
    else:
        as_bytes(values).tofile(expected_path(folder, arg))


def unknown_path(folder: Path, arg: Arg) -> Path:
    """Where a baseline that ran only a part of its launch says which bytes it did not settle."""
    return folder / f"{arg.name}.unknown"


def tolerance_path(folder: Path, arg: Arg) -> Path:
    """Where an output's `atol` is, if it was worked out with the data."""
    return folder / f"{arg.name}.atol"


def map_file(path: Path) -> Bytes:
    """A file's bytes, read-only, so that no candidate can alter what it is checked against."""
    return np.asarray(np.memmap(path, np.uint8, "r"))


def struct_value(struct: Struct, values: Mapping[Any, Array]) -> Array:
    """Its bytes, in elements as large as its alignment."""
    content = np.zeros(struct.size, np.uint8)
    for offset, name in struct.fields:
        content[offset : offset + values[name].nbytes] = as_bytes(values[name])
    for offset, tensor_map in struct.maps:
        content[offset : offset + values[tensor_map].nbytes] = as_bytes(values[tensor_map])
    return content.view(f"V{struct.align}")


def argument_values(
    arguments: Sequence[Argument], values: Mapping[Any, Any], encode: Callable[[TensorMap, int], Array] | None = None
) -> list[Any]:
    """What a launch is passed. `values` has each scalar and each buffer's address; `encode` makes a tensor map."""
    if encode:
        every = [*arguments, *(its for each in arguments if isinstance(each, Struct) for _, its in each.maps)]
        maps = {each: encode(each, int(values[each.name])) for each in every if isinstance(each, TensorMap)}
        values = {**values, **{each: as_bytes(content).view(f"V{each.align}") for each, content in maps.items()}}

    def value(argument: Argument) -> Any:
        if isinstance(argument, Address):
            return np.array(int(values[argument.name]) + argument.offset, np.uint64)
        return struct_value(argument, values) if isinstance(argument, Struct) else values[argument]

    return list(map(value, arguments))


def packed(values: Sequence[Array]) -> bytes:
    """A kernel's parameter block: each value at a multiple of the size of its elements, as on a GPU up to 16 bytes."""
    block = b""
    for value in values:
        block += bytes(-len(block) % value.itemsize) + value.tobytes()
    return block
