"""Reductions, running totals and top-k."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.expr.dtypes import FLOATS
from kernelgen.graph.dims import larger, most, require, smaller, stored_shape
from kernelgen.graph.nodes import ModelError, Type
from kernelgen.onnx.calls import NodeCall, Rule
from kernelgen.onnx.operands import Operand, checked_axes, mapped, padded, reduced, replaced, scanned, typed, unsqueezed
from kernelgen.onnx.operators import numerics

Reduction = Callable[[Operand, Sequence[int]], Operand]
_RADIX = 8  # elements that one stage of a product combines


def _real(x: Operand) -> Operand:
    return x.wide() if x.dtype in FLOATS else x.cast("float64")


def mean(x: Operand, axes: Sequence[int]) -> Operand:
    count = math.prod(x.shape[axis] for axis in axes)
    return mapped(lambda total: numerics.quotient(total, typed(count, total.dtype)), reduced("add", x.wide(), axes))


def sum_of_squares(x: Operand, axes: Sequence[int]) -> Operand:
    return reduced("add", mapped(lambda value: value * value, x), axes)


def _log_sum_exp(x: Operand, axes: Sequence[int]) -> Operand:
    x = _real(x)
    # An infinity would cancel itself to NaN.
    top = mapped(lambda top: kg.where(kg.abs(top) < math.inf, top, 0), reduced("max", x, axes)).stored("top")
    total = reduced("add", mapped(lambda value, top: kg.exp(value - top), x, unsqueezed(top, axes)), axes)
    return mapped(lambda total, top: kg.log(total) + top, total, top)


def _partial_products(x: Operand, axis: int) -> Operand:
    size = x.shape[axis]

    def element(*at: Any) -> Any:
        places = [at[axis] * _RADIX + step for step in range(min(most(size), _RADIX))]
        factors = [kg.where(place < size, x[replaced(at, axis, place)], 1) for place in places]
        return functools.reduce(operator.mul, factors) if factors else 1

    return Operand(replaced(x.shape, axis, larger(1, -(-size // _RADIX))), x.dtype, element).stored("product")


def _product(x: Operand, axes: Sequence[int]) -> Operand:
    """Formulas have no reduction by multiplying, so it is a tree of stages."""
    x = x.wide()
    for axis in axes:
        while x.shape[axis] != 1:
            x = _partial_products(x, axis)
    return reduced("add", x, axes)


def _reduce(reduction: Reduction) -> Rule:
    def define(call: NodeCall) -> Operand:
        x = call[0]
        axes = checked_axes(call.integers(1, "axes") or [], x.rank)
        axes = axes if axes or call.attribute("noop_with_empty_axes") else list(range(x.rank))
        y = reduction(x, axes).cast(x.dtype)
        return unsqueezed(y, axes) if call.attribute("keepdims", 1) else y

    return Rule(define, constant=(1,))


def _position(reducer: str, call: NodeCall) -> Operand:
    x, is_last = call[0], call.attribute("select_last_index")
    axis = x.axis(call.attribute("axis", 0))
    if not require(x.shape[axis] > 0):
        raise ModelError(f"the axis {axis} of the shape {list(x.shape)} is empty")
    best = unsqueezed(reduced(reducer, x, [axis]).stored("best"), [axis])

    def candidate(*at: Any) -> Value:
        is_best = (x[at] == best.broadcast(at)) | numerics.is_nan(x[at])
        return kg.where(is_best, at[axis], 0 if is_last else x.shape[axis] - 1)

    y = reduced("max" if is_last else "min", Operand(x.shape, "int32", candidate), [axis]).cast("int64")
    return unsqueezed(y, [axis]) if call.attribute("keepdims", 1) else y


def _running(combine: Callable[[Value, Value], Value], identity: int, call: NodeCall) -> Operand:
    if len(axes := call.required(1)) != 1:
        raise ModelError(f"it takes one axis, not {axes}")
    x, axis, is_reversed = call[0].wide(), call[0].axis(axes[0]), bool(call.attribute("reverse"))
    if call.attribute("exclusive"):
        x = padded(x, [(-1, 1) if is_reversed else (1, -1), *[(0, 0)] * (x.rank - axis - 1)], identity)
    y = scanned(x.shape, x.dtype, lambda total, *at: combine(total, x[at]), axis, identity, is_reversed)
    return y.cast(call[0].dtype)


def ranked(x: Operand, count: int, axis: int, largest: bool) -> list[Operand]:
    """The first so many along an axis, in order, and their indices. Equal elements keep their order."""
    shape, source = replaced(x.shape, axis, count), x.tensor("keys")
    found = kg.top_k(source, stored_shape(shape)[axis], axis, largest) if source and all(shape) else (None, None)
    return [Operand.of(tensor, Type(shape, dtype)) for tensor, dtype in zip(found, (x.dtype, "int32"), strict=True)]


def _top_k(call: NodeCall) -> list[Operand]:
    x, axis = call[0], call[0].axis(call.attribute("axis", -1))
    counts = [call.attribute("k")] if call.is_before(10) else call.required(1)
    if len(counts) != 1 or not require(counts[0] >= 0) or not require(counts[0] <= x.shape[axis]):
        raise ModelError(f"it cannot take {counts} elements from an axis of size {x.shape[axis]}")
    # Where the sizes decide whether there are enough, the compiler must see that it takes no more than there are.
    values, indices = ranked(x, smaller(counts[0], x.shape[axis]), axis, bool(call.attribute("largest", 1)))
    return [values, indices.cast("int64")]


RULES: Mapping[str, Rule] = {
    "ReduceSum": _reduce(functools.partial(reduced, "add")),
    "ReduceMax": _reduce(functools.partial(reduced, "max")),
    "ReduceMin": _reduce(functools.partial(reduced, "min")),
    "ReduceMean": _reduce(mean),
    "ReduceProd": _reduce(_product),
    "ReduceSumSquare": _reduce(sum_of_squares),
    "ReduceL1": _reduce(lambda x, axes: reduced("add", mapped(kg.abs, x), axes)),
    "ReduceL2": _reduce(lambda x, axes: mapped(kg.sqrt, sum_of_squares(_real(x), axes))),
    "ReduceLogSum": _reduce(lambda x, axes: mapped(kg.log, reduced("add", _real(x), axes))),
    "ReduceLogSumExp": _reduce(_log_sum_exp),
    "ArgMax": Rule(functools.partial(_position, "max")),
    "ArgMin": Rule(functools.partial(_position, "min")),
    "CumSum": Rule(functools.partial(_running, operator.add, 0), constant=(1,)),
    "CumProd": Rule(functools.partial(_running, operator.mul, 1), constant=(1,)),
    "TopK": Rule(_top_k, constant=(1,)),
}
