"""NVRTC, NVIDIA's compiler of CUDA C++ to PTX, as a function."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from farm.records.errors import FarmError
from farm.targets.cuda import toolkit
from farm.workers.building.tool import compile_error

SOURCE = "kernel.cu"

# NVRTC has no C library. Kernels that were written for nvcc include these for what `host.h` supplies.
_HOST_HEADERS = "assert float inttypes limits math stddef stdint stdio stdlib string".split()
_HOST_NAMES = [name for stem in _HOST_HEADERS for name in (f"{stem}.h", f"c{stem}")]
_HOST_NAMES += ["stdbool.h", "cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h"]
_FIRST_WITH_A_CACHE = (12, 9)


@functools.cache
def library() -> ctypes.CDLL:
    found = toolkit.nvrtc()
    try:
        # NVRTC opens its builtins by name alone, which finds them in a wheel only if they are open already.
        ctypes.CDLL(f"{found.path.parent}/libnvrtc-builtins.so.{toolkit.dotted(found.version)}")
        loaded = ctypes.CDLL(str(found.path))
    except OSError as error:
        raise FarmError(f"NVRTC does not load ({error}); {toolkit.REMEDY}") from None
    loaded.nvrtcGetErrorString.restype = ctypes.c_char_p
    return loaded


def _strings(texts: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*texts)


def _text(get_size: Any, get: Any, program: ctypes.c_void_p) -> bytes:
    get_size(program, ctypes.byref(size := ctypes.c_size_t()))
    get(program, buffer := ctypes.create_string_buffer(size.value + 1))
    return buffer.value


def _lowered(program: ctypes.c_void_p, name: str) -> str:
    library().nvrtcGetLoweredName(program, name.encode(), ctypes.byref(text := ctypes.c_char_p()))
    return (text.value or b"").decode()


def compile_to_ptx(source: bytes, options: Sequence[str], names: Sequence[str]) -> tuple[bytes, list[str]]:
    """The PTX, and the name in it of each of `names`, which are C++ expressions such as `blur<TILE>`."""
    nvrtc, program = library(), ctypes.c_void_p()
    host = [b'#include "kernelfarm_host.h"\n'] * len(_HOST_NAMES) + [Path(__file__).with_name("host.h").read_bytes()]
    host_names = [name.encode() for name in (*_HOST_NAMES, "kernelfarm_host.h")]
    words = [*options, *(f"-I{folder}" for folder in toolkit.include_folders())]
    if toolkit.nvrtc().version >= _FIRST_WITH_A_CACHE:
        words.append("--no-cache")  # its own cache would have every builder start the driver
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source, SOURCE.encode(), len(host), _strings(host), _strings(host_names)
    )
    try:
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        if status := nvrtc.nvrtcCompileProgram(program, len(words), _strings([word.encode() for word in words])):
            log = _text(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            raise compile_error((log or nvrtc.nvrtcGetErrorString(status)).decode(errors="replace"))
        return _text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program), [_lowered(program, name) for name in names]
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
