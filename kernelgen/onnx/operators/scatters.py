"""Operators that write to places that are data.

A formula can only read. So the updates are sorted by their place, and each place looks its own up by bisection. Those
of one place keep their order, which makes the result the same on every target. Indices are checked as a gather's are.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.graph.dims import equated_shape, most, require
from kernelgen.graph.nodes import ModelError, Node
from kernelgen.onnx.calls import NodeCall, Rule
from kernelgen.onnx.operands import Operand, Shape, flat_index, mapped, replaced, reshaped, scanned, transposed
from kernelgen.onnx.operators import gathers
from kernelgen.onnx.operators.numerics import clamped
from kernelgen.onnx.operators.reductions import ranked

_REDUCTIONS: Mapping[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": kg.maximum,
    "min": kg.minimum,
}


def _scattered(x: Operand, places: Operand, updates: Operand, reduction: str) -> Operand:
    """Along the last axis of `places`. `x` and `updates` have its other axes first, and may have more after it."""
    axis, count = places.rank - 1, places.shape[-1]
    in_order, order = ranked(places, count, axis, False)

    def within(index: Any) -> Value:
        return clamped(index, 0, count - 1)

    def last_up_to(*at: Any) -> Any:
        found = kg.cast(0, "int32")
        for bit in reversed(range((most(count) - 1).bit_length())):
            step = found + 2**bit
            found = (
                found + kg.cast((step < count) & (in_order[(*at[:axis], within(step))] <= at[axis]), "int32") * 2**bit
            )
        return found

    def update(at: Sequence[Any], number: Any) -> Value:
        return updates[replaced(at, axis, within(order[(*at[:axis], number)]))]

    def combined(before: Value, *at: Any) -> Any:
        place = in_order[at[: axis + 1]]
        is_first = (at[axis] == 0) | (place != in_order[(*at[:axis], within(at[axis] - 1))])
        first = x[replaced(at, axis, clamped(place, 0, x.shape[axis] - 1))]
        return _REDUCTIONS[reduction](kg.where(is_first, first, before), update(at, at[axis]))

    lasts = Operand((*places.shape[:axis], x.shape[axis]), "int32", last_up_to).stored("last")
    totals = None if reduction == "none" else scanned((*places.shape, *x.shape[axis + 1 :]), x.dtype, combined, axis)

    def element(*at: Any) -> Value:
        lane = [clamped(index, 0, size - 1) for index, size in zip(at, places.shape[:axis], strict=False)]
        own = (*lane, *at[axis:])
        number = within(lasts[own[: axis + 1]])
        is_hit = kg.all(in_order[(*lane, number)] == at[axis], *map(operator.lt, at, places.shape[:axis]))
        return kg.where(is_hit, totals[replaced(own, axis, number)] if totals else update(own, number), x[at])

    return Operand(x.shape, x.dtype, element)


def _scatter_elements(call: NodeCall) -> Operand:
    x, indices, updates = call[0], call[1], call[2]
    axis = x.axis(call.attribute("axis", 0))
    order = [*(at for at in range(x.rank) if at != axis), axis]
    is_alike = x.rank == indices.rank and equated_shape(indices.shape, updates.shape) is not None
    if not is_alike or not all(require(indices.shape[at] <= x.shape[at]) for at in order[:-1]):
        raise _misfit(call)
    if not indices.size:
        return x
    places = mapped(lambda index: gathers.place_of(index, call[0].shape[axis]), indices, dtype="int32")
    x, places, updates = (transposed(each, order) for each in (x, places, updates))
    y = _scattered(x, places, updates, call.attribute("reduction", "none"))
    return transposed(y, [order.index(at) for at in range(x.rank)])


def _scatter_nd(call: NodeCall) -> Operand:
    x, indices = call[0], call[1]
    if not indices.rank or (depth := indices.shape[-1]) > x.rank:
        raise _misfit(call)
    sizes, rest, count = x.shape[:depth], x.shape[depth:], math.prod(indices.shape[:-1])
    if equated_shape(call[2].shape, (*indices.shape[:-1], *rest)) is None:
        raise _misfit(call)
    if not call[2].size:
        return x
    rows = reshaped(indices, (count, depth))

    def place(number: Any) -> Any:
        return flat_index([gathers.place_of(rows[number, at], size) for at, size in enumerate(sizes)], sizes)

    flat, updates = reshaped(x, (math.prod(sizes), *rest)), reshaped(call[2], (count, *rest))
    y = _scattered(flat, Operand((count,), "int32", place), updates, call.attribute("reduction", "none"))
    return reshaped(y.stored("scattered"), x.shape)


def _misfit(call: NodeCall) -> ModelError:
    shapes = [list(each.shape) for each in call.operands if each]
    return ModelError(f"the shapes {' and '.join(map(str, shapes[1:]))} do not suit data of the shape {shapes[0]}")


def _tensor_scatter(call: NodeCall) -> Operand:
    x, update, starts = call[0], call[1], call.optional(2)
    axis = x.axis(call.attribute("axis", -2))
    is_alike = (
        x.rank == update.rank and equated_shape(replaced(x.shape, axis), replaced(update.shape, axis)) is not None
    )
    if not axis or not is_alike or not require((count := update.shape[axis]) <= x.shape[axis]):
        raise _misfit(call)
    firsts = starts and reshaped(starts, x.shape[:1])

    def element(*at: Any) -> Value:
        place = at[axis] - (firsts[at[0]] if firsts else 0)
        place = place % x.shape[axis] if call.attribute("mode") == "circular" else place
        return kg.where((place >= 0) & (place < count), update[replaced(at, axis, clamped(place, 0, count - 1))], x[at])

    return Operand(x.shape, x.dtype, element) if update.size else x


def _room(node: Node, cache: Shape, update: Shape, *_: Shape) -> Shape:
    axis = node.attributes.get("axis", -2)
    return () if node.attributes.get("mode") == "circular" else (cache[axis] - update[axis] + 1,)


_CHOICES = {"reduction": ("none", *_REDUCTIONS)}
RULES: Mapping[str, Rule] = {
    "Scatter": Rule(_scatter_elements, indexed=gathers.RULES["Gather"].indexed),
    "ScatterElements": Rule(_scatter_elements, choices=_CHOICES, indexed=gathers.RULES["Gather"].indexed),
    "ScatterND": Rule(_scatter_nd, choices=_CHOICES, indexed=gathers.RULES["GatherND"].indexed),
    "TensorScatter": Rule(_tensor_scatter, choices={"mode": ("linear", "circular")}, indexed={2: _room}),
}
