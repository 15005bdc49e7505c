"""Calls the one of several exported winners that was built for the inputs' shape and for this device."""

from collections.abc import Sequence
from typing import Any

from farm.records.candidate import Shape, assignments
from farm.records.errors import FarmError
from farm.records.export import Export
from farm.records.kernel import is_inexact
from farm.targets.binding import shape_of
from farm.targets.loader import Loader
from farm.text.options import parse_shape


def _takes(export: Export, inputs: Sequence[Any]) -> bool:
    args = [arg for arg in export.args if arg.is_input]
    arrays = [arg for arg in args if arg.shape is not None]
    if len(inputs) not in (len(arrays), len(args)):
        raise TypeError(f"{export.name} takes {len(arrays)} arrays, but was given {len(inputs)}")
    return all(
        shape_of(value) == arg.shape if arg.shape is not None else is_inexact(arg.dtype) or value == arg.value
        for arg, value in zip(arrays if len(inputs) == len(arrays) else args, inputs, strict=True)
    )


def _listing(exports: Sequence[Export]) -> str:
    return "; ".join(dict.fromkeys(assignments(export.shape) for export in exports))


class Dispatch:
    """Chooses as the C dispatcher does: a winner of this very device, or else the first by rank that can run here."""

    def __init__(self, ranked: Sequence[Export], loader: type[Loader]) -> None:
        self._exports, self._loader = ranked, loader
        self._loaded: dict[tuple[str, int], Loader] = {}

    def __call__(self, *inputs: Any, shape: Shape | str | None = None) -> Any:
        """`shape` settles it where the inputs fit several."""
        name, wanted = self._exports[0].name, parse_shape(shape) or {}
        fitting = [each for each in self._exports if wanted.items() <= each.shape.items()]
        fitting = [each for each in fitting if _takes(each, self._loader.inputs_among(each, inputs))]
        if not fitting:
            given = ", ".join(str(shape_of(value) or value) for value in inputs)
            given += f" at {assignments(wanted)}" if wanted else ""
            raise ValueError(f"{name} was not tuned for the inputs {given}, only for {_listing(self._exports)}")
        if any(each.shape != fitting[0].shape for each in fitting):
            raise ValueError(f"the inputs of {name} fit several shapes; pass shape= one of {_listing(fitting)}")
        if (key := (_listing(fitting), device := self._loader.device_of(inputs))) not in self._loaded:
            self._loaded[key] = self._loader(self._for_device(fitting, device))
        return self._loaded[key](*inputs)

    def _for_device(self, fitting: Sequence[Export], device: int) -> Export:
        names = self._loader.device_names(device)
        if not (able := [export for export in fitting if self._loader.can_run(export, device)]):
            devices, here = "; ".join(export.device for export in fitting), names[0] if names else "this machine"
            raise FarmError(
                f"{fitting[0].name} at {_listing(fitting)} was built for {devices}, and cannot run on {here}"
            )
        return min(able, key=lambda export: [*names, export.device].index(export.device))
