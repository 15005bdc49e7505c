"""Calls an exported CUDA or PTX kernel, on host arrays or in place on device arrays."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from farm.records.errors import FarmError
from farm.records.export import Export
from farm.records.kernel import DTYPE_BYTES, Arg
from farm.targets.binding import bind, host_array, require_layout, returned
from farm.targets.cuda.device_array import DeviceArray
from farm.targets.cuda.libcuda import driver
from farm.targets.cuda.tensor_maps import encoded
from farm.targets.loader import Loader
from farm.workers.arrays import ML_DTYPES, argument_values, dtype_of, is_tensor


def _is_torch(value: Any) -> bool:
    return is_tensor(value) and value.is_cuda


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
        is_opaque = arg.dtype in ML_DTYPES and dtype == f"V{DTYPE_BYTES[arg.dtype]}"
        require_layout(arg, arg.dtype if is_opaque else str(dtype), interface["shape"])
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


@contextlib.contextmanager
def on_their_device(arrays: Sequence[Any], addresses: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The GPU of these device arrays, and the stream of the first, with the others' streams waited for."""
    devices = {driver().device_of(address) for address in addresses if address} or {0}
    if len(devices) > 1:
        raise ValueError(f"the arrays lie on several GPUs: {sorted(devices)}")
    device, stream = devices.pop(), _stream(arrays[0]) if arrays else 0
    with driver().visiting(device):
        for other in set(map(_stream, arrays)) - {stream}:
            driver().synchronize(other)
        yield device, stream


def new_array(arg: Arg, like: Any, device: int, stream: int) -> Any:
    if _is_torch(like):
        return like.new_empty(arg.shape, dtype=getattr(sys.modules["torch"], arg.dtype))
    return DeviceArray(arg, device, stream)


class CudaLoader(Loader):
    """With device arrays it only puts work on their stream, so a CUDA graph can capture a call."""

    @staticmethod
    def device_of(inputs: Sequence[Any]) -> int:
        for value in filter(on_gpu, inputs):
            address = value.data_ptr() if _is_torch(value) else value.__cuda_array_interface__["data"][0]
            return driver().device_of(address)
        return 0

    @staticmethod
    def device_names(device: int) -> list[str]:
        return [driver().device_name(device)]

    @staticmethod
    def can_run(export: Export, device: int) -> bool:
        return bool(export.assumes["arch"] == f"sm_{driver().capability(device)}")

    @staticmethod
    def emulator_for(export: Export) -> type[Loader] | None:
        with contextlib.suppress(FarmError):
            if CudaLoader.can_run(export, 0):
                return None
        from farm.targets.cuda.emulated_loader import EmulatedLoader

        return EmulatedLoader

    def __init__(self, export: Export) -> None:
        self._driver, self._export = driver(), export
        self._modules: dict[int, dict[str, Any]] = {}  # for each GPU

    def __call__(self, *inputs: Any) -> Any:
        values = bind(self._export, inputs)
        resident = {
            arg.name: address_of(arg, values[arg.name]) for arg in self._export.args if on_gpu(values.get(arg.name))
        }
        self._check_assumptions(resident)
        with (
            on_their_device([values[name] for name in resident], list(resident.values())) as (device, stream),
            contextlib.ExitStack() as temporaries,
        ):
            addresses = self._place(values, resident, device, stream, temporaries)
            self._launch(device, stream, values, addresses)
            outputs = [arg for arg in self._export.args if arg.is_output]
            if resident:
                return returned([values[arg.name] for arg in outputs])
            arrays = [np.empty(arg.shape or (), dtype_of(arg.dtype)) for arg in outputs]
            for arg, array in zip(outputs, arrays, strict=True):
                self._driver.download(array, addresses[arg.name])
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
        self,
        values: dict[str, Any],
        resident: dict[str, int],
        device: int,
        stream: int,
        temporaries: contextlib.ExitStack,
    ) -> dict[str, int]:
        """Give each buffer that is not on the GPU yet a place there, which `values` or `temporaries` then holds."""
        addresses, like = dict(resident), next((values[name] for name in resident), None)
        scratch = {name: Arg(name, "uint8", "scratch", (size,)) for name, size in self._export.scratch.items()}
        for arg in (*self._export.args, *scratch.values()):
            if not arg.is_buffer or arg.name in resident:
                continue
            content = host_array(arg, values[arg.name]) if arg.is_input else None
            # A graph outlives this call, and so must its memory. torch's allocator sees to that by itself.
            if resident and not _is_torch(like) and not arg.is_output:
                address = temporaries.enter_context(self._driver.borrowed(arg.nbytes, stream))
            else:
                values[arg.name] = new_array(arg, like, device, stream)
                address = address_of(arg, values[arg.name])
            addresses[arg.name] = address
            if content is not None:
                self._driver.upload_on(address, np.ascontiguousarray(content), stream)
            elif arg.fill is not None:
                element = np.array(arg.fill, dtype_of(arg.dtype)).tobytes()
                self._driver.fill(address, element, arg.nbytes // len(element), stream)
        return addresses

    def _launch(self, device: int, stream: int, values: dict[str, Any], addresses: dict[str, int]) -> None:
        cuda = self._driver
        if device not in self._modules:
            names = {launch.module for launch in self._export.launches}
            self._modules[device] = {name: cuda.load_module(self._export.files[name]) for name in names}
        modules = self._modules[device]
        for arg in filter(lambda arg: arg.symbol, self._export.args):
            for module in modules.values():
                variable, _ = cuda.variable(module, self._export.symbols[arg.name])
                if arg.name in addresses:
                    cuda.copy(variable, addresses[arg.name], arg.nbytes, stream)
                else:
                    content = values[arg.name] if arg.shape is None else host_array(arg, values[arg.name])
                    cuda.upload_on(variable, np.ascontiguousarray(content), stream)
        passed = values | {name: np.array(address, np.uint64) for name, address in addresses.items()}
        for launch in self._export.launches:
            assert launch.geometry is not None
            function = cuda.function(modules[launch.module], launch.function)
            if launch.geometry.shared_bytes:
                cuda.allow_shared_bytes(function, launch.geometry.shared_bytes)
            cuda.launcher(function, launch.geometry, stream, argument_values(launch.arguments, passed, encoded))()


LOADER = CudaLoader
