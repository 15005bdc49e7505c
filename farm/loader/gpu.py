"""Calls an exported CUDA or PTX kernel, on host arrays or in place on device arrays."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from farm.loader import libcuda
from farm.loader.binding import bind, host_array, require_layout, returned
from farm.loader.libcuda import DeviceArray, Handle, Size, call, get
from farm.loader.manifest import Export
from records.kernel import Arg
from workers.arrays import Array, dtype_of

_MAX_DYNAMIC_SHARED_BYTES = 8  # a function attribute


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor) and value.is_cuda


def on_gpu(value: Any) -> bool:
    return _is_torch(value) or hasattr(value, "__cuda_array_interface__")


def address_of(arg: Arg, value: Any) -> int:
    """Of a device array, which must be just what the kernel was tuned on."""
    if _is_torch(value):
        require_layout(arg, str(value.dtype).removeprefix("torch."), value.shape)
        address, contiguous, read_only = value.data_ptr(), value.is_contiguous(), False
    else:
        interface = value.__cuda_array_interface__
        dtype = np.dtype(interface["typestr"])
        require_layout(arg, "bfloat16" if dtype == "V2" else str(dtype), interface["shape"])
        (address, read_only), shape = interface["data"], interface["shape"]
        dense = [dtype.itemsize * int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
        contiguous = all(
            n == 1 or a == b for n, a, b in zip(shape, interface.get("strides") or dense, dense, strict=True)
        )
    if not contiguous or (read_only and arg.is_output):
        raise ValueError(f"{arg.name} must be {'writable' if contiguous else 'contiguous'}")
    return int(address)


def _stream(value: Any) -> int:
    if _is_torch(value):
        return int(sys.modules["torch"].cuda.current_stream(value.device).cuda_stream)
    return int(value.__cuda_array_interface__.get("stream") or 0)


def gpu_of(inputs: Sequence[Any]) -> int:
    """Where a call with these would run."""
    call("cuInit", 0)
    for value in filter(on_gpu, inputs):
        return libcuda.device_of(value.data_ptr() if _is_torch(value) else value.__cuda_array_interface__["data"][0])
    return 0


@contextlib.contextmanager
def on_their_device(arrays: Sequence[Any], addresses: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The GPU of these device arrays, and the stream of the first, with the others' streams waited for."""
    devices = {libcuda.device_of(address) for address in addresses if address} or {0}
    if len(devices) > 1:
        raise ValueError(f"the arrays lie on several GPUs: {sorted(devices)}")
    device, stream = devices.pop(), _stream(arrays[0]) if arrays else 0
    with libcuda.on_device(device):
        for other in set(map(_stream, arrays)) - {stream}:
            call("cuStreamSynchronize", Handle(other))
        yield device, stream


def new_array(arg: Arg, like: Any, device: int, stream: int) -> Any:
    if _is_torch(like):
        return like.new_empty(arg.shape, dtype=getattr(sys.modules["torch"], arg.dtype))
    return DeviceArray(arg, device, stream)


def _upload(address: int, array: Array, stream: int) -> None:
    # From pageable memory, the call returns once the driver has taken the bytes.
    array = np.ascontiguousarray(array)
    call("cuMemcpyHtoDAsync_v2", Handle(address), Handle(array.ctypes.data), Size(array.nbytes), Handle(stream))


class GpuKernel:
    def __init__(self, export: Export) -> None:
        call("cuInit", 0)
        self._export = export
        self._modules: dict[int, dict[str, Handle]] = {}  # for each GPU

    def __call__(self, *inputs: Any) -> Any:
        values = bind(self._export, inputs)
        resident = {
            arg.name: address_of(arg, values[arg.name]) for arg in self._export.args if on_gpu(values.get(arg.name))
        }
        self._check_assumptions(resident)
        like = values[next(iter(resident))] if resident else None
        with on_their_device([values[name] for name in resident], list(resident.values())) as (device, stream):
            addresses = self._place(values, resident, like, device, stream)
            self._launch(device, stream, values, addresses)
            outputs = [arg for arg in self._export.args if arg.is_output]
            if resident:
                return returned([values[arg.name] for arg in outputs])
            arrays = [np.empty(arg.shape or (), dtype_of(arg.dtype)) for arg in outputs]
            for arg, array in zip(outputs, arrays, strict=True):
                call(
                    "cuMemcpyDtoH_v2",
                    Handle(array.ctypes.data),
                    Handle(addresses[arg.name]),
                    Size(arg.nbytes),
                )
            return returned(arrays)

    def _check_assumptions(self, resident: dict[str, int]) -> None:
        alignment = self._export.assumes["aligned"]
        buffers = [arg for arg in self._export.args if arg.name in resident and arg.is_buffer]
        for arg in buffers:
            if resident[arg.name] % alignment:
                raise ValueError(f"{arg.name} must start at a multiple of {alignment} bytes; pass a copy of this view")
            for other in buffers:
                apart = resident[other.name] - resident[arg.name]
                if arg.is_output and other is not arg and -other.nbytes < apart < arg.nbytes:
                    raise ValueError(f"{arg.name} and {other.name} must not overlap")

    def _place(
        self, values: dict[str, Any], resident: dict[str, int], like: Any, device: int, stream: int
    ) -> dict[str, int]:
        """Give each buffer that is not on the GPU yet a place there, which `values` then holds."""
        addresses = dict(resident)
        scratch = [Arg(name, "uint8", "out", (size,)) for name, size in self._export.scratch.items()]
        for arg in (*self._export.args, *scratch):
            if not arg.is_buffer or arg.name in resident:
                continue
            content = None if arg.role == "out" else host_array(arg, values[arg.name])
            values[arg.name] = new_array(arg, like, device, stream)
            addresses[arg.name] = address_of(arg, values[arg.name])
            if content is None and arg.fill is not None:
                content = np.full(arg.shape or (), arg.fill, dtype_of(arg.dtype))
            if content is not None:
                _upload(addresses[arg.name], content, stream)
        return addresses

    def _launch(self, device: int, stream: int, values: dict[str, Any], addresses: dict[str, int]) -> None:
        if device not in self._modules:
            self._modules[device] = {
                name: get("cuModuleLoadData", image) for name, image in self._export.modules.items()
            }
        modules = self._modules[device]
        for arg in filter(lambda arg: arg.symbol, self._export.args):
            for module in modules.values():
                variable = get("cuModuleGetGlobal_v2", None, module, self._export.symbols[arg.name].encode())
                if arg.name in addresses:
                    call(
                        "cuMemcpyDtoDAsync_v2",
                        variable,
                        Handle(addresses[arg.name]),
                        Size(arg.nbytes),
                        Handle(stream),
                    )
                else:
                    value = values[arg.name]
                    _upload(variable.value or 0, value if arg.shape is None else host_array(arg, value), stream)
        for launch in self._export.launches:
            geometry = launch.geometry
            assert geometry is not None
            function = get("cuModuleGetFunction", modules[launch.module], launch.function.encode())
            if geometry.shared_bytes:
                call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, geometry.shared_bytes)
            slots = [
                np.array(addresses[name], np.uint64) if name in addresses else values[name] for name in launch.arguments
            ]
            pointers = (Handle * len(slots))(*(slot.ctypes.data for slot in slots))
            sizes = [ctypes.c_uint(size) for size in (*geometry.grid, *geometry.block, geometry.shared_bytes)]
            call("cuLaunchKernel", function, *sizes, Handle(stream), pointers, None)
