"""This machine's OpenCL devices, and programs and kernels for them."""

import contextlib
import functools
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from farm.records.device import Device
from farm.records.errors import FarmError
from farm.records.extras import import_extra
from farm.records.kernel import Geometry, Launch
from farm.records.measurement import CandidateError, Status, WorkerError
from farm.workers.arrays import argument_values
from farm.workers.building.source import write_files
from farm.workers.building.tool import compile_error

SOURCE, OPTIONS, BINARY = "kernel.cl", "options.txt", "program.bin"


def api() -> Any:
    return import_extra("pyopencl", "opencl", "OpenCL")


@contextlib.contextmanager
def failing_as(status: Status | None) -> Iterator[None]:
    """Turn the driver's errors into the candidate's failure or, for None, the worker's. A lack of memory is the
    worker's too, since a neighbour may cause it."""
    try:
        yield
    except api().Error as error:
        if status is None or isinstance(error, api().MemoryError):
            raise WorkerError(f"the OpenCL device failed: {error}") from None
        raise CandidateError(status, str(error)) from None


def _is_lost_on_this_cpu(handle: Any) -> bool:
    """PoCL takes a CPU that is newer than its LLVM for a `generic` one, and can then build nothing."""
    return "PoCL" in handle.version and handle.version.strip().endswith("-generic")


@functools.cache
def handles() -> list[Any]:
    """Of every platform, GPUs first. A process that has called this must not fork."""
    cl, found, causes = api(), [], ""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        platforms, causes = [], f" ({error})"
    for platform in platforms:
        try:
            found += [each for each in platform.get_devices() if each.available and each.compiler_available]
        except cl.Error as error:
            causes += f" ({platform.name}: {error})"
    if not found:
        raise FarmError(
            f"no OpenCL device was found{causes}; install your device's driver, or for the CPU the `opencl` extra, "
            "which brings PoCL"
        )
    if not (usable := [each for each in found if not _is_lost_on_this_cpu(each)]):
        raise FarmError(
            f"PoCL {found[0].driver_version} is too old to build for this CPU; install your system's PoCL, "
            "as with `apt install pocl-opencl-icd`"
        )
    return sorted(usable, key=lambda each: not each.type & cl.device_type.GPU)


def name_of(handle: Any) -> str:
    """A GPU has the same name under CUDA, and `--device` must be able to tell the two apart."""
    return f"{' '.join(handle.name.split())} (OpenCL)"


def describe(index: int) -> Device:
    handle = handles()[index]
    is_cpu = handle.type & api().device_type.CPU
    return Device(
        kind="opencl",
        name=name_of(handle),
        arch=handle.version.strip(),
        driver=f"{handle.platform.name} {handle.driver_version}".strip(),
        memory_bytes=handle.global_mem_size,
        limits={
            "multiprocessors": handle.max_compute_units,
            "max_threads": min(handle.max_work_group_size, *handle.max_work_item_sizes[:2]),
            "shared_bytes": handle.local_mem_size,
            "l2_bytes": handle.global_mem_cache_size,
            "float64": int("cl_khr_fp64" in handle.extensions.split()),
        },
        index=index,
        uid="cpu" if is_cpu else f"opencl-{index}",
    )


@functools.cache
def context_of(name: str) -> Any:
    """On the first device of that name, or else the first of all."""
    return api().Context([min(handles(), key=lambda handle: name_of(handle) != name)])


def _built(program: Any, context: Any, options: str) -> Any:
    cl = api()
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return program.build(options.encode())
    except cl.Error as error:
        log = program.get_build_info(context.devices[0], cl.program_build_info.LOG)
        raise compile_error(log.strip() or str(error)) from None


def program_from_source(context: Any, files: Mapping[str, bytes]) -> Any:
    """`files` are a build's. A source that does not build raises `CandidateError`."""
    with tempfile.TemporaryDirectory() as folder:
        write_files(files, Path(folder))
        # pyopencl's own `Program` adds options and keeps a cache in the user's home.
        program = api()._cl._Program(context, f'#line 1 "{SOURCE}"\n' + files[SOURCE].decode(errors="replace"))
        included = f'"{folder}"' if " " in folder else folder
        return _built(program, context, f"-I {included} {files[OPTIONS].decode()}")


def program_from_binary(context: Any, binary: bytes) -> Any:
    return _built(api()._cl._Program(context, context.devices, [binary]), context, "")


def global_size(geometry: Geometry) -> tuple[int, ...]:
    return tuple(groups * size for groups, size in zip(geometry.grid, geometry.block, strict=True))


def bind(kernel: Any, launch: Launch, values: Mapping[str, Any]) -> None:
    """`values` are buffers, and scalars' bytes. Local memory that the launch asks for is one more argument."""
    cl = api()
    assert launch.geometry is not None
    given = argument_values(launch.arguments, values)
    given += [cl.LocalMemory(launch.geometry.shared_bytes)] if launch.geometry.shared_bytes else []
    if kernel.num_args != len(given):
        raise CandidateError("launch_error", f"{launch.function} takes {kernel.num_args} arguments, not {len(given)}")
    for index, value in enumerate(given):
        kernel.set_arg(index, value)


def enqueue(queue: Any, kernel: Any, launch: Launch) -> Any:
    assert launch.geometry is not None
    return api().enqueue_nd_range_kernel(queue, kernel, global_size(launch.geometry), launch.geometry.block)


def with_loader_path() -> str:
    """The target's name with pyopencl's own ICD loader, if it has one: only that knows the PoCL that pip installs."""
    try:
        pyopencl = api()  # importing it also tells the loader where to look
    except FarmError:
        return "opencl"
    found = sorted(Path(pyopencl.__file__).parent.glob(".libs/libOpenCL*"))
    return f"opencl:{found[0]}" if found else "opencl"
