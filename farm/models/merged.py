"""A model whose `If` takes its branch from an input, as a merged decoder does: two networks in one library."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from farm.models.custom import custom_operators
from farm.models.dimensions import Dimensions
from farm.models.network import Network
from farm.models.options import CompileOptions
from farm.runtime.model_manifest import Port
from kernelgen.expr.conditions import all_of, any_of, at_most
from kernelgen.expr.nodes import Expr, Size
from kernelgen.expr.simplify import select
from kernelgen.graph.domain import Free
from kernelgen.graph.flow import Flow
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.reading import Model


@dataclass(frozen=True)
class _MergedDimensions(Dimensions):
    """The first is the switch, which is read from data. Each branch has its own ranges for the others."""

    branches: Sequence[Dimensions] = ()  # for false, and for true

    def sources(self) -> list[tuple[Free, int, int]]:
        assert self.switch is not None
        places = {free.size: (at, axis) for its in self.branches for free, at, axis in its.sources()}
        return [(free, *places.get(free.size, (self.switch, -1))) for free in self.free]

    def branch_of(self, free: Free) -> int | None:
        having = [at for at, its in enumerate(self.branches) if any(each.size is free.size for each in its.free)]
        return having[0] if len(having) == 1 else None

    def description(self) -> dict[str, Any]:
        return super().description() | {"else_dims": self.branches[0].description()["dims"]}


@contextlib.contextmanager
def _in_branch(switch: str, value: bool) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"where {switch} is {str(value).lower()}: {error}") from None


def _merged_port(then: Port, otherwise: Port) -> Port:
    """A tensor that one branch leaves empty has the other's batch axis."""
    if (then.dtype, len(then.shape)) != (otherwise.dtype, len(otherwise.shape)):
        raise ModelError(f"the branches of its If give {then.name!r} different types or ranks")
    axis = otherwise.batch_axis if then.batch_axis is None else then.batch_axis
    if any(
        its.batch_axis != axis and (its.batch_axis is not None or its.shape[axis or 0]) for its in (then, otherwise)
    ):
        raise ModelError(f"the branches of its If differ in the batch of {then.name!r}; give that a range with --dim")
    shape = tuple(a if a == b else f"{a} or {b}" for a, b in zip(then.shape, otherwise.shape, strict=True))
    return then._replace(shape=shape, batch_axis=axis)


class MergedNetwork(Network):
    """It is the network of the `then` branch, with the other's programs after its own."""

    def __init__(self, options: CompileOptions, model: Model, switch: str) -> None:
        if options.calibration:
            raise ModelError(f"--int8 cannot calibrate a model that takes its branch from {switch}")
        with _in_branch(switch, True):
            super().__init__(options, model.taking(True))
        with _in_branch(switch, False):
            self._otherwise = other = Network(options, first := model.taking(False))
        other.batches = self.batches
        self.notes = list(dict.fromkeys([*self.notes, *other.notes]))
        self.inputs = list(map(_merged_port, self.inputs, other.inputs))
        self.outputs = list(map(_merged_port, self.outputs, other.outputs))
        then, otherwise, value = self.dimensions, other.dimensions, Size(switch, 2, 0)
        self._tests = is_false, is_true = at_most(value, 0), at_most(1, value)
        # The other branch starts the caches anew, which it can do in their memory only if it does not read them.
        grows = all(self.inputs[cache.input].name in first.unread for cache in then.caches)
        self.dimensions = _MergedDimensions(
            [Free(switch, value, range(2)), *{free.size: free for free in (*otherwise.free, *then.free)}.values()],
            [
                *(any_of([is_false, each]) for each in then.conditions),
                *(any_of([is_true, each]) for each in otherwise.conditions),
            ],
            [
                [select(is_true, a, b) for a, b in zip(*shapes, strict=True)]
                for shapes in zip(then.shapes, otherwise.shapes, strict=True)
            ],
            then.caches if grows else (),
            then.spare if grows else None,
            {**otherwise.usual, **then.usual, value: 1},
            [{**a, **b} for a, b in zip(otherwise.small, then.small, strict=False)],
            list(model.inputs).index(switch),
            (otherwise, then),
        )

    def programs(self, level: int) -> Iterator[tuple[int, Flow, Expr]]:
        for batch, flow, condition in super().programs(level):
            yield batch, flow, all_of([self._tests[True], condition])
        yield from self._otherwise.programs(level)


def network_of(options: CompileOptions) -> Network:
    model = Model(options.model, custom_operators(options.custom))
    return MergedNetwork(options, model, model.switch) if model.switch else Network(options, model)
