"""`farm.load` for the target wasm."""

from collections.abc import Mapping

import numpy as np

from farm.targets.loader import CopyingLoader
from farm.targets.wasm import instance
from farm.targets.wasm import runner as wasm_runner
from farm.workers.arrays import Array, as_bytes


class WasmLoader(CopyingLoader):
    """Calls an exported WebAssembly kernel on wasmtime."""

    @staticmethod
    def device_names(gpu: int | None) -> list[str]:
        return [each.name for each in wasm_runner.WasmRunner.devices(None)]

    def _open(self) -> None:
        (self._launch,) = self._export.launches
        self._instance = instance.Instance(self._export.files[self._launch.module])
        self._addresses, self._room = dict[str, int](), dict[str, int]()

    def _allocate(self) -> None:
        for arg in self._export.args:
            if arg.is_buffer and arg.nbytes > (room := self._room.get(arg.name, 0)):
                if room:
                    self._instance.call("free", instance.passed(np.array(self._addresses[arg.name], np.uint32))[1])
                self._room[arg.name] = 0
                self._addresses[arg.name] = self._instance.allocate(size := max(arg.nbytes, room + room // 2))
                self._room[arg.name] = size

    def _run(self, values: Mapping[str, Array]) -> None:
        for name, address in self._addresses.items():
            self._instance.view(address, values[name].nbytes)[:] = as_bytes(values[name])
        given = {**values, **{name: np.array(address, np.uint32) for name, address in self._addresses.items()}}
        arguments = (instance.passed(given[name])[1] for name in self._launch.names)
        self._instance.call(self._launch.function, *arguments)
        for arg in (arg for arg in self._export.args if arg.is_output):
            as_bytes(values[arg.name])[:] = self._instance.view(self._addresses[arg.name], arg.nbytes)


LOADER = WasmLoader
