"""Exported kernels and compiled models as Python functions. It needs NumPy alone."""

import importlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from farm.records.errors import FarmError
from farm.records.export import MANIFEST, Export, read_export
from farm.runtime import model_manifest
from farm.targets import TARGETS

if TYPE_CHECKING:
    from farm.targets.loader import Allocator, Loader


def load(folder: str | os.PathLike[str], target: str | None, allocator: "Allocator | None" = None) -> Any:
    if os.path.exists(Path(folder, model_manifest.MANIFEST)) and not os.path.exists(Path(folder, MANIFEST)):
        from farm.runtime.model import CompiledModel

        if allocator is not None:
            raise FarmError(f"{folder} holds a model, and only a kernel takes an allocator")
        return CompiledModel(Path(folder), target)
    exports = read_export(Path(folder))
    if target is not None and target.strip().lower() != exports[0].target:
        raise FarmError(f"{folder} holds a kernel for the target {exports[0].target}, not {target}")
    return kernel_of(exports, allocator)


def kernel_of(
    ranked: Sequence[Export], allocator: "Allocator | None" = None, may_emulate: bool = False
) -> Callable[..., Any]:
    from farm.runtime.dispatch import Dispatch
    from farm.runtime.kernel import loaded_kernel

    loader = _loader_of(ranked[0], may_emulate)
    if ranked[0].tree is None:
        return loaded_kernel(Dispatch(ranked, loader), allocator)
    from farm.runtime.ranges import RangeDispatch

    return loaded_kernel(RangeDispatch(ranked, loader), allocator)


def _loader_of(export: Export, may_emulate: bool) -> "type[Loader]":
    if export.target == "triton":
        raise FarmError(
            f"{export.name} is a Triton kernel; call `farm.use` with its export, and then the kernel itself"
        )
    if not (known := TARGETS.get(export.target)) or not known.loader_module:
        raise FarmError(f"{export.name} is a kernel for the target {export.target!r}, which this release cannot load")
    loader = cast("type[Loader]", importlib.import_module(known.loader_module).LOADER)
    return (may_emulate and loader.emulator_for(export)) or loader
