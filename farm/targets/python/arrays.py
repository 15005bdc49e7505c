"""The kinds of array that a function may take: views of the farm's memory, and the little that is done with them."""

import importlib
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from farm.records.errors import FarmError
from farm.records.kernel import Arg
from farm.targets.cuda.device_array import DeviceArray
from farm.targets.cuda.libcuda import driver
from farm.targets.python import ArrayKind
from farm.workers.arrays import ML_DTYPES, Array, Bytes, as_array, as_bytes, is_tensor, shaped


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value) or hasattr(value, "__cuda_array_interface__")


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def address_of(array: Any) -> int:
    if is_tensor(array):
        return int(array.data_ptr())
    interface = getattr(array, "__cuda_array_interface__", None) or array.__array_interface__
    return int(interface["data"][0])


def to_host(array: Any) -> Array:
    if isinstance(array, DeviceArray):
        with driver().visiting(driver().device_of(array.address)):
            driver().download(copy := np.empty(array.shape, array.dtype), array.address)
        return copy
    return as_array(array)


class Arrays(ABC):
    """One library's arrays, on the GPU of that number or else on the host. New work goes on `stream`."""

    def __init__(self, gpu: int | None, stream: int = 0) -> None:
        self.gpu, self.stream = gpu, stream

    @abstractmethod
    def view(self, arg: Arg, memory: Bytes | int) -> Any:
        """Of bytes on the host, or of an address on the GPU."""

    @abstractmethod
    def owns(self, value: Any) -> bool:
        """Whether it is of this kind."""

    @abstractmethod
    def new(self, arg: Arg) -> Any:
        """With no set contents."""

    @abstractmethod
    def assign(self, array: Any, values: Any) -> None:
        """`values` is any array with its dtype and as many elements."""

    def contiguous(self, arg: Arg, value: Any) -> Any:
        """`value` itself, if the function can take it."""
        return value if self.owns(value) and self.is_plain(value) else self.copy(arg, value)

    def copy(self, arg: Arg, value: Any) -> Any:
        self.assign(array := self.new(arg), value)
        return array

    def is_plain(self, array: Any) -> bool:
        """Whether it is laid out as those that the function was checked on."""
        return bool(array.flags.c_contiguous) and address_of(array) % 16 == 0


class _NumPy(Arrays):
    def view(self, arg: Arg, memory: Bytes | int) -> Any:
        assert not isinstance(memory, int)
        return shaped(arg, memory)

    def owns(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def new(self, arg: Arg) -> Any:
        return shaped(arg, np.empty(arg.nbytes, np.uint8))

    def assign(self, array: Any, values: Any) -> None:
        array[...] = to_host(values).reshape(array.shape)


class _Torch(Arrays):
    def __init__(self, gpu: int | None, stream: int = 0) -> None:
        import torch

        super().__init__(gpu, stream)
        self._torch, self._device = torch, torch.device("cpu") if gpu is None else torch.device("cuda", gpu)

    def view(self, arg: Arg, memory: Bytes | int) -> Any:
        # As bytes, since neither way of handing memory over knows bfloat16.
        if isinstance(memory, int):
            flat = self._torch.as_tensor(_bytes_at(memory, arg.nbytes), device=self._device)
        else:
            flat = self._torch.frombuffer(memory, dtype=self._torch.uint8)
        return flat.view(getattr(self._torch, arg.dtype)).reshape(arg.shape or ())

    def owns(self, value: Any) -> bool:
        return is_tensor(value)

    def new(self, arg: Arg) -> Any:
        return self._torch.empty(arg.shape or (), dtype=getattr(self._torch, arg.dtype), device=self._device)

    def assign(self, array: Any, values: Any) -> None:
        if isinstance(values, np.ndarray):
            values = self._torch.from_numpy(as_bytes(values).copy()).view(array.dtype)
        array.detach().copy_(self._torch.as_tensor(values).detach().reshape(array.shape))

    def is_plain(self, array: Any) -> bool:
        return bool(array.is_contiguous() and array.device == self._device and array.data_ptr() % 16 == 0)


class _CuPy(Arrays):
    def __init__(self, gpu: int | None, stream: int = 0) -> None:
        super().__init__(gpu, stream)
        self._cupy = importlib.import_module("cupy")

    def view(self, arg: Arg, memory: Bytes | int) -> Any:
        assert isinstance(memory, int)
        if arg.dtype in ML_DTYPES:
            raise FarmError(f"args.{arg.name}: CuPy has no {arg.dtype}; set arrays to torch or cuda")
        return self._cupy.asarray(_bytes_at(memory, arg.nbytes)).view(arg.dtype).reshape(arg.shape)

    def owns(self, value: Any) -> bool:
        return isinstance(value, self._cupy.ndarray)

    def new(self, arg: Arg) -> Any:
        return self._cupy.empty(arg.shape, arg.dtype)

    def assign(self, array: Any, values: Any) -> None:
        values = values if hasattr(values, "__cuda_array_interface__") else as_array(values)
        array[...] = self._cupy.asarray(values).reshape(array.shape)


class _Cuda(Arrays):
    def view(self, arg: Arg, memory: Bytes | int) -> Any:
        assert isinstance(memory, int)
        return DeviceArray.at(memory, arg, self.stream)

    def owns(self, value: Any) -> bool:
        return hasattr(value, "__cuda_array_interface__")

    def new(self, arg: Arg) -> Any:
        return DeviceArray(arg, self.gpu or 0, self.stream)

    def assign(self, array: Any, values: Any) -> None:
        with driver().visiting(self.gpu or 0):
            if not self.owns(values):
                driver().upload(address_of(array), as_bytes(as_array(values)))
            elif values.__cuda_array_interface__.get("strides"):
                raise ValueError("an array on the GPU must be contiguous")
            else:
                nbytes = int(np.prod(array.shape)) * array.dtype.itemsize
                driver().copy(address_of(array), address_of(values), nbytes, self.stream)

    def is_plain(self, array: Any) -> bool:
        return not array.__cuda_array_interface__.get("strides") and address_of(array) % 16 == 0


def _bytes_at(address: int, nbytes: int) -> DeviceArray:
    return DeviceArray.at(address, Arg("", "uint8", shape=(nbytes,)), None)


def arrays_of(kind: ArrayKind, gpu: int | None, stream: int = 0) -> Arrays:
    kinds: dict[str, Any] = {"numpy": _NumPy, "torch": _Torch, "cupy": _CuPy, "cuda": _Cuda}
    return kinds[kind](gpu, stream)  # type: ignore[no-any-return]
