"""Reads a caller's values. Each gives a layout, on which a call's checks depend, and a word: its address or number.

Every call of a loaded kernel runs these, so a reader does no more than fetch attributes into a plain tuple.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from farm.targets.layouts import DATA_OFFSET, Kind, Layout, pointer_at
from farm.workers.arrays import Array

Reading = tuple[tuple[Any, ...], Any]

_LEGACY_STREAM = 1  # the array interface's name for the stream 0


def _ndarray(value: Array) -> Reading:
    flags, address = value.flags, pointer_at(id(value) + DATA_OFFSET).value
    return ("numpy", value.dtype, value.shape, flags.c_contiguous, flags.writeable), address


def _tensor(value: Any) -> Reading:
    return ("torch", value.dtype, value.shape, value.is_contiguous(), value.is_cpu or value.device), value.data_ptr()


@functools.cache
def _gpu_finder() -> Callable[[int], int]:
    from farm.targets.cuda.libcuda import driver

    return driver().device_of if driver().device_count() > 1 else lambda address: 0


def _device_array(kind: Kind, interface: dict[str, Any]) -> Reading:
    (address, is_read_only), strides = interface["data"], interface.get("strides")
    gpu = _gpu_finder()(address) if address else 0
    layout = interface["typestr"], tuple(interface["shape"]), strides and tuple(strides), is_read_only
    return (kind, *layout, gpu, interface.get("stream")), address


def _foreign(value: Any) -> Reading:
    interface = getattr(value, "__cuda_array_interface__", None)
    return _device_array("cuda", interface) if interface else (("other",), None)


def _without_memory(value: Any) -> Reading:
    raise TypeError(f"a {type(value).__name__} has no memory to pass; to trace a kernel, call its `torch_op`")


def _reader_of(kind: type) -> Callable[[Any], Reading]:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and issubclass(kind, torch.Tensor):
        return _tensor if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else _without_memory  # type: ignore[attr-defined]
    if cupy and issubclass(kind, cupy.ndarray):
        return lambda value: _device_array("cupy", value.__cuda_array_interface__)
    if issubclass(kind, np.ndarray):
        return _ndarray
    if issubclass(kind, int | np.integer | np.bool_):
        return lambda value: (("integer", value), value)
    if issubclass(kind, float | np.floating):
        return lambda value: (("real",), value)
    if issubclass(kind, complex | np.complexfloating):
        return lambda value: (("complex",), value)
    return (lambda value: (("none",), None)) if kind is type(None) else _foreign


READERS: dict[type, Callable[[Any], Reading]] = {}  # for the types that `read` has met


def read(value: Any) -> Reading:
    kind = type(value)
    return (READERS.get(kind) or READERS.setdefault(kind, _reader_of(kind)))(value)


def layout_of(value: Any) -> Layout:
    """What its reader found, in terms that are the same for all kinds."""
    match read(value)[0]:
        case ("numpy", dtype, shape, is_dense, is_writable):
            return Layout("numpy", _name_of(dtype), shape, is_dense, is_writable)
        case ("torch", dtype, shape, is_dense, device):
            if device is not True and device.type != "cuda":
                raise ValueError(f"a kernel takes tensors on the CPU or on an NVIDIA GPU, not on {device}")
            name, gpu = str(dtype).removeprefix("torch."), None if device is True else device.index
            return Layout("torch", name, tuple(shape), is_dense, gpu=gpu)
        case (kind, typestr, shape, strides, is_read_only, gpu, stream):
            dtype, stream = np.dtype(typestr), 0 if stream == _LEGACY_STREAM else stream
            dense = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            is_dense = all(size == 1 or a == b for size, a, b in zip(shape, strides or dense, dense, strict=True))
            return Layout(kind, _name_of(dtype), shape, is_dense, not is_read_only, gpu, stream)
        case ("integer", number):
            return Layout("integer", value=int(number))
        case other:
            return Layout(other[0])


_name_of = functools.lru_cache(64)(str)  # NumPy takes microseconds to name a dtype
