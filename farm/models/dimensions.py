"""A model's symbolic dimensions as its library has them: read from a call's shapes, checked, and computed with in C."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from farm.export.c_expressions import c_expression
from kernelgen.expr.nodes import Expr, Var, const
from kernelgen.expr.simplify import substitute
from kernelgen.graph.caches import Cache
from kernelgen.graph.dims import dim
from kernelgen.graph.domain import Free
from kernelgen.printers.sizes import size_text


@dataclass(frozen=True)
class Dimensions:
    """What a call's shapes decide, beside the batch. In C, `shape_dN` is the Nth of `variables`."""

    free: Sequence[Free] = ()
    conditions: Sequence[Expr] = ()
    shapes: Sequence[Sequence[Expr]] = ()  # of one sample, for the inputs and then the outputs
    caches: Sequence[Cache] = ()
    spare: Var | None = None  # rows, of each cache
    usual: Mapping[Var, int] = field(default_factory=dict)  # the sizes that the code is optimized for
    small: Sequence[Mapping[Var, int]] = ()  # others, at which operators are tuned too
    switch: int | None = None  # the input whose value chooses the branch of an `If`

    @property
    def variables(self) -> list[Var]:
        return [*(each.size for each in self.free), *filter(None, [self.spare])]

    @property
    def usual_shapes(self) -> list[list[int]]:
        values = {size: const(at) for size, at in self.usual.items()}
        return [[dim(substitute(length, values)) for length in shape] for shape in self.shapes]

    def text(self, expr: Expr) -> str:
        """In Python's notation, with names that are safe in any language."""
        return size_text(expr, lambda size: f"d{self.variables.index(size)}")

    def in_c(self, text: str) -> str:
        box = {f"d{at}": (getattr(size, "least", 0), size.extent - 1) for at, size in enumerate(self.variables)}
        return c_expression(text, box)

    def sources(self) -> list[tuple[Free, int, int]]:
        """Each with the input and the axis that give its size."""
        places = [(length, at, axis) for at, shape in enumerate(self.shapes) for axis, length in enumerate(shape)]
        lengths = (each.size * each.range.step + each.range[0] % each.range.step for each in self.free)
        return [
            next((free, at, axis) for its, at, axis in places if its is length)
            for free, length in zip(self.free, lengths, strict=True)
        ]

    def branch_of(self, free: Free) -> int | None:
        """The value of the switch at which it counts, unless it always does."""
        return None

    def description(self) -> dict[str, Any]:
        """For `model.json`."""
        return {
            "dims": {name: {"least": its[0], "most": its[-1], "step": its.step} for name, _, its in self.free},
            "conditions": list(map(str, self.conditions)),
            "caches": [cache._asdict() for cache in self.caches],
            "spare_rows": self.spare.extent - 1 if self.spare else 0,
            "switch": self.switch,
        }
