"""Chooses the one of an export's winners that was built for the inputs' shapes and for this device."""

from collections.abc import Sequence

from farm.records.candidate import Shape, assignments
from farm.records.errors import FarmError
from farm.records.export import Export
from farm.records.kernel import is_inexact
from farm.targets.layouts import Layout
from farm.targets.loader import Loader


def _listing(exports: Sequence[Export]) -> str:
    return "; ".join(dict.fromkeys(assignments(export.shape) for export in exports))


class Dispatch:
    """Chooses as the C dispatcher does: a winner of this very device, or else the first by rank that can run here.

    It is asked once for each set of layouts. A subclass that serves other shapes overrides `fitting`, and gives winners
    with the args and launches of the call's shape. Those that keep the same `files` object share one loaded binary.
    """

    def __init__(self, ranked: Sequence[Export], loader: type[Loader]) -> None:
        self.exports, self.loader = ranked, loader

    def choose(self, inputs: Sequence[Layout], wanted: Shape, gpu: int | None) -> Export:
        """`wanted` has those of the shape's variables that the caller has named, and `gpu` is where its arrays lie."""
        fitting = self.fitting(inputs, wanted)
        if not self.exports[1:]:
            return fitting[0]
        names = self.loader.device_names(gpu)
        if not (able := [export for export in fitting if self.loader.can_run(export, gpu)]):
            devices, here = "; ".join(export.device for export in fitting), names[0] if names else "this machine"
            raise FarmError(
                f"{fitting[0].name} at {_listing(fitting)} was built for {devices}, and cannot run on {here}"
            )
        return min(able, key=lambda export: [*names, export.device].index(export.device))

    def fitting(self, inputs: Sequence[Layout], wanted: Shape) -> Sequence[Export]:
        """The winners for the inputs, by rank and all at one shape. It raises ValueError if there are none."""
        name, named = self.exports[0].name, [each for each in self.exports if wanted.items() <= each.shape.items()]
        if named and not self.exports[1:]:
            return named  # binding then names the very input that does not fit
        if not (fitting := [each for each in named if self._takes(each, inputs)]):
            given = ", ".join(str(each.shape if each.is_array else each.value or each.kind) for each in inputs)
            given += f" at {assignments(wanted)}" if wanted else ""
            raise ValueError(f"{name} was not tuned for the inputs {given}, only for {_listing(self.exports)}")
        if any(each.shape != fitting[0].shape for each in fitting):
            raise ValueError(f"the inputs of {name} fit several shapes; pass shape= one of {_listing(fitting)}")
        return fitting

    def output_shapes(self, inputs: Sequence[Layout], wanted: Shape) -> list[tuple[int, ...]]:
        """For tracing. The inputs' sizes may be torch's symbols, and each comparison of one becomes a guard."""
        return [arg.shape or () for arg in self.fitting(inputs, wanted)[0].args if arg.is_output]

    def _takes(self, export: Export, inputs: Sequence[Layout]) -> bool:
        return all(
            layout.shape == arg.shape if arg.shape is not None else is_inexact(arg.dtype) or layout.value == arg.value
            for arg, layout in zip(self.loader.parameters(export, len(inputs)), inputs, strict=True)
        )
