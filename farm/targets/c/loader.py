"""Loads an exported C kernel."""

import ctypes
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from farm.records.errors import FarmError
from farm.records.export import Export
from farm.targets.binding import Call
from farm.targets.c.planner import CpuPlanner, argument_types
from farm.targets.loader import Allocator, Loader
from farm.targets.plan import Plan
from farm.workers import host_cpu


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


def _on_threads(entry: Callable[..., None], library: ctypes.CDLL, threads: int) -> Callable[..., None]:
    get_threads, set_threads = library.omp_get_max_threads, library.omp_set_num_threads

    def call(*arguments: Any) -> None:
        if (before := get_threads()) == threads:
            return entry(*arguments)
        set_threads(threads)
        try:
            return entry(*arguments)
        finally:
            set_threads(before)

    return call


class CpuLoader(Loader):
    """A kernel's library, in this process."""

    @staticmethod
    def device_names(gpu: int | None) -> list[str]:
        return [host_cpu.describe().name]

    @staticmethod
    def can_run(export: Export, gpu: int | None) -> bool:
        return not host_cpu.lacking(export.assumes["arch"])

    def __init__(self, export: Export) -> None:
        if lacking := host_cpu.lacking(export.assumes["arch"]):
            raise FarmError(
                f"{export.name} was built for a CPU with {', '.join(lacking)}, which this one lacks; "
                "tune it here, or run the build_command in kernel.json"
            )
        (launch,) = export.launches
        library = open_library(export.files[launch.module])
        entry = library[launch.function]
        entry.restype, entry.argtypes = None, argument_types(export.args)
        has_openmp = hasattr(library, "omp_set_num_threads")
        self._entry = _on_threads(entry, library, export.assumes["threads"]) if has_openmp else entry

    def plan(self, call: Call, allocator: Allocator | None) -> Plan:
        return CpuPlanner(call).calling(self._entry)


LOADER = CpuLoader
