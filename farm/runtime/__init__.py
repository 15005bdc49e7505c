"""Exported kernels and compiled models as Python functions. It needs NumPy alone."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from farm.records.errors import FarmError
from farm.records.export import MANIFEST, read_export
from farm.runtime import model_manifest
from farm.targets import TARGETS


def load(folder: str | os.PathLike[str], target: str | None) -> Callable[..., Any]:
    if os.path.exists(Path(folder, model_manifest.MANIFEST)) and not os.path.exists(Path(folder, MANIFEST)):
        from farm.runtime.model import CompiledModel

        return CompiledModel(Path(folder), target)
    exports = read_export(Path(folder))
    if target is not None and target.strip().lower() != exports[0].target:
        raise FarmError(f"{folder} holds a kernel for the target {exports[0].target}, not {target}")
    if not (known := TARGETS.get(exports[0].target)) or not known.loader_module:
        raise FarmError(f"{folder} holds a kernel for the target {exports[0].target!r}, which this release cannot load")
    from farm.runtime.dispatch import Dispatch

    loader = importlib.import_module(known.loader_module).LOADER
    return Dispatch(exports, loader) if exports[1:] else loader(exports[0])
