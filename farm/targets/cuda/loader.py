"""Loads an exported CUDA or PTX kernel."""

import contextlib

from farm.records.errors import FarmError
from farm.records.export import Export
from farm.targets.binding import Call
from farm.targets.cuda.libcuda import driver
from farm.targets.cuda.planner import CudaPlanner, Modules
from farm.targets.loader import Allocator, Loader
from farm.targets.plan import Plan


class CudaLoader(Loader):
    """A kernel's modules, on each GPU that it has been called for."""

    @staticmethod
    def device_names(gpu: int | None) -> list[str]:
        return [driver().device_name(gpu or 0)]

    @staticmethod
    def can_run(export: Export, gpu: int | None) -> bool:
        return bool(export.assumes["arch"] == f"sm_{driver().capability(gpu or 0)}")

    @staticmethod
    def emulator_for(export: Export) -> type[Loader] | None:
        with contextlib.suppress(FarmError):
            if CudaLoader.can_run(export, 0):
                return None
        from farm.targets.cuda.emulated_loader import EmulatedLoader

        return EmulatedLoader

    def __init__(self, export: Export) -> None:
        self._driver, self._export = driver(), export
        self._modules: dict[int, Modules] = {}

    def plan(self, call: Call, allocator: Allocator | None) -> Plan:
        planner = CudaPlanner(call, allocator)
        with self._driver.visiting(planner.gpu):
            if planner.gpu not in self._modules:
                self._modules[planner.gpu] = Modules(self._export)
            return planner.launching(self._modules[planner.gpu])


LOADER = CudaLoader
