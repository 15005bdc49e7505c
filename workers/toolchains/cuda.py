"""CUDA C++ with NVRTC and ptxas. Neither needs a GPU."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from records.errors import FarmError
from records.job import Build, BuildJob
from workers.toolchains import cuda_tools, ptxas
from workers.toolchains.source import candidate_files, write_files
from workers.toolchains.tool import compile_error

SOURCE = "kernel.cu"

# NVRTC has no C library. Kernels that were written for nvcc include these for what `host.h` supplies.
_HOST_HEADERS = (
    "assert",
    "float",
    "inttypes",
    "limits",
    "math",
    "stddef",
    "stdint",
    "stdio",
    "stdlib",
    "string",
)
_HOST_NAMES = [name for stem in _HOST_HEADERS for name in (f"{stem}.h", f"c{stem}")]
_HOST_NAMES += ["stdbool.h", "cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h"]


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # the bindings raise several kinds when the library itself is missing
        raise FarmError(f"NVRTC was not found ({str(error).partition(chr(10))[0]}); {cuda_tools.REMEDY}") from None
    return nvrtc


def identify() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    assembler = cuda_tools.ptxas_version()
    if (major, minor) > tuple(map(int, assembler.split(".")[:2])):
        raise FarmError(f"NVRTC {major}.{minor} is newer than ptxas {assembler}; {cuda_tools.REMEDY}")
    return f"NVRTC {major}.{minor}, ptxas {assembler}"


def _text(get_size: Any, get: Any, program: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return bytes(buffer).rstrip(b"\0")


def compile_to_ptx(source: bytes, options: Sequence[str], names: Sequence[str]) -> tuple[bytes, list[str]]:
    """The PTX, and the name in it of each of `names`, which are C++ expressions such as `blur<TILE>`."""
    nvrtc = _nvrtc()
    host = [b'#include "kernelfarm_host.h"\n'] * len(_HOST_NAMES) + [Path(__file__).with_name("host.h").read_bytes()]
    host_names = [name.encode() for name in (*_HOST_NAMES, "kernelfarm_host.h")]
    _, program = nvrtc.nvrtcCreateProgram(source, SOURCE.encode(), len(host), host, host_names)
    try:
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _text(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            raise compile_error(log.decode(errors="replace") or status.name)
        lowered = [nvrtc.nvrtcGetLoweredName(program, name.encode())[1].decode() for name in names]
        return _text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program), lowered
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def build(job: BuildJob, folder: Path) -> Build:
    source = None
    if job.recipe:
        from workers.toolchains.generated import generate, launches_of

        job, source = generate(job, job.recipe)
    files = candidate_files(job, SOURCE)
    write_files(files, folder)
    symbols = [arg.name for arg in job.args if arg.symbol]
    options = [
        f"--gpu-architecture={job.arch.replace('sm_', 'compute_')}",
        "--device-as-default-execution-space",
        "--no-cache",  # its own cache would have every builder start the driver
        *(f"-I{include}" for include in (".", *cuda_tools.include_folders())),
        *ptxas.split_flags(job.sources.flags)[0],
    ]
    # Paths stay relative, so that the same source gives the same PTX in any folder.
    with contextlib.chdir(folder):
        ptx, lowered = compile_to_ptx(
            files[SOURCE], options, [] if source else [job.entry, *(f"&{s}" for s in symbols)]
        )
    if source is None:
        return ptxas.assemble_one(job, folder, ptx, lowered[0], dict(zip(symbols, lowered[1:], strict=True)), files)
    launches = launches_of(source, ptxas.CUBIN)
    return dataclasses.replace(ptxas.assemble(job, folder, ptx, launches, files), scratch=source.scratch)
