"""Calls the one of several exported winners that was built for the inputs' shape and for this device."""

from collections.abc import Callable, Sequence
from typing import Any

from farm.records.candidate import Shape, assignments
from farm.records.errors import FarmError
from farm.records.export import Export
from farm.records.kernel import is_inexact
from farm.targets.binding import shape_of
from farm.targets.copying import COPYING
from farm.targets.cuda.libcuda import driver
from farm.text.options import parse_shape
from farm.workers import host_cpu


def _takes(export: Export, inputs: Sequence[Any]) -> bool:
    args = [arg for arg in export.args if arg.role != "out"]
    arrays = [arg for arg in args if arg.shape is not None]
    if len(inputs) not in (len(arrays), len(args)):
        raise TypeError(f"{export.name} takes {len(arrays)} arrays, but was given {len(inputs)}")
    return all(
        shape_of(value) == arg.shape if arg.shape is not None else is_inexact(arg.dtype) or value == arg.value
        for arg, value in zip(arrays if len(inputs) == len(arrays) else args, inputs, strict=True)
    )


def _listing(exports: Sequence[Export]) -> str:
    return "; ".join(dict.fromkeys(assignments(export.shape) for export in exports))


class Choice:
    def __init__(self, exports: Sequence[Export], load: Callable[[Export], Callable[..., Any]]) -> None:
        # Of two that can both run, the one that uses more of the instruction set goes first.
        self._exports, self._load = sorted(exports, key=lambda export: -len(export.assumes["arch"].split())), load
        self._loaded: dict[tuple[str, int], Callable[..., Any]] = {}

    def __call__(self, *inputs: Any, shape: Shape | str | None = None) -> Any:
        """`shape` settles it where the inputs fit several."""
        name, wanted = self._exports[0].name, parse_shape(shape) or {}
        fitting = [each for each in self._exports if wanted.items() <= each.shape.items() and _takes(each, inputs)]
        if not fitting:
            given = ", ".join(str(shape_of(value) or value) for value in inputs) + f" at {assignments(wanted)}" * bool(
                wanted
            )
            raise ValueError(f"{name} was not tuned for the inputs {given}, only for {_listing(self._exports)}")
        if any(each.shape != fitting[0].shape for each in fitting):
            raise ValueError(f"the inputs of {name} fit several shapes; pass shape= one of {_listing(fitting)}")
        gpu = 0
        if fitting[0].target in ("cuda", "ptx"):
            from farm.targets.cuda.loader import gpu_of

            gpu = gpu_of(inputs)
        if (key := (_listing(fitting), gpu)) not in self._loaded:
            self._loaded[key] = self._load(self._for_this_device(fitting, gpu))
        return self._loaded[key](*inputs)

    @staticmethod
    def _for_this_device(fitting: Sequence[Export], gpu: int) -> Export:
        if fitting[0].target == "c":
            here, able = host_cpu.describe().name, [e for e in fitting if not host_cpu.lacking(e.assumes["arch"])]
        elif fitting[0].target in COPYING:  # any of these runs anywhere, so one that was tuned here only goes first
            names = COPYING[fitting[0].target].device_names()
            return min(fitting, key=lambda export: [*names, export.device].index(export.device))
        else:
            here, arch = driver().device_name(gpu), f"sm_{driver().capability(gpu)}"
            able = [export for export in fitting if export.assumes["arch"] == arch]
        if not able:
            devices = "; ".join(export.device for export in fitting)
            raise FarmError(
                f"{fitting[0].name} at {_listing(fitting)} was built for {devices}, and cannot run on {here}"
            )
        return max(able, key=lambda export: (export.device == here, not export.device.startswith("emulator:")))
