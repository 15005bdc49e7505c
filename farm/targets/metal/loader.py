"""`farm.load` for the target metal."""

from collections.abc import Mapping

import numpy as np

from farm.targets.c.loader import open_library
from farm.targets.loader import CopyingLoader
from farm.targets.metal import runner as metal_runner
from farm.targets.metal.toolchain import CHECK
from farm.workers.arrays import Array


class MetalLoader(CopyingLoader):
    """Calls an exported Metal kernel's check, on the CPU."""

    def _open(self) -> None:
        self._check = open_library(self._export.files[CHECK])

    def _run(self, values: Mapping[str, Array]) -> None:
        scratch = {name: np.full(size, 0xFF, np.uint8) for name, size in self._export.scratch.items()}
        metal_runner.dispatch(self._check, self._export.launches, {**values, **scratch})


LOADER = MetalLoader
