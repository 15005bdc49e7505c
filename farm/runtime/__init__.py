"""Exported kernels and compiled models as Python functions."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from farm.records.errors import FarmError
from farm.records.export import MANIFEST, Export, read_export
from farm.runtime import model_manifest
from farm.targets.copying import COPYING


def _load_one(export: Export) -> Callable[..., Any]:
    if export.target == "c":
        from farm.targets.c.loader import CpuKernel

        return CpuKernel(export)
    if export.target in COPYING:
        return COPYING[export.target](export)
    from farm.targets.cuda.loader import GpuKernel

    return GpuKernel(export)


def load(folder: str | os.PathLike[str], target: str | None) -> Callable[..., Any]:
    if os.path.exists(Path(folder, model_manifest.MANIFEST)) and not os.path.exists(Path(folder, MANIFEST)):
        from farm.runtime.model import CompiledModel

        return CompiledModel(Path(folder), target)
    exports = read_export(Path(folder))
    if target is not None and target.strip().lower() != exports[0].target:
        raise FarmError(f"{folder} holds a kernel for the target {exports[0].target}, not {target}")
    if unknown := [export.target for export in exports if export.target not in ("c", "cuda", "ptx", *COPYING)]:
        raise FarmError(f"{folder} holds a kernel for the target {unknown[0]!r}, which this release cannot load")
    if len(exports) == 1:
        return _load_one(exports[0])
    from farm.runtime.choice import Choice

    return Choice(exports, _load_one)
