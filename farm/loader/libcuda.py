"""The few calls into NVIDIA's driver that loading needs. With ctypes, using an export needs no pycuda."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from records.errors import FarmError
from records.kernel import Arg
from workers.arrays import dtype_of

Handle = ctypes.c_void_p
Size = ctypes.c_size_t


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise FarmError("no GPU: NVIDIA's driver (libcuda.so.1) is not installed") from None


def call(name: str, *arguments: Any) -> None:
    if status := _library()[name](*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise FarmError(f"{name} failed: {(text.value or b'').decode() or status}")


def get(name: str, *arguments: Any) -> Handle:
    """Call a function whose first argument receives a handle or an address."""
    call(name, ctypes.byref(result := Handle()), *arguments)
    return result


def device_of(address: int) -> int:
    ordinal_attribute = 9
    call("cuPointerGetAttribute", ctypes.byref(ordinal := ctypes.c_int()), ordinal_attribute, Handle(address))
    return ordinal.value


def describe(device: int) -> tuple[str, str]:
    """Its name and its architecture."""
    call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), device)
    major_attribute, minor_attribute, digits = 75, 76, ""
    for attribute in (major_attribute, minor_attribute):
        call("cuDeviceGetAttribute", ctypes.byref(number := ctypes.c_int()), attribute, device)
        digits += str(number.value)
    return name.value.decode(), f"sm_{digits}"


@functools.cache
def _primary_context(device: int) -> Handle:
    return get("cuDevicePrimaryCtxRetain", device)


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """The primary context is the one that torch, CuPy and the CUDA runtime use."""
    call("cuCtxPushCurrent_v2", _primary_context(device))
    try:
        yield
    finally:
        get("cuCtxPopCurrent_v2")


def _free(device: int, address: int) -> None:
    with contextlib.suppress(FarmError), on_device(device):
        call("cuMemFree_v2", Handle(address))


class DeviceArray:
    """Memory on a GPU, which other libraries take through `__cuda_array_interface__`."""

    def __init__(self, arg: Arg, device: int, stream: int) -> None:
        self.shape, self.dtype, self._stream = arg.shape or (), dtype_of(arg.dtype), stream
        self.address = get("cuMemAlloc_v2", Size(max(arg.nbytes, 1))).value or 0
        weakref.finalize(self, _free, device, self.address).atexit = False

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        layout = {"shape": self.shape, "typestr": np.dtype(self.dtype).str, "strides": None}
        return {**layout, "data": (self.address, False), "stream": self._stream or 1, "version": 3}
