"""Calls a winner of the emulator on the emulator, for a user who has no such GPU."""

from collections.abc import Mapping

import numpy as np

from farm.records.measurement import CandidateError
from farm.targets.cuda.emulator import emulated_map
from farm.targets.cuda.ptxas import PTX
from farm.targets.loader import CopyingLoader
from farm.workers.arrays import Array, argument_values, as_bytes, packed
from ptxopt.emulator.errors import KernelFaultError, LaunchError, UnsupportedError
from ptxopt.emulator.memory import Memory
from ptxopt.emulator.program import Program
from ptxopt.parser import parse


class EmulatedLoader(CopyingLoader):
    """Runs every block of each launch."""

    def _open(self) -> None:
        self._module = parse(self._export.files[PTX])

    def _allocate(self) -> None:
        self._memory = Memory()
        self._program = Program(self._module, self._memory)
        sizes = {arg.name: arg.nbytes for arg in self._export.args if arg.is_buffer} | self._export.scratch
        self._buffers = {name: self._memory.allocate(size, name) for name, size in sizes.items()}

    def _run(self, values: Mapping[str, Array]) -> None:
        for name in values.keys() & self._buffers.keys():
            self._buffers[name].content[:] = as_bytes(values[name])
        for name, symbol in self._export.symbols.items():
            self._program.variable(symbol)[: values[name].nbytes] = as_bytes(values[name])
        passed = {**values, **{name: np.array(each.address, np.uint64) for name, each in self._buffers.items()}}
        for launch in self._export.launches:
            geometry = launch.geometry
            assert geometry is not None
            arguments = packed(argument_values(launch.arguments, passed, emulated_map))
            try:
                self._program.kernel(launch.function).launch(
                    *(geometry.grid, geometry.block, geometry.shared_bytes, arguments),
                    unwritten=0xFF,
                    stale=False,
                    cluster=geometry.cluster,
                    cooperative=geometry.cooperative,
                )
            except (KernelFaultError, LaunchError, UnsupportedError) as error:
                raise CandidateError("crash", str(error)) from None
        for arg in (arg for arg in self._export.args if arg.is_output):
            as_bytes(values[arg.name])[:] = self._buffers[arg.name].content
