"""Exported kernels as Python functions."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from farm.loader.manifest import read_export
from records.errors import FarmError


def load(folder: str | os.PathLike[str]) -> Callable[..., Any]:
    export = read_export(Path(folder))
    if export.target == "c":
        from farm.loader.cpu import CpuKernel

        return CpuKernel(export)
    if export.target in ("cuda", "ptx"):
        from farm.loader.gpu import GpuKernel

        return GpuKernel(export)
    raise FarmError(f"{folder} holds a kernel for the target {export.target!r}, which this release cannot load")
