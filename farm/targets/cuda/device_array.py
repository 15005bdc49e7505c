"""Memory on a GPU, for a caller who has no library that allocates it."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from farm.records.errors import FarmError
from farm.records.kernel import Arg
from farm.targets.cuda.libcuda import driver
from farm.workers.arrays import ML_DTYPES, dtype_of


def torch_stream() -> Callable[[int], int]:
    """What gives torch's current stream on a GPU. The public way makes an object, which takes microseconds."""
    torch = sys.modules["torch"]
    return getattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)


def _free(device: int, address: int) -> None:
    with contextlib.suppress(FarmError), driver().visiting(device):
        driver().free(address)


@functools.cache
def _typestr(dtype: np.dtype[Any]) -> str:
    return f"<V{dtype.itemsize}" if dtype.name in ML_DTYPES else dtype.str


class DeviceArray:
    """Other libraries take it through `__cuda_array_interface__`."""

    def __init__(self, arg: Arg, device: int, stream: int) -> None:
        self.shape, self.dtype = arg.shape or (), dtype_of(arg.dtype)
        self.stream: int | None = stream
        with driver().visiting(device):
            self.address = driver().allocate(max(arg.nbytes, 1))
        weakref.finalize(self, _free, device, self.address).atexit = False

    @classmethod
    def at(cls, address: int, arg: Arg, stream: int | None) -> "DeviceArray":
        """A view of memory that is another's. With no `stream`, whoever takes it need not wait for one."""
        view = cls.__new__(cls)
        view.shape, view.dtype, view.stream, view.address = arg.shape or (), dtype_of(arg.dtype), stream, address
        return view

    def data_ptr(self) -> int:
        """As a tensor's, so that Triton takes it."""
        return self.address

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        layout = {"shape": self.shape, "typestr": _typestr(self.dtype), "strides": None}
        stream = 1 if self.stream == 0 else self.stream  # the interface's name for the default one
        return {**layout, "data": (self.address, False), "stream": stream, "version": 3}
