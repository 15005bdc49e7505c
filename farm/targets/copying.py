"""Calls exported OpenCL, WebAssembly and Metal kernels. Each call copies the arrays in and out."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from farm.records.errors import FarmError
from farm.records.export import Export
from farm.records.measurement import CandidateError
from farm.targets.binding import bind, host_array, returned
from farm.targets.c.loader import open_library
from farm.targets.metal import runner as metal_runner
from farm.targets.metal.toolchain import CHECK
from farm.targets.opencl import platforms
from farm.targets.wasm import instance
from farm.targets.wasm import runner as wasm_runner
from farm.workers.arrays import Array, as_bytes, dtype_of


class CopyingKernel(ABC):
    def __init__(self, export: Export) -> None:
        self._export, self._lock = export, threading.Lock()
        with self._failing():
            self._open()

    def __call__(self, *inputs: Any) -> Any:
        values = bind(self._export, inputs)
        for arg in self._export.args:
            if arg.shape is not None and arg.role == "out":
                values[arg.name] = np.full(arg.shape, arg.fill or 0, dtype_of(arg.dtype))
            elif arg.shape is not None:
                values[arg.name] = np.array(host_array(arg, values[arg.name]), order="C")
        with self._lock, self._failing():
            self._run(values)
        return returned([values[arg.name] for arg in self._export.args if arg.is_output])

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except CandidateError as error:
            raise FarmError(f"{self._export.name} cannot run here: {error}") from None

    @staticmethod
    def device_names() -> list[str]:
        """Of those that would run it here, the most likely first."""
        return []

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def _run(self, values: Mapping[str, Array]) -> None:
        """Leave the results in the outputs' arrays."""


class _OpenCl(CopyingKernel):
    @staticmethod
    def device_names() -> list[str]:
        return list(map(platforms.name_of, platforms.handles()))

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        with super()._failing(), platforms.failing_as("launch_error"):
            yield

    def _open(self) -> None:
        cl, export = platforms.api(), self._export
        context = platforms.context_of(export.device)
        self._queue, self._program = (
            cl.CommandQueue(context),
            platforms.program_from_source(context, export.modules),
        )
        sizes = {arg.name: arg.nbytes for arg in export.args if arg.is_buffer} | export.scratch
        self._buffers = {name: cl.Buffer(context, cl.mem_flags.READ_WRITE, size) for name, size in sizes.items()}
        self._kernels = [cl.Kernel(self._program, launch.function) for launch in export.launches]

    def _run(self, values: Mapping[str, Array]) -> None:
        cl, contents = platforms.api(), {name: as_bytes(value) for name, value in values.items()}
        for name in contents.keys() & self._buffers.keys():
            cl.enqueue_copy(self._queue, self._buffers[name], contents[name])
        for kernel, launch in zip(self._kernels, self._export.launches, strict=True):
            platforms.bind(kernel, launch, contents | self._buffers)
            platforms.enqueue(self._queue, kernel, launch)
        for name in (arg.name for arg in self._export.args if arg.is_output):
            cl.enqueue_copy(self._queue, contents[name], self._buffers[name])


class _Wasm(CopyingKernel):
    @staticmethod
    def device_names() -> list[str]:
        return [device.name for device in wasm_runner.WasmRunner.devices(None)]

    def _open(self) -> None:
        (self._launch,) = self._export.launches
        self._instance = instance.Instance(self._export.modules[self._launch.module])
        self._addresses = {arg.name: self._instance.allocate(arg.nbytes) for arg in self._export.args if arg.is_buffer}

    def _run(self, values: Mapping[str, Array]) -> None:
        for name, address in self._addresses.items():
            self._instance.view(address, values[name].nbytes)[:] = as_bytes(values[name])
        given = {**values, **{name: np.array(address, np.uint32) for name, address in self._addresses.items()}}
        arguments = (instance.passed(given[name])[1] for name in self._launch.arguments)
        self._instance.call(self._launch.function, *arguments)
        for arg in (arg for arg in self._export.args if arg.is_output):
            as_bytes(values[arg.name])[:] = self._instance.view(self._addresses[arg.name], arg.nbytes)


class _MetalCheck(CopyingKernel):
    def _open(self) -> None:
        self._check = open_library(self._export.modules[CHECK])

    def _run(self, values: Mapping[str, Array]) -> None:
        scratch = {name: np.full(size, 0xFF, np.uint8) for name, size in self._export.scratch.items()}
        metal_runner.dispatch(self._check, self._export.launches, {**values, **scratch})


COPYING: Mapping[str, type[CopyingKernel]] = {"opencl": _OpenCl, "wasm": _Wasm, "metal": _MetalCheck}
