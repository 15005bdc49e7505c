"""Tensors as ONNX has them: of any rank, perhaps empty, and a mere formula until they are stored."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import kernelgen as kg
from kernelgen.compute.tensor import MAX_ELEMENTS, MAX_RANK
from kernelgen.compute.value import Value, working_type
from kernelgen.expr.dtypes import BOOL, identity_of
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import Bounded, Size, const
from kernelgen.expr.simplify import substitute
from kernelgen.graph.dims import (
    assumptions,
    divisor,
    equated,
    equated_shape,
    most,
    node_of,
    require,
    stored_shape,
)
from kernelgen.graph.nodes import ModelError, Type

Shape = tuple[int, ...]  # a size may be a `Dim`
_REDUCERS = {"add": kg.sum, "max": kg.max, "min": kg.min}


def _is_left_to_fusion(shape: Sequence[int]) -> bool:
    """Whether no lower default limits would make it fit. It may be the scores of an attention, which are not stored."""
    least = {size: const(NO_FACTS.bounds(size).low) for size in assumptions().shrinkable}
    lengths = (NO_FACTS.bounds(substitute(node_of(size), least)).high for size in shape)
    return max(map(most, shape)) <= MAX_ELEMENTS < math.prod(max(1, length) for length in lengths)


def checked_shape(shape: Sequence[int], of: str, is_stored: bool = True) -> Shape:
    if not all(require(size >= 0) for size in shape):
        raise ModelError(f"{of} has the impossible shape {list(shape)}")
    is_large = math.prod(map(most, filter(None, shape))) > MAX_ELEMENTS
    if len(shape) > MAX_RANK or (is_large and (is_stored or not _is_left_to_fusion(shape))):
        sizes = assumptions().too_large = frozenset(var for size in shape for var in node_of(size).variables)
        raise ModelError(
            f"{of} has the shape {list(shape)}; the limits are {MAX_RANK} dimensions and 2**31 - 1 elements"
            + "; give --dim lower limits" * bool(sizes)
        )
    return tuple(shape)


def typed(value: Any, dtype: str) -> Value:
    return value if isinstance(value, Value) and value.dtype == dtype else kg.cast(value, dtype)


def _read(tensor: kg.Tensor, at: Sequence[Any]) -> Value:
    """With symbolic sizes, a definition's indices are in range by what it requires of those, which no proof knows."""
    variables = (var for index in at if isinstance(index, Value) for var in index.node.variables)
    is_symbolic = tensor.buffer.lengths or any(isinstance(var, Size | Bounded) for var in variables)
    return tensor.unchecked(at) if is_symbolic else tensor[at]


@dataclass(frozen=True)
class Operand:
    """An ONNX tensor as a formula: `element` takes an index for each dimension, and its result is cast to `dtype`."""

    shape: Shape
    dtype: str
    element: Callable[..., Any]

    def __post_init__(self) -> None:
        checked_shape(self.shape, "its result", is_stored=False)

    @staticmethod
    def of(tensor: kg.Tensor | None, kind: Type) -> "Operand":
        if tensor is None:
            return Operand(kind.shape, kind.dtype, lambda *_: 0)
        return Operand(kind.shape, kind.dtype, lambda *at: _read(tensor, at or (0,)))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, at: Any) -> Value:
        return typed(self.element(*at) if isinstance(at, tuple) else self.element(at), self.dtype)

    def broadcast(self, at: Sequence[Any]) -> Value:
        """The element that a place in a larger tensor meets."""
        own = at[len(at) - self.rank :]
        return self[tuple(0 if size == 1 else index for index, size in zip(own, self.shape, strict=True))]

    def tensor(self, name: str) -> kg.Tensor | None:
        return kg.compute(stored_shape(self.shape), lambda *at: self[at[: self.rank]], name) if self.size else None

    def stored(self, name: str) -> "Operand":
        """As a stage of its own."""
        return Operand.of(self.tensor(name), Type(self.shape, self.dtype))

    def cast(self, dtype: str) -> "Operand":
        return Operand(self.shape, dtype, lambda *at: self[at])

    def wide(self) -> "Operand":
        """For what is summed or shared, which 16-bit floats are too coarse for."""
        return self.cast(working_type(self.dtype))

    def axis(self, given: int) -> int:
        return checked_axis(given, self.rank)


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def checked_axes(axes: Sequence[int], rank: int) -> list[int]:
    found = [checked_axis(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ModelError(f"the axes {list(axes)} name one axis twice")
    return found


def replaced(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])


def common_shape(*shapes: Shape) -> Shape:
    """A symbolic size does not broadcast, even where it is 1."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    sizes = [equated(*[size for size in each if size != 1] or [1]) for each in columns]
    if None in sizes:
        raise ModelError(f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(size for size in sizes if size is not None)


def fitted(operand: Operand, shape: Shape) -> Operand:
    """It must broadcast to the shape, without enlarging that."""
    if equated_shape(common_shape(operand.shape, shape), shape) is None:
        raise ModelError(f"the shape {list(operand.shape)} does not broadcast to {list(shape)}")
    return operand


def mapped(function: Callable[..., Any], *operands: Operand, dtype: str = "") -> Operand:
    """Elementwise, with broadcasting. The dtype defaults to the first operand's."""
    shape = common_shape(*(each.shape for each in operands))
    return Operand(shape, dtype or operands[0].dtype, lambda *at: function(*(each.broadcast(at) for each in operands)))


def biased(y: Operand, bias: Operand | None) -> Operand:
    return y if bias is None else mapped(lambda a, b: a + b, y, fitted(bias, y.shape).cast(y.dtype))


def flat_index(at: Sequence[Any], shape: Sequence[int]) -> Any:
    return sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(at))


