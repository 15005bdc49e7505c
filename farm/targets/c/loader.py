"""Calls an exported C kernel."""

import ctypes
import struct
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from farm.records.errors import FarmError
from farm.records.export import Export
from farm.records.kernel import Arg
from farm.targets.binding import bind, host_array, returned
from farm.targets.loader import Loader
from farm.workers import host_cpu
from farm.workers.arrays import Array, dtype_of


class _Pair32(ctypes.Structure):
    _fields_ = (("real", ctypes.c_float), ("imag", ctypes.c_float))


class _Pair64(ctypes.Structure):
    _fields_ = (("real", ctypes.c_double), ("imag", ctypes.c_double))


def _by_value(value: Array) -> Any:
    """A scalar as a ctypes value that the ABI puts where the kernel looks for it."""
    match str(value.dtype):
        case "float16":  # in the low bits of a vector register, as a float is
            return ctypes.c_float.from_buffer_copy(value.tobytes() + bytes(2))
        case "bfloat16":
            return ctypes.c_uint16(*struct.unpack("H", value.tobytes()))
        case "float8_e4m3fn" | "float8_e5m2":
            return ctypes.c_uint8(*value.tobytes())
        case "complex64":
            return _Pair32.from_buffer_copy(value.tobytes())
        case "complex128":
            return _Pair64.from_buffer_copy(value.tobytes())
    return np.ctypeslib.as_ctypes_type(value.dtype)(value.item())


def open_library(content: bytes) -> ctypes.CDLL:
    libm, environment = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(64)
    # Loaded from a copy: for a path that it knows, the loader would give back an earlier export's code.
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.so")).write_bytes(content)
        # A library that was built with -ffast-math turns off subnormals for its host when it loads.
        libm.fegetenv(environment)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise FarmError(f"cannot load the exported library: {error}") from None
        finally:
            libm.fesetenv(environment)


class CpuLoader(Loader):
    """Calls an exported C kernel, on the caller's own arrays where it may."""

    @staticmethod
    def device_names(device: int) -> list[str]:
        return [host_cpu.describe().name]

    @staticmethod
    def can_run(export: Export, device: int) -> bool:
        return not host_cpu.lacking(export.assumes["arch"])

    def __init__(self, export: Export) -> None:
        if lacking := host_cpu.lacking(export.assumes["arch"]):
            raise FarmError(
                f"{export.name} was built for a CPU with {', '.join(lacking)}, which this one lacks; "
                "tune it here, or run the build_command in kernel.json"
            )
        (launch,) = export.launches
        self._export, self._alignment = export, export.assumes["aligned"]
        self._library = open_library(export.files[launch.module])
        self._entry = self._library[launch.function]
        self._entry.restype = None
        self._has_openmp = hasattr(self._library, "omp_set_num_threads")

    def __call__(self, *inputs: Any) -> Any:
        values, arguments, outputs = bind(self._export, inputs), [], []
        for arg in self._export.args:
            if arg.shape is None:
                arguments.append(_by_value(values[arg.name]))
                continue
            values[arg.name] = array = self._buffer(arg, values.get(arg.name))
            arguments.append(ctypes.c_void_p(array.ctypes.data))
            outputs += [array] if arg.is_output else []
        if self._has_openmp:
            before = self._library.omp_get_max_threads()
            self._library.omp_set_num_threads(self._export.assumes["threads"])
            self._entry(*arguments)
            self._library.omp_set_num_threads(before)
        else:
            self._entry(*arguments)
        return returned(outputs)

    def _buffer(self, arg: Arg, value: Any) -> Array:
        """The caller's own array where the kernel may use it as it is, and otherwise a new one."""
        given = host_array(arg, value) if arg.is_input else None
        if (
            given is not None
            and arg.role == "in"
            and given.flags.c_contiguous
            and given.ctypes.data % self._alignment == 0
        ):
            return given
        memory = np.empty(arg.nbytes + self._alignment, np.uint8)
        start = -memory.ctypes.data % self._alignment
        array = memory[start : start + arg.nbytes].view(dtype_of(arg.dtype)).reshape(arg.shape or ())
        if given is not None or arg.fill is not None:
            array[...] = arg.fill if given is None else given
        return array


LOADER = CpuLoader
