"""Matches what a caller passes to an exported kernel's args. A kernel trusts its pointers, so this is strict."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from farm.records.export import Export
from farm.records.kernel import Arg, is_inexact
from farm.workers.arrays import Array, as_array, dtype_of


def shape_of(value: Any) -> tuple[int, ...]:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    interface = getattr(value, "__cuda_array_interface__", None)
    return tuple(interface["shape"]) if interface else np.shape(value)


def bind(export: Export, given: Sequence[Any]) -> dict[str, Any]:
    """The value of every scalar and input array. The scalars may be left out, all together."""
    inputs = [arg for arg in export.args if arg.is_input]
    arrays = [arg for arg in inputs if arg.shape is not None]
    if len(given) not in (len(arrays), len(inputs)):
        names = ", ".join(arg.name for arg in arrays)
        raise TypeError(f"{export.name} takes {len(arrays)} arrays ({names}), but was given {len(given)}")
    passed = arrays if len(given) == len(arrays) else inputs
    values = {arg.name: value for arg, value in zip(passed, given, strict=True)}
    for arg in inputs:
        if arg.shape is None:
            value = values.get(arg.name, arg.value)
            # An integer is most likely a size, and another size would take the kernel out of its buffers.
            if not is_inexact(arg.dtype) and value != arg.value:
                raise ValueError(f"{export.name} was tuned for {arg.name} = {arg.value}, not {value!r}")
            values[arg.name] = as_array(value).astype(dtype_of(arg.dtype)).reshape(())
    return values | {arg.name: np.zeros((), np.uint64) for arg in export.args if arg.is_null}


def require_layout(arg: Arg, dtype: str, shape: Sequence[int]) -> None:
    if dtype != arg.dtype:
        raise TypeError(f"{arg.name} must have the dtype {arg.dtype}, not {dtype}")
    if tuple(shape) != arg.shape:
        raise ValueError(f"{arg.name} must have the shape {arg.shape}, not {tuple(shape)}")


def host_array(arg: Arg, value: Any) -> Array:
    array = as_array(value)
    require_layout(arg, str(array.dtype), array.shape)
    return array


def returned(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