def unflattened(flat: Any, shape: Sequence[int]) -> list[Any]:
    """The indices of an element, from its place in memory."""
    if all(type(size) is int for size in shape):
        return [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
    at: list[Any] = []
    for size in (divisor(size) for size in reversed(shape[1:])):
        flat, at = flat // size, [flat % size, *at]
    return [flat, *at]


def reshaped(x: Operand, shape: Sequence[int]) -> Operand:
    """Only the axes that are split or merged get any arithmetic."""
    if equated(math.prod(shape), x.size) is None:
        raise ModelError(f"the shape {list(x.shape)} cannot become {list(shape)}")

    def element(*at: Any) -> Value:
        source: list[Any] = []
        start = 0
        for stop in range(1, len(shape) + 1):
            done = math.prod(shape[:stop])
            ends = [end for end in range(len(source), x.rank + 1) if math.prod(x.shape[:end]) == done]
            if ends := ends or [x.rank] * (stop == len(shape)):
                flat, sizes = flat_index(at[start:stop], shape[start:stop]), x.shape[len(source) : ends[0]]
                source += unflattened(flat, sizes)
                start = stop
        return x[(*source, *[0] * (x.rank - len(source)))]

    return Operand(tuple(shape), x.dtype, element)


def transposed(x: Operand, order: Sequence[int]) -> Operand:
    shape = tuple(x.shape[axis] for axis in order)
    return Operand(shape, x.dtype, lambda *at: x[tuple(at[order.index(axis)] for axis in range(x.rank))])


def padded(x: Operand, pads: Sequence[tuple[int, int]], value: Any) -> Operand:
    """`pads` are for the last axes. A negative one crops."""
    every = [(0, 0)] * (x.rank - len(pads)) + list(pads)

    def element(*at: Any) -> Any:
        source = [index - before for index, (before, _) in zip(at, every, strict=True)]
        inside = [test for index, size in zip(source, x.shape, strict=True) for test in (index >= 0, index < size)]
        return kg.where(kg.all(True, *inside), x[tuple(source)], typed(value, x.dtype))

    return Operand(tuple(size + sum(pad) for size, pad in zip(x.shape, every, strict=True)), x.dtype, element)


def over(reducer: str, extents: Sequence[int], term: Callable[..., Value], dtype: str, names: str = "") -> Any:
    """The reduction of `term` over its indices. There may be none of those, and one may have no values."""
    if not all(extents):
        return identity_of(reducer, dtype)
    axes = [kg.reduce_axis(extent, names[at : at + 1] or "k") for at, extent in enumerate(extents)]
    return _REDUCERS[reducer](term(*axes), axes) if axes else term()


def reduced(reducer: str, x: Operand, axes: Sequence[int]) -> Operand:
    """The axes are dropped."""
    if x.dtype == BOOL:
        return reduced(reducer, x.cast("uint8"), axes).cast(BOOL)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    ordered = transposed(x, [*kept, *sorted(axes)])
    shape, extents = ordered.shape[: len(kept)], ordered.shape[len(kept) :]
    return Operand(shape, x.dtype, lambda *at: over(reducer, extents, lambda *k: ordered[(*at, *k)], x.dtype))


def scanned(
    shape: Shape, dtype: str, step: Callable[..., Any], axis: int, initial: int = 0, reverse: bool = False
) -> Operand:
    """`step` takes the element before this one along the axis, and the indices."""
    tensor = kg.scan(stored_shape(shape), step, initial, axis, reverse, dtype, "running") if all(shape) else None
    return Operand.of(tensor, Type(shape, dtype))


def unsqueezed(x: Operand, axes: Sequence[int]) -> Operand:
    sizes = iter(x.shape)
    shape = tuple(1 if axis in axes else next(sizes) for axis in range(x.rank + len(axes)))
    return Operand(shape, x.dtype, lambda *at: x[tuple(index for axis, index in enumerate(at) if axis not in axes)])
